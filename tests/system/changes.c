// A watching client hears of every chunk that is lost or moves, or hears that it did not.
#include <signal.h>

#include "base/digest.h"
#include "connectors/client/client.h"
#include "tests/support/oracle.h"

enum {
    CHUNKS = 3,
    LENGTH = CHUNKS * SMALL_CHUNK_TOKENS,
    TEXTS_THAT_FILL_RAM = (1 << 20) / (CHUNKS * SMALL_CHUNK_BYTES) + 2,
};

static struct model *model;
static struct rank *rank;
static kvf_client *watcher;
static struct text *first;
static kvf_tier tiers[CHUNKS]; // of the first text's chunks, as the watcher has heard

static void watch_a_stored_text(void)
{
    watcher = open_client(KVF_CLIENT_LOOKUP_ONLY | KVF_CLIENT_WATCH);
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    first = make_text(model, (struct text){.length = LENGTH});
    store_text(rank, first);
    for (size_t i = 0; i < CHUNKS; i++) {
        tiers[i] = KVF_TIER_RAM;
    }
}

static bool hears_of_all_in(kvf_tier tier)
{
    kvf_change change = {.size = sizeof change};
    kvf_status status = KVF_OK;
    while ((status = kvf_client_next_change(watcher, &change)) == KVF_OK) {
        for (uint32_t i = 0; i < CHUNKS; i++) {
            kvf_digest key;
            assert_ok(kvf_prompt_key(first->prompt, (i + 1) * SMALL_CHUNK_TOKENS, &key));
            tiers[i] = digest_equal(&key, &change.key) ? change.tier : tiers[i];
        }
    }
    assert_status(status, KVF_PENDING);
    return tiers[0] == tier && tiers[1] == tier && tiers[2] == tier;
}

static void fill_ram(void)
{
    for (uint32_t topic = 1; topic <= TEXTS_THAT_FILL_RAM; topic++) {
        store_text(rank, make_text(model, (struct text){.length = LENGTH, .topic = topic}));
        assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    }
}

static void an_eviction_is_heard(void **state)
{
    start_store(FLAGS("--ram", "1MiB"));
    watch_a_stored_text();
    assert_true(hears_of_all_in(KVF_TIER_RAM));
    fill_ram();
    EVENTUALLY(hears_of_all_in(KVF_TIER_NONE))
        ;
    assert_int_equal(held_tokens(first), 0);
}

static void a_chunk_is_followed_from_tier_to_tier(void **state)
{
    start_store_with_disk("1MiB", "16MiB");
    watch_a_stored_text();
    fill_ram();
    EVENTUALLY(hears_of_all_in(KVF_TIER_DISK))
        ;
    assert_ok(load_text(rank, first));
    EVENTUALLY(hears_of_all_in(KVF_TIER_RAM))
        ;
    assert_ok(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL));
    EVENTUALLY(hears_of_all_in(KVF_TIER_NONE))
        ;
}

static void a_lost_store_is_told_once_and_the_next_is_watched(void **state)
{
    start_store(FLAGS("--ram", "1MiB"));
    watch_a_stored_text();
    signal_store(SIGKILL);
    kvf_change change = {.size = sizeof change};
    EVENTUALLY(kvf_client_next_change(watcher, &change) == KVF_MISS)
        ;
    assert_status(kvf_client_next_change(watcher, &change), KVF_PENDING);
    start_store(FLAGS("--ram", "1MiB"));
    assert_ok(kvf_client_wait_ready(watcher, PATIENCE_MS));
    store_text(rank, first);
    fill_ram();
    EVENTUALLY(hears_of_all_in(KVF_TIER_NONE))
        ;
}

static void changes_that_nobody_takes_do_not_pile_up(void **state)
{
    start_store(FLAGS("--ram", "1MiB"));
    watch_a_stored_text();
    struct chunk_change heard = {0};
    struct message notice = {.rest = (const uint8_t *)&heard, .rest_bytes = sizeof heard};
    pthread_mutex_lock(&watcher->lock);
    for (uint32_t i = 0; i <= MAX_CHANGES; i++) {
        changes_take_notice(watcher, &notice);
    }
    pthread_mutex_unlock(&watcher->lock);
    kvf_change change = {.size = sizeof change};
    assert_error(kvf_client_next_change(watcher, &change), KVF_MISS, "unheard");
    assert_status(kvf_client_next_change(watcher, &change), KVF_PENDING);
    assert_error(kvf_client_next_change(world.client, &change), KVF_INVALID, "KVF_CLIENT_WATCH");
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(an_eviction_is_heard),
        TEST(a_chunk_is_followed_from_tier_to_tier),
        TEST(a_lost_store_is_told_once_and_the_next_is_watched),
        TEST(changes_that_nobody_takes_do_not_pile_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
