// Ranges, deadlines, streams and damage, on whichever memory is being tested.
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/kv/shard.h"
#include "tests/support/raw_client.h"

enum {
    LENGTH = 100
};

static struct model *model;
static struct rank *rank;
static struct text *text;

static int start(void **state)
{
    set_up_world(state);
    start_store_with_disk("64M", "128M");
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    text = make_text(model, (struct text){.length = LENGTH});
    return 0;
}

static void a_load_writes_its_tokens_and_layers_and_no_others(void **state)
{
    static const uint32_t ranges[][4] = {{0, 99, 0, 0},   {17, 18, 0, 0}, {5, 70, 1, 2},
                                         {96, 100, 3, 0}, {16, 32, 0, 1}, {9, 9, 0, 0}};
    store_text(rank, text);
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        kvf_transfer_params params = transfer_of(rank, text);
        params.first_token = ranges[i][0];
        params.end_token = ranges[i][1];
        params.first_layer = ranges[i][2];
        params.layer_count = ranges[i][3];
        params.stored_tokens = LENGTH;
        rank_poison(rank);
        assert_ok(run_load(rank, params));
        rank_imagine(rank, text, &params);
        assert_true(rank_matches_image(rank));
    }
}

static void a_store_may_come_in_stages_and_skips_what_is_there(void **state)
{
    rank_fill(rank, text);
    kvf_transfer_params params = transfer_of(rank, text);
    params.first_token = 50; // from 48
    assert_ok(run_store(rank, params));
    assert_int_equal(held_tokens(text), 0);
    params.first_token = 0;
    params.end_token = 48;
    assert_ok(run_store(rank, params));

    // The first to be published wins.
    uint64_t written_bytes = stat_of("written_bytes", "ram");
    rank_poison(rank);
    assert_ok(run_store(rank, transfer_of(rank, text)));
    assert_int_equal(stat_of("written_bytes", "ram"), written_bytes);
    assert_int_equal(restore_text(rank, text), LENGTH);
}

// Its chunks are larger than a batch.
static void a_long_prompt_streams_from_disk_through_a_small_pool(void **state)
{
    struct model *large =
        make_model((struct model){.chunk_tokens = 256,
                                  .layer_count = 6,
                                  .layers = {{.head_count = 4, .part_bytes = {256, 256}}}});
    struct text *long_text = make_text(large, (struct text){.length = 2500});
    struct rank *wide = make_rank(large, (struct layout){.block_tokens = 16, .max_tokens = 2500});
    stop_store();
    start_store_with_disk("10M", "128M");
    store_text(wide, long_text);
    assert_int_equal(restore_text(wide, long_text), 2500);
    assert_true(stat_of("hit_tokens", "disk") > 1500);
    assert_nothing_is_pinned();
}

static void many_transfers_run_at_once(void **state)
{
    enum {
        COUNT = 24
    };
    struct rank *ranks[COUNT];
    struct text *texts[COUNT];
    kvf_op *ops[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) {
        ranks[i] = make_rank(model, (struct layout){.max_tokens = 700});
        texts[i] = make_text(model, (struct text){.length = 600 + i, .topic = i});
        i % 2 ? store_text(ranks[i], texts[i]) : rank_fill(ranks[i], texts[i]);
    }
    for (uint32_t round = 0; round < 2; round++) {
        for (uint32_t i = 0; i < COUNT; i++) {
            kvf_transfer_params params = transfer_of(ranks[i], texts[i]);
            if (i % 2 || round == 1) {
                rank_poison(ranks[i]);
            }
            assert_ok(
                (i % 2 || round == 1 ? kvf_load : kvf_store)(ranks[i]->pages, &params, &ops[i]));
        }
        for (uint32_t i = 0; i < COUNT; i++) {
            assert_ok(kvf_op_wait(ops[i]));
            assert_true(kvf_op_released(ops[i]));
            assert_int_equal(kvf_op_done_token(ops[i]), texts[i]->length);
            kvf_op_free(ops[i]);
            assert_true(rank_holds(ranks[i], texts[i], texts[i]->length));
        }
    }
}

static void a_wrong_transfer_is_refused_by_name(void **state)
{
    kvf_transfer_params good = transfer_of(rank, text);
    kvf_transfer_params params = good;
    params.end_token = LENGTH + 1;
    assert_error(run_load(rank, params), KVF_INVALID, "no range of a prompt of 100");
    params = good;
    params.stored_tokens = 50;
    assert_error(run_load(rank, params), KVF_INVALID, "stored_tokens is 50");
    params = good;
    params.layer_count = 5;
    assert_error(run_load(rank, params), KVF_INVALID, "not among the namespace's 4");
    assert_error(run_store(rank, params), KVF_INVALID, "are for loads");
    params = good;
    params.flags = 1 << 20;
    assert_error(run_load(rank, params), KVF_UNSUPPORTED, "flags");
    rank->blocks[0][3] = KVF_NO_BLOCK;
    assert_error(run_store(rank, good), KVF_INVALID, "entry 3 of block table 0 is -1");
    rank->blocks[0][3] = (int32_t)rank->layers[0].block_count;
    assert_error(run_load(rank, good), KVF_INVALID, "entry 3 of block table 0");
    rank->tables[0].count--;
    assert_error(run_load(rank, good), KVF_INVALID, "has 24 entries, and the transfer needs 25");
}

static void damaged_ram_is_zeroed_counted_and_then_a_miss(void **state)
{
    store_text(rank, text);
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    struct raw_client *vandal = raw_greet();
    uint64_t offset = 0;
    assert_ok(raw_fetch(vandal, 1, text, &offset));
    raw_send(vandal, MESSAGE_RELEASE, 1, NULL, 0);
    // The second chunk's shards lie behind the first's. This is in its first head's first layer.
    vandal->pool[offset + SMALL_CHUNK_BYTES + shard_directory_bytes(4) + 100] ^= 1;

    kvf_op *op = NULL;
    kvf_transfer_params params = transfer_of(rank, text);
    rank_poison(rank);
    assert_ok(kvf_load(rank->pages, &params, &op));
    assert_error(kvf_op_wait(op), KVF_CORRUPT, "checksum");
    assert_int_equal(kvf_op_done_token(op), SMALL_CHUNK_TOKENS);
    kvf_op_free(op);

    rank_imagine(rank, text, &params);
    uint8_t *loaded = rank_snapshot(rank);
    size_t zeroed = 0;
    for (size_t i = 0; i < rank->size_bytes; i++) {
        assert_true(loaded[i] == rank->image[i] || loaded[i] == 0);
        zeroed += loaded[i] != rank->image[i];
    }
    free(loaded);
    assert_in_range(zeroed, 2000, SMALL_CHUNK_TOKENS * 128);
    assert_int_equal(stat_of("checksum_failures", NULL), 1);
    assert_int_equal(stat_of("misses", "corrupt"), 1);
    assert_int_equal(restore_text(rank, text), SMALL_CHUNK_TOKENS);
    store_text(rank, text);
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void transfers_end_by_their_deadline_while_the_store_is_frozen(void **state)
{
    store_text(rank, text);
    rank_poison(rank);
    freeze_store();
    kvf_transfer_params params = transfer_of(rank, text);
    kvf_op *cancelled = NULL;
    assert_ok(kvf_load(rank->pages, &params, &cancelled));
    params.timeout_ms = 30;
    assert_status(run_load(rank, params), KVF_TIMEOUT);
    assert_status(run_store(rank, params), KVF_TIMEOUT);
    assert_status(kvf_hold(world.client, text->prompt,
                           &KVF_INIT(kvf_hold_params, .id = 1, .end_token = 1, .timeout_ms = 1)),
                  KVF_TIMEOUT);
    assert_status(kvf_op_poll(cancelled), KVF_PENDING);
    kvf_op_cancel(cancelled);
    assert_status(kvf_op_poll(cancelled), KVF_CANCELLED);
    assert_true(kvf_op_released(cancelled));

    // The answers that come late must move nothing.
    kill(world.store, SIGCONT);
    assert_nothing_is_pinned();
    assert_status(kvf_op_wait(cancelled), KVF_CANCELLED);
    kvf_op_free(cancelled);
    assert_true(rank_holds(rank, text, 0));
    assert_ok(load_text(rank, text));
}

static void a_restarted_store_is_found_again(void **state)
{
    store_text(rank, text);
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    assert_ok(kvf_client_wait_ready(world.client, PATIENCE_MS));
    freeze_store();
    kvf_op *op = NULL;
    kvf_transfer_params params = transfer_of(rank, text);
    assert_ok(kvf_load(rank->pages, &params, &op));
    signal_store(SIGKILL);
    assert_status(kvf_op_wait(op), KVF_UNAVAILABLE);
    kvf_op_free(op);
    assert_error(run_load(rank, params), KVF_UNAVAILABLE, "no store is connected");

    start_store_with_disk("64M", "128M");
    assert_int_equal(restore_text(rank, text), LENGTH);
    assert_int_equal(stat_of("hit_tokens", "disk"), LENGTH);
    assert_ok(kvf_client_wait_ready(world.client, PATIENCE_MS));
    assert_ok(load_text(rank, text));
}

// Queues work on the GPU that will, in a while, overwrite the rank's pages with its image.
static void *write_image_later(uint32_t delay_ms)
{
    if (!gpu) {
        skip();
    }
    struct rank *source = make_rank(model, rank->layout);
    void *stream = NULL;
    assert_ok(gpu->copy(source->memory, rank->image, rank->size_bytes));
    assert_ok(gpu->copy_later(rank->memory, source->memory, rank->size_bytes, delay_ms, &stream));
    return stream;
}

static void transfers_follow_the_work_on_the_callers_stream(void **state)
{
    kvf_transfer_params params = transfer_of(rank, text);
    rank_imagine(rank, text, &params);
    params.stream = write_image_later(200);
    assert_ok(run_store(rank, params));

    // Had the load not waited, this poison would land on top of it.
    memset(rank->image, 0xff, rank->size_bytes);
    params.stream = write_image_later(200);
    assert_ok(run_load(rank, params));
    assert_true(rank_holds(rank, text, LENGTH));
}

static void a_busy_stream_holds_up_only_its_own_transfers(void **state)
{
    store_text(rank, text);
    struct rank *other = make_rank(model, rank->layout);
    kvf_transfer_params params = transfer_of(rank, text);
    params.stream = write_image_later(3000);
    kvf_op *op = NULL;
    assert_ok(kvf_load(rank->pages, &params, &op));
    assert_ok(run_load(other, transfer_of(other, text)));
    assert_status(kvf_op_poll(op), KVF_PENDING);
    kvf_op_cancel(op);
    assert_true(kvf_op_released(op));
    kvf_op_free(op);
    assert_true(rank_holds(other, text, LENGTH));
    assert_nothing_is_pinned();
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST_AFTER(start, a_load_writes_its_tokens_and_layers_and_no_others),
        TEST_AFTER(start, a_store_may_come_in_stages_and_skips_what_is_there),
        TEST_AFTER(start, a_long_prompt_streams_from_disk_through_a_small_pool),
        TEST_AFTER(start, many_transfers_run_at_once),
        TEST_AFTER(start, a_wrong_transfer_is_refused_by_name),
        TEST_AFTER(start, damaged_ram_is_zeroed_counted_and_then_a_miss),
        TEST_AFTER(start, transfers_end_by_their_deadline_while_the_store_is_frozen),
        TEST_AFTER(start, a_restarted_store_is_found_again),
        TEST_AFTER(start, transfers_follow_the_work_on_the_callers_stream),
        TEST_AFTER(start, a_busy_stream_holds_up_only_its_own_transfers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
