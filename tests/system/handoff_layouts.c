// A prompt goes from prefill to decode bit for bit, whatever the two sides look like.
#include "tests/support/handoffs.h"

enum {
    CHUNK = 16,
    MAX_RANKS = 8,
    MAX_STAGES = 3,
};

// Sizes go up by this factor. Every pair has the same threads, and TSan makes each slow.
#ifdef __SANITIZE_THREAD__
#define RANKS_FACTOR 8
#else
#define RANKS_FACTOR 2
#endif

struct side {
    uint32_t rank_count;
    uint32_t block_tokens;
    const char *axes;
    uint32_t stage_layers[MAX_STAGES]; // default: one stage
};

struct engine {
    struct rank *ranks[MAX_RANKS * MAX_STAGES];
    size_t rank_count;
};

static struct engine make_engine(size_t node, const struct model *model, struct side side)
{
    struct engine engine = {0};
    struct layout layout = {.axes = side.axes,
                            .block_tokens = side.block_tokens,
                            .rank_count = side.rank_count,
                            .max_tokens = 4 * CHUNK};
    for (size_t stage = 0; stage == 0 || layout.first_layer < model->layer_count; stage++) {
        layout.layer_count = side.stage_layers[0] ? side.stage_layers[stage] : model->layer_count;
        for (layout.rank = 0; layout.rank < side.rank_count; layout.rank++) {
            engine.ranks[engine.rank_count++] = rank_on(node, model, layout);
        }
        layout.first_layer += layout.layer_count;
    }
    return engine;
}

// The decode side loads each chunk before the next is stored, and never the last token.
static void hand_over(const struct engine *prefill, const struct engine *decode, uint32_t length)
{
    static uint32_t topic;
    const struct model *model = prefill->ranks[0]->model;
    struct text *text = make_text(model, (struct text){.length = length, .topic = ++topic});
    struct pair pair = start_pair(text, 0, 1);
    for (size_t i = 0; i < prefill->rank_count; i++) {
        rank_fill(prefill->ranks[i], text);
    }
    for (size_t i = 0; i < decode->rank_count; i++) {
        rank_poison(decode->ranks[i]);
    }
    for (uint32_t first = 0, end = 0; first < length; first = end) {
        end = MIN(first + CHUNK, length);
        for (size_t i = 0; i < prefill->rank_count; i++) {
            store_range(prefill->ranks[i], text, first, end);
        }
        await_taken(pair.take, end);
        for (size_t i = 0; i < decode->rank_count && first + 1 < length; i++) {
            kvf_transfer_params params = transfer_of(decode->ranks[i], text);
            params.first_token = first;
            params.end_token = MIN(end, length - 1);
            params.stored_tokens = end;
            assert_ok(run_load(decode->ranks[i], params));
        }
    }
    assert_ok(kvf_handoff_wait(pair.take));
    assert_int_equal(state_of(pair.take).peer_tokens, length);
    for (size_t i = 0; i < decode->rank_count; i++) {
        assert_true(rank_holds(decode->ranks[i], text, length - 1));
    }
    end_pair(pair);
}

static void check_sides(const struct model *model, struct side from, struct side to)
{
    static const uint32_t lengths[] = {3, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 5};
    struct engine prefill = make_engine(0, model, from);
    struct engine decode = make_engine(1, model, to);
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        hand_over(&prefill, &decode, lengths[i]);
    }
}

static struct model *model_of(uint32_t layer_count, struct test_layer layer)
{
    return make_model(
        (struct model){.chunk_tokens = CHUNK, .layer_count = layer_count, .layers = {layer}});
}

static struct model *model_with_heads(uint32_t head_count)
{
    return model_of(2, (struct test_layer){.head_count = head_count, .part_bytes = {32, 32}});
}

static void every_pair_of_tp_sizes(void **state)
{
    static const uint32_t head_counts[] = {1, 2, 8};
    start_nodes(2, FLAGS("--transport", *state));
    for (size_t i = 0; i < COUNT_OF(head_counts); i++) {
        struct model *model = model_with_heads(head_counts[i]);
        for (uint32_t from = 1; from <= MAX_RANKS; from *= RANKS_FACTOR) {
            for (uint32_t to = 1; to <= MAX_RANKS; to *= RANKS_FACTOR) {
                check_sides(model, (struct side){.rank_count = from},
                            (struct side){.rank_count = to});
            }
        }
    }
    struct side two = {.rank_count = 2};
    struct side three = {.rank_count = 3};
    check_sides(model_with_heads(6), two, three);
    check_sides(model_with_heads(6), three, two);
}

static void unequal_blocks_layouts_and_pipelines_both_ways(void **state)
{
    static const struct side sides[] = {
        {2, 1, "LPBNH", {0}},
        {1, 32, "LBHNP", {1, 4}},
        {3, 6, "BLHPN", {2, 2, 1}},
        {6, 16, "PLBHN", {3, 2}},
    };
    start_nodes(2, FLAGS("--transport", *state));
    struct model *models[] = {
        model_of(5, (struct test_layer){.head_count = 6, .part_bytes = {32, 32}}),
        model_of(5, (struct test_layer){.head_count = 1, .part_bytes = {1024, 128}}), // MLA
    };
    for (size_t i = 0; i < COUNT_OF(models) * COUNT_OF(sides) * COUNT_OF(sides); i++) {
        size_t pair = i / COUNT_OF(models);
        check_sides(models[i % COUNT_OF(models)], sides[pair / COUNT_OF(sides)],
                    sides[pair % COUNT_OF(sides)]);
    }
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        ON_BOTH_TRANSPORTS(every_pair_of_tp_sizes),
        ON_BOTH_TRANSPORTS(unequal_blocks_layouts_and_pipelines_both_ways),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
