// Attention in turns, each of which has only its own keys on the device.
#include <stdio.h>
#include <string.h>

#include "tests/support/model_attention.h"

enum {
    MAX_CUTS = 6,
    ROWS_BEFORE = 3, // of another sequence
};

struct turn_trial {
    struct attention_shape shape;
    uint32_t row_count;
    uint32_t token_count;
    uint32_t cuts[MAX_CUTS]; // where each turn but the last ends
};

struct turns {
    struct attention attention;
    uint32_t sequence;
    struct values carry;
    struct values out;
};

// Copies of the blocks with these keys, shuffled anew among NaN.
static struct paging stage_keys(const struct turns *turns, uint32_t first_key, uint32_t end_key)
{
    const struct paging *whole = &turns->attention.scene.paging;
    const struct attention_shape *shape = &whole->shape;
    struct paging staged = make_paging(*shape, &(uint32_t){end_key - first_key}, 1);
    size_t block_bytes = (size_t)shape->kv_head_count * tile_bytes(shape, rig.params.dtype);
    const int32_t *blocks =
        whole->blocks + whole->first_blocks[turns->sequence] + first_key / shape->block_tokens;
    size_t count = divide_up(end_key - first_key, shape->block_tokens);
    uint8_t *pages = download_stored(staged.pages);
    for (size_t i = 0; i < count; i++) {
        memcpy(pages + staged.blocks[i] * block_bytes,
               turns->attention.stored + blocks[i] * block_bytes, block_bytes);
    }
    rig.ops->upload(rig.device, staged.pages.memory, pages, staged.block_count * block_bytes);
    staged.device_blocks = upload(staged.blocks, count * sizeof *staged.blocks);
    return staged;
}

static size_t out_row_bytes(const struct turns *turns)
{
    return turns->out.count / turns->attention.scene.batch.host.row_count *
           dtype_bytes(turns->out.dtype);
}

static void expect_untouched(const struct turns *turns, size_t first_written, size_t end_written)
{
    const uint8_t *out = download_stored(turns->out);
    size_t row_bytes = out_row_bytes(turns);
    for (size_t row = 0; row < turns->attention.scene.batch.host.row_count; row++) {
        for (size_t i = 0; (row < first_written || row >= end_written) && i < row_bytes; i++) {
            if (out[row * row_bytes + i] != POISON_BYTE) {
                fail_trial(turns->attention.scene.name, "row %zu was written, %s", row,
                           end_written == 0 ? "before the last turn" : "and is not the turn's");
                return;
            }
        }
    }
}

static void take_turn(const struct turns *turns, uint32_t first_key, uint32_t end_key)
{
    const struct batch_sequence *own =
        &turns->attention.scene.batch.host.sequences[turns->sequence];
    struct paging staged = stage_keys(turns, first_key, end_key);
    struct turn turn = {
        .first_row = own->first_row,
        .row_count = own->row_count,
        .first_position = own->token_count - own->row_count,
        .first_key = first_key,
        .end_key = end_key,
        .blocks = staged.device_blocks,
        .carry = turns->carry.memory,
    };
    rig.ops->attend_turn(rig.device, &turn, &staged.shape, turns->attention.qkv.memory,
                         staged.pages.memory, turns->out.memory);
    bool is_last = end_key == own->token_count;
    expect_untouched(turns, own->first_row, is_last ? own->first_row + own->row_count : 0);
    download_stored(turns->carry); // for the poison behind it
}

static void expect_the_bits_of_attend(const struct turns *turns)
{
    const struct scene *scene = &turns->attention.scene;
    const struct batch_sequence *own = &scene->batch.host.sequences[turns->sequence];
    const uint8_t *at_once = download_stored(run_attend(scene, turns->attention.qkv));
    const uint8_t *in_turns = download_stored(turns->out);
    size_t row_bytes = out_row_bytes(turns);
    for (size_t row = own->first_row; row < own->first_row + own->row_count; row++) {
        if (memcmp(in_turns + row * row_bytes, at_once + row * row_bytes, row_bytes) != 0) {
            fail_trial(scene->name, "row %zu does not have the bits that `attend` gives", row);
            return;
        }
    }
}

static const char *name_turns(const struct turn_trial *trial, const char *shape_name)
{
    enum {
        NAME_BYTES = 256
    };
    char *name = host_memory(NAME_BYTES);
    int length = snprintf(name, NAME_BYTES, "%s, turns that end at", shape_name);
    for (size_t i = 0; i < MAX_CUTS && trial->cuts[i] > 0; i++) {
        length += snprintf(name + length, NAME_BYTES - length, " %u", trial->cuts[i]);
    }
    snprintf(name + length, NAME_BYTES - length, " %u", trial->token_count);
    return name;
}

static void check_turns(const struct turn_trial *trial, const struct trial *batch,
                        uint32_t sequence)
{
    const struct attention_shape *shape = &batch->shape;
    struct turns turns = {make_attention(batch), .sequence = sequence};
    turns.attention.scene.name = name_turns(trial, turns.attention.scene.name);
    size_t head_floats = value_dim(shape) + CARRY_EXTRA_FLOATS;
    turns.carry =
        poisoned_values(DTYPE_FLOAT32, head_floats * shape->head_count * trial->row_count);
    turns.out = blank_outputs(&turns.attention.scene);
    uint32_t first_key = 0;
    for (size_t i = 0; i < MAX_CUTS && trial->cuts[i] > 0; i++) {
        take_turn(&turns, first_key, trial->cuts[i]);
        first_key = trial->cuts[i];
    }
    take_turn(&turns, first_key, trial->token_count);
    expect_attention(&turns.attention, turns.out, sequence, 1);
    if (!gpu) {
        expect_the_bits_of_attend(&turns);
    }
}

// Each plain and in fp8, and one of those behind the rows of another sequence.
static void check_turn_trials(const struct turn_trial *trials, size_t count)
{
    uint32_t visits = 0;
    for (size_t i = 0; i < 2 * count; i++) {
        const struct turn_trial *trial = &trials[i / 2];
        uint32_t sequence = (i + i / 2) % 2;
        struct trial batch = {trial->shape, .chunks = {{ROWS_BEFORE, 5}, {2, 4}, {2, 4}}};
        batch.shape.is_fp8 = i % 2;
        batch.chunks[sequence][0] = trial->row_count;
        batch.chunks[sequence][1] = trial->token_count;
        struct device_params params = trial_params(&batch);
        for (params.thread_count = 1 + visits % 4; next_sampled_device(params);
             params.thread_count = 1 + ++visits % 4) {
            check_turns(trial, &batch, sequence);
        }
    }
}

static void one_turn_may_be_all(void **state)
{
    static const struct turn_trial trials[] = {
        {PLAIN(4, 2, 64, 16, 0), 1, 1},   {PLAIN(4, 1, 128, 16, 0), 1, 300},
        {PLAIN(3, 1, 64, 16, 0), 70, 70}, {PLAIN(2, 1, 24, 4, 0), 9, 130},
        {LATENT(4, 32, 8, 16), 20, 100},  {LATENT(2, 512, 64, 16), 2, 66},
    };
    check_turn_trials(trials, COUNT_OF(trials));
}

static void a_single_row_takes_many_keys_in_uneven_turns(void **state)
{
    static const struct turn_trial trials[] = {
        {PLAIN(4, 1, 128, 16, 0), 1, 1500, {64, 1024, 1088, 1408}},
        {PLAIN(9, 3, 64, 1, 0), 1, 330, {64, 128, 192, 256, 320}},
        {PLAIN(2, 1, 256, 32, 0), 1, 500, {384}},
        {PLAIN(2, 1, 16, 256, 0), 1, 5000, {256, 4096, 4864}},
        {LATENT(3, 72, 8, 8), 1, 1000, {640, 704}},
        {LATENT(16, 512, 64, 16), 1, 140, {64, 128}},
    };
    check_turn_trials(trials, COUNT_OF(trials));
}

static void the_last_turn_may_begin_at_the_first_row(void **state)
{
    static const struct turn_trial trials[] = {
        {PLAIN(4, 1, 128, 16, 0), 1, 129, {128}}, {PLAIN(8, 2, 64, 16, 0), 5, 197, {64, 192}},
        {PLAIN(1, 1, 128, 64, 0), 70, 134, {64}}, {PLAIN(2, 2, 40, 16, 0), 64, 128, {64}},
        {LATENT(2, 512, 64, 64), 1, 65, {64}},    {LATENT(4, 32, 8, 16), 30, 158, {64, 128}},
    };
    check_turn_trials(trials, COUNT_OF(trials));
}

static void many_rows_take_turns_together(void **state)
{
    static const struct turn_trial trials[] = {
        {PLAIN(2, 1, 64, 16, 0), 70, 300, {64, 192}},  {PLAIN(4, 1, 128, 32, 0), 17, 250, {128}},
        {PLAIN(2, 1, 256, 16, 0), 20, 170, {64, 128}}, {PLAIN(104, 1, 8, 16, 0), 3, 200, {64, 128}},
        {PLAIN(2, 1, 72, 128, 0), 2, 700, {512, 640}}, {LATENT(7, 32, 8, 2), 40, 200, {128}},
        {LATENT(2, 512, 64, 16), 9, 100, {64}},
    };
    check_turn_trials(trials, COUNT_OF(trials));
}

static void on_a_gpu_long_contexts_and_large_steps_take_turns(void **state)
{
    static const struct turn_trial trials[] = {
        {PLAIN(32, 8, 128, 16, 0), 1, 40001, {16384, 16448, 32768, 39936}},
        {PLAIN(32, 8, 128, 16, 0), 600, 3700, {1024, 3008}},
        {PLAIN(32, 8, 128, 16, 0), 5, 9000, {4096, 8192}},
        {PLAIN(9, 3, 64, 16, 0), 4096, 6144, {1024, 2048}},
        {PLAIN(9, 3, 64, 32, 0), 1, 8193, {1024, 8192}},
        {PLAIN(8, 4, 256, 16, 0), 1, 9000, {4096, 8192}},
        {PLAIN(8, 4, 256, 16, 0), 600, 2000, {512, 1344}},
        {LATENT(16, 512, 64, 16), 1, 20001, {8192, 19968}},
        {LATENT(128, 512, 64, 64), 1, 5000, {2048, 4096}},
        {LATENT(128, 512, 64, 16), 4, 2100, {1024, 2048}},
        {LATENT(16, 512, 64, 16), 300, 1580, {256, 1280}},
    };
    if (!gpu) {
        skip();
    }
    check_turn_trials(trials, COUNT_OF(trials));
}

int main(int count, char **arguments)
{
    begin_model_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TRIAL_TEST(one_turn_may_be_all),
        TRIAL_TEST(a_single_row_takes_many_keys_in_uneven_turns),
        TRIAL_TEST(the_last_turn_may_begin_at_the_first_row),
        TRIAL_TEST(many_rows_take_turns_together),
        TRIAL_TEST(on_a_gpu_long_contexts_and_large_steps_take_turns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
