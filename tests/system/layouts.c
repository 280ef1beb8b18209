// What one set of ranks stores, any other loads bit for bit.
#include <string.h>

#include "tests/support/oracle.h"

// clang-format off
#define FULL(heads, ...) {KVF_ATTENTION_FULL, 0, heads, {__VA_ARGS__}}
#define SLIDING(window, heads, ...) {KVF_ATTENTION_SLIDING, window, heads, {__VA_ARGS__}}
#define STATE(heads, ...) {KVF_ATTENTION_STATE, 0, heads, {__VA_ARGS__}}
// clang-format on

// An engine: tensor-parallel ranks in pipeline stages.
struct engine {
    struct layout layout;
    uint32_t stage_ends[3]; // default: one stage
};

static const struct layout layouts[] = {
    {.axes = "LPBNH", .block_tokens = 16},
    {.axes = "LBPNH", .block_tokens = 4},
    {.axes = "LBPHN", .block_tokens = 32},
    {.axes = "LBHNP", .block_tokens = 7},
    {.axes = "BLPNH", .block_tokens = 1},
    {.axes = "BHLPN", .block_tokens = 48},
    {.axes = "LBPNH", .block_tokens = 8, .page_padding_bytes = 48},
    {.axes = "LPBHN", .block_tokens = 5, .page_padding_bytes = 6, .misalignment_bytes = 2},
};

static void for_each_rank(const struct model *model, struct engine engine, const struct text *text,
                          void (*act)(struct rank *, const struct text *))
{
    engine.layout.max_tokens = text->length;
    for (size_t stage = 0; engine.layout.first_layer < model->layer_count; stage++) {
        uint32_t end = engine.stage_ends[stage] ? engine.stage_ends[stage] : model->layer_count;
        engine.layout.layer_count = end - engine.layout.first_layer;
        for (engine.layout.rank = 0; engine.layout.rank < MAX(engine.layout.rank_count, 1);
             engine.layout.rank++) {
            act(make_rank(model, engine.layout), text);
        }
        engine.layout.first_layer = end;
    }
}

static void restore_all(struct rank *rank, const struct text *text)
{
    assert_int_equal(restore_text(rank, text), text->length);
}

static void hand_over(const struct model *model, struct engine writer, struct engine reader,
                      uint32_t length)
{
    static uint32_t topic;
    struct text *text = make_text(model, (struct text){.length = length, .topic = ++topic});
    for_each_rank(model, writer, text, store_text);
    for_each_rank(model, reader, text, restore_all);
}

static struct engine engine_of(size_t layout, uint32_t rank_count)
{
    struct engine engine = {.layout = layouts[layout % COUNT_OF(layouts)]};
    engine.layout.rank_count = rank_count;
    return engine;
}

static int start(void **state)
{
    set_up_world(state);
    start_store(FLAGS("--ram", "128M"));
    return 0;
}

static void every_layout_reads_every_other(void **state)
{
    struct model *model = make_small_model();
    for (size_t writer = 0; writer < COUNT_OF(layouts); writer++) {
        for (size_t reader = 0; reader < COUNT_OF(layouts); reader++) {
            hand_over(model, engine_of(writer, 1), engine_of(reader, 1), 53);
        }
    }
}

static void every_tensor_parallel_size_reads_every_other(void **state)
{
    static const uint32_t head_counts[] = {1, 2, 8};
    size_t layout = 0;
    for (size_t i = 0; i < COUNT_OF(head_counts); i++) {
        struct model *model =
            make_model((struct model){.layer_count = 2, .layers = {FULL(head_counts[i], 32, 32)}});
        for (uint32_t writers = 1; writers <= 8; writers *= 2) {
            for (uint32_t readers = 1; readers <= 8; readers *= 2, layout++) {
                hand_over(model, engine_of(layout, writers), engine_of(layout + 3, readers), 37);
            }
        }
    }
    struct model *six = make_model((struct model){.layer_count = 2, .layers = {FULL(6, 32, 32)}});
    hand_over(six, engine_of(0, 2), engine_of(3, 3), 37);
    hand_over(six, engine_of(2, 3), engine_of(1, 2), 37);
}

static void a_replicated_head_is_stored_once(void **state)
{
    for (uint32_t rank = 0; rank < 8; rank++) {
        uint32_t first = 0;
        uint32_t count = 0;
        assert_ok(kvf_rank_heads(2, 8, rank, &first, &count));
        assert_int_equal(first, rank / 4);
        assert_int_equal(count, 1);
    }
    assert_error(kvf_rank_heads(8, 3, 0, &(uint32_t){0}, &(uint32_t){0}), KVF_INVALID, "evenly");
    hand_over(make_small_model(), engine_of(0, 8), engine_of(1, 4), 2 * SMALL_CHUNK_TOKENS);
    assert_int_equal(stat_of("written_bytes", "ram"), 2 * SMALL_CHUNK_BYTES);
}

static void everything_may_differ_at_once(void **state)
{
    struct model *model =
        make_model((struct model){.chunk_tokens = 256,
                                  .layer_count = 7,
                                  .layers = {FULL(4, 128, 128), FULL(4, 192, 64), FULL(2, 256, 256),
                                             FULL(4, 128, 128), FULL(8, 16, 16)}});
    struct engine writer = engine_of(3, 2);
    struct engine reader = engine_of(4, 4);
    memcpy(writer.stage_ends, (uint32_t[]){3, 4, 0}, sizeof writer.stage_ends);
    memcpy(reader.stage_ends, (uint32_t[]){1, 5, 0}, sizeof reader.stage_ends);
    hand_over(model, writer, reader, 300);
    hand_over(model, reader, writer, 257);
}

static void a_prefix_hits_only_when_every_head_and_layer_is_there(void **state)
{
    struct model *model = make_small_model();
    struct text *text = make_text(model, (struct text){.length = 40});
    const struct layout parts[] = {
        {.max_tokens = 40, .rank = 0, .rank_count = 2},
        {.max_tokens = 40, .rank = 1, .rank_count = 2, .layer_count = 1},
        {.max_tokens = 40, .rank = 1, .rank_count = 2, .first_layer = 2},
        {.max_tokens = 40, .rank = 1, .rank_count = 2, .layer_count = 3}, // overlaps both
    };
    struct rank *reader = make_rank(model, (struct layout){.max_tokens = 40});
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        assert_int_equal(held_tokens(text), 0);
        assert_status(load_text(reader, text), KVF_MISS);
        store_text(make_rank(model, parts[i]), text);
    }
    restore_all(reader, text);
    assert_int_equal(stat_of("misses", "absent"), 1);
    assert_int_equal(stat_of("misses", "incomplete"), 3);
}

static void every_dtype_and_mla_come_back(void **state)
{
    const struct model models[] = {
        {.dtype = "float16", .layers = {FULL(2, 256, 256)}},
        {.dtype = "float32", .layers = {FULL(2, 512, 512)}},
        {.dtype = "fp8_e4m3", .layers = {FULL(2, 128, 128, 4, 4)}},
        {.dtype = "fp8_e5m2", .layers = {FULL(2, 72, 72)}},
        {.dtype = "bfloat16", .layers = {FULL(1, 1152)}},
        {.dtype = "fp8_ds_mla", .layers = {FULL(1, 656)}},
    };
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct model description = models[i];
        description.layer_count = 3;
        description.chunk_tokens = 256;
        hand_over(make_model(description), engine_of(i, 2), engine_of(i + 1, 1), 290);
    }
}

static void an_entry_is_the_same_however_it_is_parted(void **state)
{
    struct model *whole = make_model((struct model){.layer_count = 2, .layers = {FULL(1, 656)}});
    struct model *parted =
        make_model((struct model){.layer_count = 2, .layers = {FULL(1, 512, 16, 128)}});
    struct text *text = make_text(whole, (struct text){.length = 50});
    for_each_rank(whole, engine_of(0, 1), text, store_text);
    for_each_rank(parted, engine_of(1, 1), text, restore_all);
}

static void full_sliding_and_state_layers_come_back_together(void **state)
{
    struct model *model = make_model(
        (struct model){.layer_count = 6,
                       .opaque_layout = "state of two ranks",
                       .layers = {SLIDING(20, 4, 32, 32), FULL(2, 64, 64), STATE(2, 768, 70000),
                                  SLIDING(20, 4, 32, 32), STATE(2, 768, 70000), FULL(2, 64, 64)}});
    struct engine reader = engine_of(2, 2);
    reader.stage_ends[0] = 3;
    hand_over(model, engine_of(1, 2), reader, 100);
    hand_over(model, reader, engine_of(7, 2), 64);
}

static void opaque_pages_move_whole_and_only_to_their_own_layout(void **state)
{
    struct model description = {.layer_count = 2,
                                .layers = {FULL(1, 96)},
                                .opaque_layout = "tiles 1",
                                .opaque_block_tokens = 8};
    struct model *model = make_model(description);
    struct rank *rank = make_rank(model, (struct layout){.block_tokens = 8, .max_tokens = 48});
    struct text *text = make_text(model, (struct text){.length = 40});
    store_text(rank, text);
    restore_all(rank, text);
    assert_error(run_store(rank, transfer_of(rank, make_text(model, (struct text){.length = 42}))),
                 KVF_INVALID, "multiples of 8");

    description.opaque_layout = "tiles 2";
    struct text *other = make_text(make_model(description), (struct text){.length = 40});
    assert_int_equal(held_tokens(other), 0);
    assert_error(run_load(rank, transfer_of(rank, other)), KVF_INVALID, "than the pages'");
}

static void host_and_device_read_each_other(void **state)
{
    struct model *model = make_small_model();
    struct engine on_host = engine_of(3, 2);
    on_host.layout.on_host = true;
    hand_over(model, on_host, engine_of(0, 1), 70);
    hand_over(model, engine_of(0, 1), on_host, 70);
}

static kvf_status try_registering(const struct rank *rank, const kvf_layer_pages *layers)
{
    kvf_pages *pages = NULL;
    kvf_pages_params params = KVF_INIT(kvf_pages_params, .layers = layers, .layer_count = 2,
                                       .memory = gpu ? KVF_MEMORY_CUDA : KVF_MEMORY_HOST);
    kvf_status status = kvf_pages_register(world.client, rank->model->space, &params, &pages);
    kvf_pages_free(pages);
    return status;
}

#define assert_refused(change, words)                                                              \
    do {                                                                                           \
        kvf_layer_pages layers[] = {rank->layers[0], rank->layers[1]};                             \
        layers[1].change;                                                                          \
        assert_error(try_registering(rank, layers), KVF_INVALID, words);                           \
    } while (0)

static void a_layout_that_cannot_be_right_is_refused(void **state)
{
    struct rank *rank = make_rank(make_small_model(), (struct layout){.max_tokens = 16});
    assert_ok(try_registering(rank, rank->layers));
    assert_refused(parts[1].token_stride /= 2, "layer 1: part 1: "); // strides in elements
    assert_refused(parts[0].block_stride = 0, "block_stride is 0, so entries overlap");
    assert_refused(parts[0].block_stride = UINT64_MAX / 2, "too large");
    assert_refused(parts[0].extent_bytes = 100, "extent_bytes is 100");
    assert_refused(parts[1].base = layers[1].parts[0].base, "overlaps part 0");
    assert_refused(parts[1].base = NULL, "needs a base");
    assert_refused(parts[1].entry_bytes = 32, "add up to 96 bytes");
    assert_refused(part_count = 5, "part_count");
    assert_refused(first_head = 1, "not among the model's 2");
    assert_refused(head_count = 1, "other heads");
    assert_refused(block_tokens = 2, "another kind or size of block");
    assert_refused(layer = 3, "where layer 1 belongs");
    assert_refused(table = 64, "table is 64");
    if (gpu) {
        assert_refused(parts[0].base = rank->image, "not in GPU memory");
    }
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST_AFTER(start, every_layout_reads_every_other),
        TEST_AFTER(start, every_tensor_parallel_size_reads_every_other),
        TEST_AFTER(start, a_replicated_head_is_stored_once),
        TEST_AFTER(start, everything_may_differ_at_once),
        TEST_AFTER(start, a_prefix_hits_only_when_every_head_and_layer_is_there),
        TEST_AFTER(start, every_dtype_and_mla_come_back),
        TEST_AFTER(start, an_entry_is_the_same_however_it_is_parted),
        TEST_AFTER(start, full_sliding_and_state_layers_come_back_together),
        TEST_AFTER(start, opaque_pages_move_whole_and_only_to_their_own_layout),
        TEST_AFTER(start, host_and_device_read_each_other),
        TEST_AFTER(start, a_layout_that_cannot_be_right_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
