// What stays when room is short.
#include <pthread.h>
#include <sys/stat.h>

#include "tests/support/oracle.h"

// A pool of 1 MiB has room for 42 of the small model's chunks.
enum {
    POOL_CHUNKS = 42,
    MAX_CHUNKS = 400
};

static struct model *model;
static struct rank *rank;

static void start_with(const char *const *flags)
{
    start_store(flags);
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = MAX_CHUNKS * SMALL_CHUNK_TOKENS});
}

static struct text *chain_of(uint32_t topic, uint32_t chunk_count)
{
    return make_text(model,
                     (struct text){.length = chunk_count * SMALL_CHUNK_TOKENS, .topic = topic});
}

static uint32_t held_chunks(const struct text *text)
{
    return held_tokens(text) / SMALL_CHUNK_TOKENS;
}

static void the_least_recently_loaded_prefix_shrinks_from_its_end(void **state)
{
    start_with(FLAGS("--ram", "1M"));
    struct text *texts[] = {chain_of(0, 14), chain_of(1, 14), chain_of(2, 14)};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        store_text(rank, texts[i]);
    }
    assert_ok(load_text(rank, texts[0]));
    assert_int_equal(held_chunks(texts[1]), 14); // a lookup is no use
    store_text(rank, chain_of(3, 5));
    assert_int_equal(held_chunks(texts[0]), 14);
    assert_int_equal(restore_text(rank, texts[1]), 9 * SMALL_CHUNK_TOKENS);
    assert_int_equal(held_chunks(texts[2]), 14);
}

static void a_shared_parent_outlives_all_its_children(void **state)
{
    start_with(FLAGS("--ram", "1M"));
    struct text *first = make_text(model, (struct text){.length = 160, .shared_tokens = 160});
    store_text(rank, first);
    // The engine has the shared part on its GPU, so it neither loads nor stores that again.
    for (uint32_t topic = 1; topic < 30; topic++) {
        struct text *text =
            make_text(model, (struct text){.length = 240, .topic = topic, .shared_tokens = 160});
        kvf_transfer_params params = transfer_of(rank, text);
        params.first_token = 160;
        rank_fill(rank, text);
        assert_ok(run_store(rank, params));
        assert_int_equal(held_tokens(text), 240);
    }
    assert_true(stat_of("evictions", "ram") > POOL_CHUNKS);
}

static void a_prefix_longer_than_the_tiers_keeps_its_front(void **state)
{
    start_with(FLAGS("--ram", "1M"));
    struct text *text = chain_of(0, MAX_CHUNKS);
    kvf_transfer_params params = transfer_of(rank, text);
    params.flags = KVF_TRANSFER_WAIT_FOR_ROOM;
    rank_fill(rank, text);
    assert_error(run_store(rank, params), KVF_BUSY, "nothing can be evicted");
    assert_in_range(restore_text(rank, text) / SMALL_CHUNK_TOKENS, POOL_CHUNKS - 5, POOL_CHUNKS);
    assert_true(stat_of("dropped_stores", "no_room") > 0);

    stop_store();
    start_store_with_disk("1M", "8M"); // 298 chunks
    rank_fill(rank, text);
    assert_status(run_store(rank, params), KVF_BUSY);
    stop_store();
    start_store_with_disk("1M", "8M");
    assert_in_range(restore_text(rank, text) / SMALL_CHUNK_TOKENS, 290, 298);
}

static void a_chunk_larger_than_the_pool_evicts_nothing(void **state)
{
    start_with(FLAGS("--ram", "1M"));
    struct text *kept = chain_of(0, 3);
    store_text(rank, kept);
    struct model *large = make_model(
        (struct model){.layer_count = 2, .layers = {{.head_count = 1, .part_bytes = {40000}}}});
    struct rank *wide = make_rank(large, (struct layout){.max_tokens = 16});
    assert_error(run_store(wide, transfer_of(wide, make_text(large, (struct text){.length = 16}))),
                 KVF_BUSY, "raise --ram");
    assert_int_equal(held_chunks(kept), 3);
}

static void a_superseded_tail_goes_first(void **state)
{
    start_with(FLAGS("--ram", "1M"));
    struct text *oldest = chain_of(1, 20);
    struct text *turn = make_text(model, (struct text){.length = 31});
    struct text *next_turn = chain_of(0, 2);
    store_text(rank, oldest);
    store_text(rank, turn);
    assert_int_equal(restore_text(rank, next_turn), 31);
    store_text(rank, next_turn);
    assert_int_equal(held_tokens(turn), 31);
    store_text(rank, chain_of(2, POOL_CHUNKS - 22));
    assert_int_equal(held_tokens(turn), 16);
    assert_int_equal(held_chunks(oldest), 20);
}

static void a_hit_that_is_evicted_fails_once_and_then_misses(void **state)
{
    start_with(FLAGS("--ram", "1M"));
    struct text *text = chain_of(0, 20);
    store_text(rank, text);
    assert_int_equal(held_chunks(text), 20);
    store_text(rank, chain_of(1, POOL_CHUNKS - 12));

    kvf_op *op = NULL;
    kvf_transfer_params params = transfer_of(rank, text);
    rank_poison(rank);
    assert_ok(kvf_load(rank->pages, &params, &op));
    assert_status(kvf_op_wait(op), KVF_MISS);
    uint32_t done_token = kvf_op_done_token(op);
    kvf_op_free(op);
    assert_in_range(done_token, SMALL_CHUNK_TOKENS, 12 * SMALL_CHUNK_TOKENS);
    assert_true(rank_holds(rank, text, done_token));
    assert_int_equal(restore_text(rank, text), 12 * SMALL_CHUNK_TOKENS);
    assert_true(stat_of("misses", "evicted") > 0);
}

static kvf_status hold(kvf_client *client, const struct text *text, uint64_t id)
{
    return kvf_hold(
        client, text->prompt,
        &KVF_INIT(kvf_hold_params, .id = id, .end_token = text->length, .timeout_ms = PATIENCE_MS));
}

static void churn(uint32_t first_topic)
{
    for (uint32_t topic = first_topic; topic < first_topic + 8; topic++) {
        store_text(rank, chain_of(topic, 10));
    }
}

static void a_hold_ends_with_its_client_or_when_told_to(void **state)
{
    start_with(FLAGS("--ram", "1M"));
    struct text *texts[] = {
        chain_of(0, 5), make_text(model, (struct text){.length = 70, .topic = 1}), chain_of(2, 5)};
    kvf_client *holder = NULL;
    assert_ok(kvf_client_open(&KVF_INIT(kvf_client_params, .socket_path = world.socket.text,
                                        .flags = KVF_CLIENT_LOOKUP_ONLY),
                              &holder));
    assert_ok(hold(holder, texts[0], 1)); // before they are stored
    assert_ok(hold(world.client, texts[1], 1));
    assert_ok(hold(world.client, texts[2], 2));
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        store_text(rank, texts[i]);
    }
    churn(10);
    assert_int_equal(held_chunks(texts[0]), 5);
    kvf_client_close(holder);
    EVENTUALLY(stat_of("pins", NULL) == 2)
        ;
    churn(20);
    assert_int_equal(held_chunks(texts[0]), 0);
    assert_ok(load_text(rank, texts[1]));
    assert_ok(load_text(rank, texts[2]));

    assert_ok(hold(world.client, texts[0], 1)); // in place of the other
    kvf_unhold(world.client, 1);
    kvf_unhold(world.client, 2);
    assert_nothing_is_pinned();
    churn(30);
    assert_int_equal(held_tokens(texts[1]) + held_tokens(texts[2]), 0);
}

enum {
    TALKERS = 8,
    CONVERSATIONS = 6,
    TURNS = 5
};

struct talker {
    pthread_t thread;
    struct rank *rank;
    struct text *texts[CONVERSATIONS][TURNS];
    uint32_t loaded_tokens;
    uint32_t wrong_loads;
};

// cmocka's assertions belong to the main thread, so this only counts.
static void *talk(void *argument)
{
    struct talker *talker = argument;
    for (size_t i = 0; i < (size_t)CONVERSATIONS * TURNS; i++) {
        const struct text *text = talker->texts[i % CONVERSATIONS][i / CONVERSATIONS];
        kvf_match match = {.size = sizeof match};
        kvf_lookup(talker->rank->layout.client, text->prompt,
                   &KVF_INIT(kvf_lookup_params, .timeout_ms = PATIENCE_MS), &match);
        kvf_transfer_params params = transfer_of(talker->rank, text);
        params.end_token = match.tokens;
        params.stored_tokens = match.stored_tokens;
        rank_poison(talker->rank);
        if (run_load(talker->rank, params) == KVF_OK) {
            talker->loaded_tokens += match.tokens;
            talker->wrong_loads += !rank_holds(talker->rank, text, match.tokens);
        }
        params = transfer_of(talker->rank, text);
        params.flags = i % 3 ? KVF_TRANSFER_WAIT_FOR_ROOM : 0;
        rank_fill(talker->rank, text);
        run_store(talker->rank, params);
    }
    return NULL;
}

static uint64_t allocated_bytes(const char *name)
{
    struct stat file;
    assert_int_equal(stat(path_format("%s/%s", world.disks[0].text, name).text, &file), 0);
    return (uint64_t)file.st_blocks * 512;
}

static void eight_clients_spill_constantly_within_one_budget(void **state)
{
    start_with(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk-size", "9M"));
    static struct talker talkers[TALKERS];
    for (uint32_t i = 0; i < TALKERS; i++) {
        talkers[i] = (struct talker){
            .rank = make_rank(model, (struct layout){.max_tokens = 300, .client = open_client(0)})};
        for (uint32_t j = 0; j < CONVERSATIONS * TURNS; j++) {
            talkers[i].texts[j / TURNS][j % TURNS] =
                make_text(model, (struct text){.length = 50 + 37 * (j % TURNS) + i,
                                               .topic = 100 * i + j / TURNS,
                                               .shared_tokens = 20});
        }
    }
    for (size_t i = 0; i < TALKERS; i++) {
        assert_int_equal(pthread_create(&talkers[i].thread, NULL, talk, &talkers[i]), 0);
    }
    uint32_t loaded_tokens = 0;
    for (size_t i = 0; i < TALKERS; i++) {
        pthread_join(talkers[i].thread, NULL);
        assert_int_equal(talkers[i].wrong_loads, 0);
        loaded_tokens += talkers[i].loaded_tokens;
    }
    assert_true(loaded_tokens > 0 && stat_of("hit_tokens", "disk") > 0 &&
                stat_of("evictions", "disk") > 0);
    assert_int_equal(stat_of("checksum_failures", NULL), 0);
    assert_in_range(stat_of("used_bytes", "ram"), 1, MIB);
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    assert_in_range(allocated_bytes("data") + allocated_bytes("index"), 1, 9 * MIB);
    assert_nothing_is_pinned();

    // All room comes back.
    assert_ok(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL));
    assert_int_equal(
        stat_of("used_bytes", "ram") + stat_of("used_bytes", "disk") + stat_of("shards", NULL), 0);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(the_least_recently_loaded_prefix_shrinks_from_its_end),
        TEST(a_shared_parent_outlives_all_its_children),
        TEST(a_prefix_longer_than_the_tiers_keeps_its_front),
        TEST(a_chunk_larger_than_the_pool_evicts_nothing),
        TEST(a_superseded_tail_goes_first),
        TEST(a_hit_that_is_evicted_fails_once_and_then_misses),
        TEST(a_hold_ends_with_its_client_or_when_told_to),
        TEST(eight_clients_spill_constantly_within_one_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
