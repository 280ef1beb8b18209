// What a lookup finds: tails, limits, windows and state.
#include <signal.h>
#include <string.h>

#include "tests/support/oracle.h"

static int start(void **state)
{
    set_up_world(state);
    start_store(FLAGS("--ram", "16M"));
    return 0;
}

static struct text *text_of(const struct model *model, uint32_t length)
{
    return make_text(model, (struct text){.length = length});
}

static kvf_match match_of(const struct text *text, uint32_t spare_tokens, uint32_t token_multiple)
{
    kvf_match match = {.size = sizeof match};
    kvf_lookup_params params =
        KVF_INIT(kvf_lookup_params, .spare_tokens = spare_tokens, .token_multiple = token_multiple,
                 .timeout_ms = PATIENCE_MS);
    kvf_status status = kvf_lookup(world.client, text->prompt, &params, &match);
    assert_status(status, match.tokens > 0 ? KVF_OK : KVF_MISS);
    return match;
}

static void the_longest_stored_prefix_is_found(void **state)
{
    struct model *model = make_small_model();
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = 100});
    static const uint32_t stored[] = {1, 15, 17, 37, 41};
    for (size_t i = 0; i < COUNT_OF(stored); i++) {
        store_text(rank, text_of(model, stored[i]));
    }

    static const uint32_t expected[][2] = {{0, 0},   {1, 1},   {14, 1},  {15, 15},
                                           {16, 16}, {17, 17}, {31, 17}, {32, 32},
                                           {36, 32}, {40, 37}, {41, 41}, {100, 41}};
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        assert_int_equal(restore_text(rank, text_of(model, expected[i][0])), expected[i][1]);
    }
}

static void a_tail_of_other_tokens_is_no_hit(void **state)
{
    struct model *model = make_small_model();
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = 100});
    store_text(rank,
               make_text(model, (struct text){.length = 36, .topic = 1, .shared_tokens = 36}));
    store_text(rank,
               make_text(model, (struct text){.length = 45, .topic = 1, .shared_tokens = 40}));
    assert_int_equal(
        restore_text(
            rank, make_text(model, (struct text){.length = 60, .topic = 2, .shared_tokens = 40})),
        36);
}

static void a_lookup_keeps_to_the_callers_limits(void **state)
{
    struct model *model = make_small_model();
    struct text *text = text_of(model, 43);
    store_text(make_rank(model, (struct layout){.max_tokens = 43}), text);
    static const uint32_t cases[][4] = {{1, 0, 42, 43},  {0, 4, 40, 43}, {11, 0, 32, 32},
                                        {1, 24, 24, 32}, {43, 0, 0, 0},  {99, 0, 0, 0},
                                        {0, 64, 0, 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        kvf_match match = match_of(text, cases[i][0], cases[i][1]);
        assert_int_equal(match.tokens, cases[i][2]);
        assert_int_equal(match.stored_tokens, cases[i][3]);
        assert_int_equal(match.ram_tokens, match.tokens);
    }
}

static void another_salt_tenant_or_checkpoint_misses(void **state)
{
    struct model *model = make_small_model();
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = 40});
    store_text(rank, text_of(model, 40));
    struct model retrained = *model;
    retrained.weights = 1;
    struct text *others[] = {make_text(model, (struct text){.length = 40, .salt = "s"}),
                             make_text(model, (struct text){.length = 40, .tenant = "t"}),
                             text_of(make_model(retrained), 40)};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        assert_int_equal(held_tokens(others[i]), 0);
        assert_status(load_text(rank, others[i]), KVF_MISS);
        store_text(rank, others[i]); // the same pages serve new weights
        assert_ok(load_text(rank, others[i]));
    }
    assert_ok(load_text(rank, text_of(model, 40)));
}

static struct text *text_of_two_keys(const struct model *model)
{
    struct text *text = text_of(model, 0);
    assert_ok(kvf_prompt_append_keys(text->prompt, (kvf_digest[]){{{1}}, {{2}}}, 2));
    text->length = kvf_prompt_length(text->prompt);
    return text;
}

static void a_prompt_of_keys_passes_over_the_tails_of_others(void **state)
{
    struct model *model = make_small_model();
    store_text(make_rank(model, (struct layout){.max_tokens = 5}), text_of(model, 5));
    assert_int_equal(match_of(text_of_two_keys(model), 0, 0).tokens, 0);
}

static void a_prompt_of_keys_refuses_a_tail_and_stays_usable(void **state)
{
    struct model *model = make_small_model();
    struct text *text = text_of_two_keys(model);
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = text->length});
    kvf_transfer_params part = transfer_of(rank, text);
    part.end_token = 20;
    assert_error(run_store(rank, part), KVF_INVALID, "none ends at token 20");
    assert_error(run_load(rank, part), KVF_INVALID, "none ends at token 20");
    assert_ok(run_store(rank, transfer_of(rank, text)));
    part.stored_tokens = text->length;
    assert_ok(run_load(rank, part));
}

static void a_sliding_layer_needs_and_loads_only_its_window(void **state)
{
    struct model *model = make_model((struct model){
        .layer_count = 2,
        .layers = {{KVF_ATTENTION_FULL, 0, 1, {64}}, {KVF_ATTENTION_SLIDING, 17, 1, {64}}}});
    struct rank *writer = make_rank(model, (struct layout){.max_tokens = 96});
    struct rank *reader = make_rank(model, (struct layout){.max_tokens = 96});
    struct text *text = text_of(model, 96);
    rank_drop_sliding_blocks(writer, 70);
    store_text(writer, text); // so the sliding layer is whole in the last chunk only
    assert_int_equal(match_of(text, 1, 0).tokens, 0);  // its window begins a token earlier
    assert_int_equal(match_of(text, 0, 48).tokens, 0); // its first block does

    // A load leaves no block unwritten, for a later store would publish what is in it.
    assert_status(load_text(reader, text), KVF_MISS);
    store_text(reader, text_of(model, 40));
    assert_int_equal(restore_text(reader, text_of(model, 90)), 40);
    rank_drop_sliding_blocks(reader, 80);
    assert_int_equal(restore_text(reader, text), 96);

    kvf_transfer_params front = transfer_of(reader, text);
    front.end_token = 64;
    front.stored_tokens = 96;
    assert_ok(run_load(reader, front));
    rank_drop_sliding_blocks(reader, 84);
    assert_error(load_text(reader, text), KVF_INVALID, "within the window");
}

static void a_model_of_sliding_layers_alone_needs_no_earlier_chunk(void **state)
{
    struct model *model = make_model(
        (struct model){.layer_count = 2, .layers = {{KVF_ATTENTION_SLIDING, 10, 1, {64}}}});
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = 100});
    struct text *text = text_of(model, 100);
    kvf_transfer_params params = transfer_of(rank, text);
    params.first_token = 80;
    rank_fill(rank, text);
    assert_ok(run_store(rank, params));
    rank_drop_sliding_blocks(rank, 88);
    assert_int_equal(restore_text(rank, text), 100);
    assert_int_equal(held_tokens(text_of(model, 80)), 0);
}

static void state_hits_only_where_a_snapshot_was_taken(void **state)
{
    struct model *model = make_model((struct model){
        .layer_count = 2,
        .opaque_layout = "state",
        .layers = {{KVF_ATTENTION_FULL, 0, 1, {64}}, {KVF_ATTENTION_STATE, 0, 1, {100, 5000}}}});
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = 100});
    store_text(rank, text_of(model, 21));
    store_text(rank, text_of(model, 48));
    int32_t block = rank->blocks[KVF_ATTENTION_STATE][0];
    rank->blocks[KVF_ATTENTION_STATE][0] = KVF_NO_BLOCK;
    store_text(rank, text_of(model, 100));
    rank->blocks[KVF_ATTENTION_STATE][0] = block;

    assert_int_equal(restore_text(rank, text_of(model, 100)), 48);
    assert_int_equal(restore_text(rank, text_of(model, 47)), 21);
    assert_int_equal(held_tokens(text_of(model, 20)), 0);
    assert_int_equal(match_of(text_of(model, 48), 1, 0).tokens, 21);
    kvf_transfer_params params = transfer_of(rank, text_of(model, 48));
    params.stored_tokens = 48;
    params.end_token = 47;
    assert_error(run_load(rank, params), KVF_INVALID, "state is held for token 48");
    rank->blocks[KVF_ATTENTION_STATE][0] = KVF_NO_BLOCK;
    assert_ok(run_load(rank, params));
    params.end_token = 48;
    assert_error(run_load(rank, params), KVF_INVALID, "needs a block");
}

static void a_frozen_store_stops_costing_time(void **state)
{
    struct text *text = text_of(make_small_model(), 40);
    kvf_match match = {.size = sizeof match, .tokens = 7};
    freeze_store();
    assert_error(kvf_lookup(world.client, text->prompt,
                            &KVF_INIT(kvf_lookup_params, .timeout_ms = 20), &match),
                 KVF_TIMEOUT, "did not answer");
    assert_int_equal(match.tokens, 0);
    EVENTUALLY(kvf_lookup(world.client, text->prompt, NULL, &match) == KVF_TIMEOUT &&
               strstr(kvf_last_error(), "stopped answering"))
        ;
    kill(world.store, SIGCONT);
    EVENTUALLY(kvf_lookup(world.client, text->prompt, NULL, &match) == KVF_MISS)
        ;
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST_AFTER(start, the_longest_stored_prefix_is_found),
        TEST_AFTER(start, a_tail_of_other_tokens_is_no_hit),
        TEST_AFTER(start, a_lookup_keeps_to_the_callers_limits),
        TEST_AFTER(start, another_salt_tenant_or_checkpoint_misses),
        TEST_AFTER(start, a_prompt_of_keys_passes_over_the_tails_of_others),
        TEST_AFTER(start, a_prompt_of_keys_refuses_a_tail_and_stays_usable),
        TEST_AFTER(start, a_sliding_layer_needs_and_loads_only_its_window),
        TEST_AFTER(start, a_model_of_sliding_layers_alone_needs_no_earlier_chunk),
        TEST_AFTER(start, state_hits_only_where_a_snapshot_was_taken),
        TEST_AFTER(start, a_frozen_store_stops_costing_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
