// Loads that bring the first layers first.
#include <signal.h>
#include <stdlib.h>

#include "engine/tiers/gate.h"
#include "kernels/kv/shard.h"
#include "tests/support/drive_fixture.h"
#include "tests/support/raw_client.h"

static kvf_transfer_params by_layer(const struct rank *loader, const struct text *loaded)
{
    kvf_transfer_params params = transfer_of(loader, loaded);
    params.flags = KVF_TRANSFER_BY_LAYER;
    return params;
}

static void every_kind_of_layer_arrives_whichever_ranks_stored_it(void **state)
{
    enum {
        TOKENS = 40 * SMALL_CHUNK_TOKENS + 3
    };
    start_store(FLAGS("--ram", "32M", "--compression", "on"));
    struct test_layer full = {.head_count = 2, .part_bytes = {128, 128}};
    struct test_layer sliding = {KVF_ATTENTION_SLIDING, 40, 2, {64, 64}};
    struct test_layer snapshot = {KVF_ATTENTION_STATE, 0, 1, {512}};
    struct model *mixed = make_model((struct model){
        .layer_count = 9,
        .layers = {sliding, full, full, snapshot, full, sliding, sliding, sliding, full},
        .opaque_layout = "test",
        .shrinks = true});
    struct text *long_text = make_text(mixed, (struct text){.length = TOKENS});
    store_text(make_rank(mixed, (struct layout){.max_tokens = TOKENS, .layer_count = 4}),
               long_text);
    store_text(make_rank(mixed, (struct layout){.max_tokens = TOKENS, .first_layer = 4}),
               long_text);
    for (uint32_t first_layer = 0; first_layer < mixed->layer_count; first_layer += 2) {
        struct rank *reader =
            make_rank(mixed, (struct layout){.max_tokens = TOKENS, .first_layer = first_layer});
        rank_drop_sliding_blocks(reader, TOKENS - 40);
        rank_poison(reader);
        kvf_transfer_params params = by_layer(reader, long_text);
        kvf_op *op = NULL;
        assert_ok(kvf_load(reader->pages, &params, &op));
        for (uint32_t layer = 0; layer < mixed->layer_count; layer++) {
            assert_ok(kvf_op_wait_layer(op, layer, 0));
            assert_true(kvf_op_done_layer(op) > layer);
        }
        assert_ok(kvf_op_poll(op));
        assert_error(kvf_op_wait_layer(op, mixed->layer_count, 0), KVF_INVALID, "layer 9");
        kvf_op_free(op);
        assert_true(rank_holds(reader, long_text, TOKENS));
    }
    assert_int_equal(stat_of("hit_tokens", "ram"), TOKENS); // by the one that has the first layer
}

// So many chunks that the bytes of a step, averaged over them, are fewer than one.
static void a_short_window_may_end_a_prompt_of_very_many_chunks(void **state)
{
    enum {
        TOKENS = 140000
    };
    start_store(FLAGS("--ram", "1M"));
    struct model *sliding = make_model((struct model){
        .chunk_tokens = 1, .layer_count = 1, .layers = {{KVF_ATTENTION_SLIDING, 2, 1, {16}}}});
    struct text *long_text = make_text(sliding, (struct text){.length = TOKENS});
    struct rank *reader =
        make_rank(sliding, (struct layout){.block_tokens = 1, .max_tokens = TOKENS});
    rank_drop_sliding_blocks(reader, TOKENS - 1);
    assert_status(run_load(reader, by_layer(reader, long_text)), KVF_MISS);
}

static void the_layers_before_a_damaged_one_are_whole(void **state)
{
    start_store(FLAGS("--ram", "8M"));
    store_text(rank, text);
    struct raw_client *vandal = raw_greet();
    uint64_t offset = 0;
    assert_ok(raw_fetch(vandal, 1, text, &offset));
    raw_send(vandal, MESSAGE_RELEASE, 1, NULL, 0);
    vandal->pool[offset + shard_directory_bytes(4) + 2 * SMALL_CHUNK_TOKENS * 128] ^= 1;

    kvf_op *op = NULL;
    kvf_transfer_params params = by_layer(rank, text);
    rank_poison(rank);
    assert_ok(kvf_load(rank->pages, &params, &op));
    // The store drops the chunk when it hears, and so might refuse an earlier layer that is late.
    kvf_status status = kvf_op_wait_layer(op, 2, 0);
    assert_true(status == KVF_CORRUPT || status == KVF_MISS);
    uint32_t done_layer = kvf_op_done_layer(op);
    assert_true(status == KVF_CORRUPT ? done_layer == 2 : done_layer < 2);
    assert_status(kvf_op_wait_layer(op, 1, 0), done_layer == 2 ? KVF_OK : KVF_MISS);
    assert_int_equal(kvf_op_done_token(op), 0);
    kvf_op_free(op);

    rank_imagine(rank, text, &params);
    uint8_t *loaded = rank_snapshot(rank);
    assert_memory_equal(loaded, rank->image,
                        (size_t)((uint8_t *)rank->layers[done_layer].parts[0].base - rank->memory));
    free(loaded);
}

static void waiting_for_a_layer_can_run_out_and_the_load_go_on(void **state)
{
    start_store(FLAGS("--ram", "8M"));
    store_text(rank, text);
    rank_poison(rank);
    freeze_store();
    kvf_op *op = NULL;
    kvf_transfer_params params = by_layer(rank, text);
    assert_ok(kvf_load(rank->pages, &params, &op));
    assert_status(kvf_op_wait_layer(op, 0, 10), KVF_PENDING);
    assert_int_equal(kvf_op_done_layer(op), 0);
    kill(world.store, SIGCONT);
    assert_ok(kvf_op_wait_layer(op, 3, 0));
    kvf_op_free(op);
    assert_true(rank_holds(rank, text, LENGTH));
    assert_error(run_store(rank, params), KVF_INVALID, "are for loads");
}

static void the_engine_gives_up_a_layer_that_does_not_come(void **state)
{
    start_store(FLAGS("--ram", "8M"));
    store_text(rank, text);
    freeze_store();
    kvf_op *op = NULL;
    kvf_transfer_params params = by_layer(rank, text);
    assert_ok(kvf_load(rank->pages, &params, &op));
    await_layer_of_op(op, 0);
    assert_status(kvf_op_poll(op), KVF_CANCELLED);
    kvf_op_free(op);
    kill(world.store, SIGCONT);
    assert_nothing_is_pinned();
}

static void a_disk_is_read_once_whether_or_not_the_prompt_fits_in_ram(void **state)
{
    for (uint32_t chunk_count = 20; chunk_count <= 80; chunk_count *= 4) {
        uint32_t length = chunk_count * SMALL_CHUNK_TOKENS;
        struct rank *reader = make_rank(model, (struct layout){.max_tokens = length});
        struct text *stored = make_text(model, (struct text){.length = length, .topic = length});
        start_store_with_disk("1M", "16M");
        store_text(reader, stored);
        restart();
        rank_poison(reader);
        assert_ok(run_load(reader, by_layer(reader, stored)));
        assert_true(rank_holds(reader, stored, length));
        assert_int_equal(stat_of("read_bytes", "disk"), chunk_count * SMALL_CHUNK_BYTES);
        stop_store();
    }
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(every_kind_of_layer_arrives_whichever_ranks_stored_it),
        TEST(a_short_window_may_end_a_prompt_of_very_many_chunks),
        DRIVE_TEST(the_layers_before_a_damaged_one_are_whole),
        DRIVE_TEST(waiting_for_a_layer_can_run_out_and_the_load_go_on),
        DRIVE_TEST(the_engine_gives_up_a_layer_that_does_not_come),
        DRIVE_TEST(a_disk_is_read_once_whether_or_not_the_prompt_fits_in_ram),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
