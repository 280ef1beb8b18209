// Bringing chunks into RAM ahead of their load, and saying how long that would take.
#include "tests/support/drive_fixture.h"
#include "tests/support/nodes.h"

static void await_in_ram(const struct text *awaited, uint32_t token_count)
{
    EVENTUALLY(look_up(world.client, awaited).ram_tokens == token_count)
        ;
    assert_nothing_is_pinned();
}

static void a_prefetch_goes_as_far_as_the_disk_has_and_counts_as_no_hit(void **state)
{
    start_store_with_disk("1M", "16M");
    store_text(rank, front_of_text(7));
    restart();
    kvf_client *scheduler = open_client(KVF_CLIENT_LOOKUP_ONLY);
    kvf_prefetch_params back =
        KVF_INIT(kvf_prefetch_params, .first_token = 5 * SMALL_CHUNK_TOKENS + 1,
                 .end_token = 7 * SMALL_CHUNK_TOKENS);
    assert_ok(kvf_prefetch(scheduler, text->prompt, &back));
    await_in_ram(text, 2 * SMALL_CHUNK_TOKENS);
    assert_int_equal(look_up(world.client, text).ram_prefix_tokens, 0);

    assert_ok(kvf_prefetch(scheduler, text->prompt, NULL));
    await_in_ram(text, 7 * SMALL_CHUNK_TOKENS);
    assert_int_equal(look_up(world.client, text).ram_prefix_tokens, 7 * SMALL_CHUNK_TOKENS);
    assert_int_equal(stat_of("prefetched_bytes", NULL), 7 * SMALL_CHUNK_BYTES);
    assert_int_equal(stat_of("hits", "disk") + stat_of("misses", "evicted"), 0);
    assert_int_equal(restore_text(rank, text), 7 * SMALL_CHUNK_TOKENS);
    assert_int_equal(stat_of("read_bytes", "disk"), 7 * SMALL_CHUNK_BYTES);

    back.end_token = LENGTH + 1;
    assert_error(kvf_prefetch(scheduler, text->prompt, &back), KVF_INVALID, "no range");
}

static void a_prefetch_takes_at_most_half_of_ram(void **state)
{
    enum {
        TOKENS = 100 * SMALL_CHUNK_TOKENS,
        FITTING = MIB / 2 / (SMALL_CHUNK_TOKENS * 4 * 2 * 128),
    };
    start_store_with_disk("1M", "16M");
    struct text *long_text = make_text(model, (struct text){.length = TOKENS});
    store_text(make_rank(model, (struct layout){.max_tokens = TOKENS}), long_text);
    restart();
    assert_ok(kvf_prefetch(world.client, long_text->prompt, NULL));
    await_in_ram(long_text, FITTING * SMALL_CHUNK_TOKENS);
    assert_int_equal(stat_of("read_bytes", "disk"), FITTING * SMALL_CHUNK_BYTES);
}

static void a_prefetch_waits_while_a_load_reads(void **state)
{
    struct text *later = text_about(1);
    start_faulty_store();
    store_text(rank, text);
    store_text(rank, later);
    stop_store();
    start_faulty_store();
    world.faults->stall_reads = true;
    kvf_op *op = NULL;
    kvf_transfer_params params = transfer_of(rank, text);
    params.end_token = SMALL_CHUNK_TOKENS;
    assert_ok(kvf_load(rank->pages, &params, &op));
    assert_ok(kvf_prefetch(world.client, later->prompt, NULL));
    assert_int_equal(held_tokens(later), LENGTH); // so the store has come to the prefetch
    assert_int_equal(stat_of("transfers", NULL), 1);
    world.faults->stall_reads = false;
    assert_ok(kvf_op_wait(op));
    kvf_op_free(op);
    await_in_ram(later, LENGTH);
}

static void a_prefetch_brings_what_a_peer_has_and_measures_the_network(void **state)
{
    enum {
        TOKENS = 200 * SMALL_CHUNK_TOKENS
    };
    start_nodes(2, FLAGS("--ram", "32M"));
    struct model *shared = make_small_model();
    struct rank *writer = rank_on(0, shared, (struct layout){.max_tokens = TOKENS});
    struct text *texts[2];
    for (uint32_t i = 0; i < COUNT_OF(texts); i++) {
        texts[i] = make_text(shared, (struct text){.length = TOKENS, .topic = i});
        store_text(writer, texts[i]);
    }
    await_match(1, texts[0], TOKENS);
    await_match(1, texts[1], TOKENS);
    assert_int_equal(look_up(world.client, texts[1]).fetch_ms, 0);
    assert_ok(kvf_prefetch(world.client, texts[0]->prompt, NULL));
    await_in_ram(texts[0], TOKENS);
    assert_true(look_up(world.client, texts[1]).fetch_ms > 0);
    assert_int_equal(look_up(world.client, texts[0]).fetch_ms, 0);
}

// A limit makes the drive no faster than it says, however slow the machine is.
static void a_restarted_store_knows_its_drive_before_the_first_load(void **state)
{
    enum {
        TOKENS = 1024,
        KV_MIB = 80,
        LIMIT_MIB = 40,
    };
    start_store_with_disk("128M", "128M");
    struct model *wide =
        make_model((struct model){.chunk_tokens = 256,
                                  .layer_count = 1,
                                  .layers = {{.head_count = 10, .part_bytes = {8192}}}});
    struct text *stored = make_text(wide, (struct text){.length = TOKENS});
    struct rank *writer = make_rank(wide, (struct layout){.max_tokens = TOKENS});
    rank_poison(writer);
    kvf_transfer_params params = transfer_of(writer, stored);
    params.flags = KVF_TRANSFER_WAIT_FOR_ROOM;
    assert_ok(run_store(writer, params));
    stop_store();
    start_store(FLAGS("--ram", "128M", "--disk", world.disks[0].text, "--disk-size", "128M",
                      "--disk-read-limit", "40MiB"));
    EVENTUALLY(look_up(world.client, stored).fetch_ms > 0)
        ;
    assert_true(look_up(world.client, stored).fetch_ms >= 1000 * KV_MIB / LIMIT_MIB);
    assert_int_equal(stat_of("read_bytes", "disk"), 0);
}

static void a_drive_that_has_only_been_written_is_no_faster_than_its_read_limit(void **state)
{
    enum {
        TOKENS = 100 * SMALL_CHUNK_TOKENS
    };
    start_store(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk-size", "64M",
                      "--disk-read-limit", "1MiB"));
    struct model *small = make_small_model();
    struct rank *writer = make_rank(small, (struct layout){.max_tokens = TOKENS});
    struct text *texts[8];
    for (uint32_t i = 0; i < COUNT_OF(texts); i++) {
        texts[i] = make_text(small, (struct text){.length = TOKENS, .topic = i});
        store_text(writer, texts[i]);
    }
    kvf_match match = look_up(world.client, texts[0]);
    uint64_t far_chunks = (match.tokens - match.ram_tokens) / SMALL_CHUNK_TOKENS;
    assert_true(far_chunks > 0);
    assert_true(match.fetch_ms >= 1000 * far_chunks * SMALL_CHUNK_BYTES / MIB);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(a_prefetch_goes_as_far_as_the_disk_has_and_counts_as_no_hit),
        DRIVE_TEST(a_prefetch_takes_at_most_half_of_ram),
        DRIVE_TEST(a_prefetch_waits_while_a_load_reads),
        NODES_TEST(a_prefetch_brings_what_a_peer_has_and_measures_the_network),
        TEST(a_restarted_store_knows_its_drive_before_the_first_load),
        TEST(a_drive_that_has_only_been_written_is_no_faster_than_its_read_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
