// The life of a lease: its budget, its ends, and the faults of either side.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "tests/support/handoffs.h"

enum {
    CHUNK = SMALL_CHUNK_TOKENS,
    LENGTH = 12 * CHUNK + 5, // a 1 MiB node holds three such, and has the budget for two
    PREFILL = 0,
    DECODE = 1,
    BRIEF_MS = 50,
};

static struct model *model;
static struct rank *ranks[2];

static void start_both(const char *const *flags)
{
    start_nodes(2, flags);
    model = make_small_model();
    for (size_t node = 0; node < COUNT_OF(ranks); node++) {
        ranks[node] = rank_on(node, model, (struct layout){.max_tokens = LENGTH});
    }
}

static void start_small(void)
{
    start_both(FLAGS("--ram", "1M"));
}

static struct text *text_on(uint32_t topic)
{
    return make_text(model, (struct text){.length = LENGTH, .topic = topic});
}

static void await_stat(size_t node, const char *name, const char *part, uint64_t value)
{
    enter_node(node);
    EVENTUALLY(stat_of(name, part) == value)
        ;
}

static void churn(size_t node)
{
    static uint32_t topic = 1000;
    for (int i = 0; i < 10; i++) {
        store_text(ranks[node],
                   make_text(model, (struct text){.length = 5 * CHUNK, .topic = topic++}));
    }
}

// All that a prefill engine does.
static void prefill(const struct text *text, kvf_handoff_params params)
{
    kvf_handoff *give = give_on(PREFILL, params);
    assert_ok(kvf_handoff_wait(give));
    assert_string_equal(state_of(give).node, nodes[PREFILL].address);
    store_text(ranks[PREFILL], text);
    kvf_handoff_finish(give);
    kvf_handoff_free(give);
}

static void expect_refused_give(kvf_handoff_params params, kvf_status status, const char *words)
{
    kvf_handoff *give = give_on(PREFILL, params);
    assert_error(kvf_handoff_wait(give), status, words);
    kvf_handoff_free(give);
}

static void expect_take(kvf_handoff_params params, kvf_status status)
{
    kvf_handoff *take = take_on(DECODE, PREFILL, params);
    assert_status(kvf_handoff_wait(take), status);
    kvf_handoff_free(take);
}

static void chunks_are_kept_at_one_node_or_the_other_until_the_take_is_freed(void **state)
{
    start_small();
    struct text *text = text_on(0);
    kvf_handoff_params params = handoff_of(text);
    prefill(text, params);
    churn(PREFILL);
    kvf_handoff *take = take_on(DECODE, PREFILL, params);
    assert_ok(kvf_handoff_wait(take));
    await_stat(PREFILL, "ended_leases", "released", 1);
    churn(PREFILL);
    churn(DECODE);
    enter_node(DECODE);
    assert_int_equal(look_up(world.client, text).ram_tokens, LENGTH);
    assert_int_equal(restore_text(ranks[DECODE], text), LENGTH);
    assert_int_equal(stat_of("handoff_tokens", NULL), LENGTH);
    kvf_handoff_free(take);
    churn(DECODE);
    await_match(DECODE, text, 0);
}

static void engines_of_one_store_need_no_cluster(void **state)
{
    start_store(FLAGS("--ram", "1M"));
    model = make_small_model();
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    struct text *text = text_on(0);
    kvf_handoff_params params = handoff_of(text);
    struct pair pair = {0};
    assert_ok(kvf_give(open_client(KVF_CLIENT_LOOKUP_ONLY), &params, &pair.give));
    assert_ok(kvf_handoff_wait(pair.give));
    kvf_handoff_state given = state_of(pair.give);
    params.node = given.node;
    assert_ok(kvf_take(world.client, &params, &pair.take));
    rank_fill(rank, text);
    store_range(rank, text, 0, 3 * CHUNK);
    await_taken(pair.take, 3 * CHUNK);
    store_range(rank, text, 3 * CHUNK, LENGTH);
    assert_ok(kvf_handoff_wait(pair.take));
    assert_int_equal(state_of(pair.take).peer_tokens, 0);
    assert_int_equal(stat_of("leases", NULL), 0);
    end_pair(pair);
    assert_nothing_is_pinned();
}

static void a_full_local_hit_or_an_abort_ends_the_lease(void **state)
{
    start_small();
    struct text *local = text_on(0);
    store_text(ranks[DECODE], local);
    kvf_handoff_params params = handoff_of(local);
    prefill(local, params);
    expect_take(params, KVF_OK);
    await_stat(PREFILL, "leases", NULL, 0);
    await_stat(DECODE, "peer_read_bytes", NULL, 0);

    struct pair pair = start_pair(text_on(1), PREFILL, DECODE);
    kvf_handoff_free(pair.take);
    await_stat(PREFILL, "ended_leases", "released", 2);
    kvf_handoff_free(pair.give);

    params = handoff_of(text_on(2));
    params.flags = KVF_HANDOFF_EARLY;
    kvf_handoff *take = take_on(DECODE, PREFILL, params);
    await_stat(PREFILL, "leases", NULL, 1);
    kvf_handoff_free(take);
    await_stat(PREFILL, "leases", NULL, 0);
    expect_refused_give(params, KVF_MISS, "has ended");
}

static void a_prefill_that_gives_up_or_leaves_a_gap_ends_the_take_with_what_came(void **state)
{
    start_small();
    for (uint32_t finishes = 0; finishes < 2; finishes++) {
        struct text *text = text_on(finishes);
        struct pair pair = start_pair(text, PREFILL, DECODE);
        rank_fill(ranks[PREFILL], text);
        store_range(ranks[PREFILL], text, 0, 4 * CHUNK);
        store_range(ranks[PREFILL], text, 6 * CHUNK, LENGTH);
        await_taken(pair.take, 4 * CHUNK);
        if (finishes) {
            kvf_handoff_finish(pair.give);
        }
        kvf_handoff_free(pair.give);
        assert_status(kvf_handoff_wait(pair.take), KVF_MISS);
        enter_node(DECODE);
        assert_int_equal(restore_text(ranks[DECODE], text), 4 * CHUNK);
        kvf_handoff_free(pair.take);
    }
}

static void a_decode_that_comes_after_the_lease_gets_the_right_bytes_or_a_miss(void **state)
{
    start_small();
    struct text *text = text_on(0);
    kvf_handoff_params params = handoff_of(text);
    kvf_handoff *give = give_on(PREFILL, params);
    assert_ok(kvf_handoff_wait(give));
    kvf_handoff_free(give);
    params = handoff_of(text);
    params.timeout_ms = 500;
    prefill(text, params);
    await_stat(PREFILL, "ended_leases", "expired", 1);
    assert_nothing_is_pinned();

    params.timeout_ms = 2 * PATIENCE_MS;
    params.flags = KVF_HANDOFF_EARLY;
    expect_take(params, KVF_MISS);
    expect_take(handoff_of(text), KVF_MISS); // an id that never was
    await_match(DECODE, text, LENGTH);
    churn(PREFILL);
    assert_status(load_text(ranks[DECODE], text), KVF_MISS);
}

static void gives_wait_in_turn_for_the_budget(void **state)
{
    start_small();
    struct text *texts[] = {text_on(0), text_on(1)};
    kvf_handoff_params first = handoff_of(texts[0]);
    kvf_handoff_params second = handoff_of(texts[1]);
    prefill(texts[0], first);
    prefill(texts[1], second);
    kvf_handoff *large =
        give_on(PREFILL, handoff_of(make_text(model, (struct text){.length = 9999})));
    kvf_handoff *small = give_on(PREFILL, handoff_of(make_text(model, (struct text){.length = 1})));
    kvf_handoff_params brief = handoff_of(text_on(2));
    brief.timeout_ms = 500;
    kvf_handoff *impatient = give_on(PREFILL, brief);
    assert_status(kvf_handoff_wait(impatient), KVF_TIMEOUT);
    kvf_handoff_params hasty = handoff_of(text_on(3));
    hasty.flags = KVF_HANDOFF_NO_WAIT;
    expect_refused_give(hasty, KVF_BUSY, "--handoff-ram");
    expect_take(first, KVF_OK);
    await_stat(PREFILL, "leases", NULL, 3);
    assert_status(kvf_handoff_poll(large, NULL), KVF_PENDING);
    expect_take(second, KVF_OK);
    assert_ok(kvf_handoff_wait(large)); // larger than the budget, and so alone
    await_stat(PREFILL, "handoff_bytes", "giving", MIB / 2);
    assert_status(kvf_handoff_poll(small, NULL), KVF_PENDING);
    kvf_handoff_free(large);
    assert_ok(kvf_handoff_wait(small));
    kvf_handoff_free(small);
    kvf_handoff_free(impatient);
}

// With a take that has all of the decode node's budget.
static struct pair start_full(void)
{
    start_both(FLAGS("--handoff-ram", "1K"));
    struct text *text = text_on(0);
    struct pair ahead = start_pair(text, PREFILL, DECODE);
    store_text(ranks[PREFILL], text);
    assert_ok(kvf_handoff_wait(ahead.take));
    return ahead;
}

static void a_take_that_waits_for_its_budget_keeps_the_lease_alive(void **state)
{
    struct pair ahead = start_full();
    struct text *text = text_on(1);

    kvf_handoff_params params = handoff_of(text);
    params.flags = KVF_HANDOFF_EARLY;
    kvf_handoff *take = take_on(DECODE, PREFILL, params);
    await_stat(PREFILL, "ended_leases", "released", 1);
    await_stat(PREFILL, "leases", NULL, 1);
    params.timeout_ms = 500;
    prefill(text, params);
    usleep(2 * params.timeout_ms * 1000);
    assert_int_equal(stat_of("leases", NULL), 1);
    assert_int_equal(state_of(take).tokens, 0);
    end_pair(ahead);
    assert_ok(kvf_handoff_wait(take));
    kvf_handoff_free(take);
}

static void a_take_that_nobody_looks_after_ends_its_lease_in_time(void **state)
{
    struct pair ahead = start_full();
    struct text *text = text_on(1);
    kvf_handoff_params params = handoff_of(text);
    prefill(text, params);
    params.timeout_ms = 500;
    kvf_handoff *take = take_on(DECODE, PREFILL, params);
    await_stat(PREFILL, "ended_leases", "released", 2);
    assert_error(kvf_handoff_wait(take), KVF_TIMEOUT, "--handoff-ram");
    kvf_handoff_free(take);
    end_pair(ahead);
}

static void an_early_take_waits_longer_for_a_giver_at_work_but_not_for_ever(void **state)
{
    start_small();
    kvf_handoff_params params = handoff_of(text_on(0));
    kvf_handoff *give = give_on(PREFILL, params);
    assert_ok(kvf_handoff_wait(give));
    params.flags = KVF_HANDOFF_EARLY;
    params.timeout_ms = 300;
    uint64_t start_ns = clock_now_ns();
    expect_take(params, KVF_TIMEOUT);
    assert_true(clock_now_ns() - start_ns >= 10 * NS_PER_MS * params.timeout_ms);
    kvf_handoff_free(give);
}

static void a_take_of_other_kv_says_so_and_moves_nothing(void **state)
{
    start_small();
    struct text *text = text_on(0);
    kvf_handoff_params params = handoff_of(text);
    prefill(text, params);
    params.prompt = text_on(1)->prompt;
    kvf_handoff *take = take_on(DECODE, PREFILL, params);
    assert_error(kvf_handoff_wait(take), KVF_MISS, "the two engines differ");
    assert_int_equal(stat_of("peer_read_bytes", NULL), 0);
    kvf_handoff_free(take);
}

static void a_prompt_that_would_fill_the_ram_is_left_under_its_lease(void **state)
{
    start_small();
    struct text *text = make_text(model, (struct text){.length = 4 * LENGTH});
    kvf_handoff_params params = handoff_of(text);
    prefill(text_on(0), params);
    kvf_handoff *take = take_on(DECODE, PREFILL, params);
    assert_error(kvf_handoff_wait(take), KVF_NO_MEMORY, "too large");
    assert_int_equal(stat_of("chunks", NULL), 0);
    await_stat(PREFILL, "leases", NULL, 1);
    kvf_handoff_free(take);
    await_stat(PREFILL, "ended_leases", "released", 1);
}

static void a_store_that_is_told_to_stop_serves_its_leases_first(void **state)
{
    start_small();
    struct text *text = text_on(0);
    kvf_handoff_params params = handoff_of(text);
    prefill(text, params);
    kill(world.store, SIGTERM);
    EVENTUALLY(count_in_log("waiting for 1 hand-offs") == 1)
        ;
    expect_refused_give(handoff_of(text), KVF_BUSY, "is stopping");
    expect_take(params, KVF_OK);
    enter_node(PREFILL);
    assert_int_equal(signal_store(0), 0);
    enter_node(DECODE);
    assert_int_equal(restore_text(ranks[DECODE], text), LENGTH);
}

enum stage {
    BEFORE_THE_LEASE,
    BEFORE_A_CHUNK,
    HALF_WAY,
    DURING_A_READ,
    AFTER_THE_LAST_CHUNK,
    STAGES,
};

static void the_prefill_node_may_be_killed_at_any_stage(void **state)
{
    static const uint32_t arrived[STAGES] = {0, 0, 6 * CHUNK, 6 * CHUNK, LENGTH};
    start_both(FLAGS("--transport", *state));
    for (enum stage stage = 0; stage < STAGES; stage++) {
        struct text *text = text_on(stage);
        kvf_handoff_params params = handoff_of(text);
        params.flags = KVF_HANDOFF_EARLY;
        kvf_handoff *take = take_on(DECODE, PREFILL, params);
        await_stat(PREFILL, "leases", NULL, 1);
        kvf_handoff *give = stage > BEFORE_THE_LEASE ? give_on(PREFILL, params) : NULL;
        assert_ok(give ? kvf_handoff_wait(give) : KVF_OK);
        rank_fill(ranks[PREFILL], text);
        store_range(ranks[PREFILL], text, 0, arrived[stage]);
        await_taken(take, arrived[stage]);
        if (stage == DURING_A_READ) {
            world.faults->stall_peer_reads = true;
            store_range(ranks[PREFILL], text, arrived[stage], LENGTH);
            EVENTUALLY(world.faults->stalled_count > 0)
                ;
        }
        signal_store(SIGKILL);
        world.faults->stall_peer_reads = false;
        await_peers(DECODE, 0);
        kvf_status status = kvf_handoff_wait(take);
        if (stage != DURING_A_READ || status != KVF_MISS) { // the read may fail before the link
            assert_status(status, arrived[stage] < LENGTH ? KVF_UNAVAILABLE : KVF_OK);
        }
        assert_int_equal(restore_text(ranks[DECODE], text), arrived[stage]);
        kvf_handoff_free(take);
        kvf_handoff_free(give);
        start_node(PREFILL, FLAGS("--transport", *state));
        await_peers(PREFILL, 1);
        await_peers(DECODE, 1);
    }
}

static void a_take_ends_when_either_store_is_frozen(void **state)
{
    start_both(FLAGS("--peer-stall-ms", "1000"));
    struct pair pair = start_pair(text_on(0), PREFILL, DECODE);
    usleep(1500 * 1000); // a prefill that is merely slow is not given up
    assert_status(kvf_handoff_poll(pair.take, NULL), KVF_PENDING);
    freeze_store();
    assert_error(kvf_handoff_wait(pair.take), KVF_UNAVAILABLE, "went down");
    kill(world.store, SIGCONT);
    kvf_handoff_free(pair.give);
    kvf_handoff_free(pair.take);

    enter_node(DECODE);
    freeze_store();
    kvf_handoff_params params = handoff_of(text_on(1));
    params.timeout_ms = BRIEF_MS;
    expect_take(params, KVF_TIMEOUT);
}

static void be_an_engine(void *argument)
{
    const kvf_handoff_params *params = argument;
    kvf_client_params settings = KVF_INIT(kvf_client_params, .socket_path = world.socket.text,
                                          .flags = KVF_CLIENT_LOOKUP_ONLY);
    kvf_client *client = NULL;
    kvf_handoff *handoff = NULL;
    if (kvf_client_open(&settings, &client) == KVF_OK &&
        (params->node ? kvf_take : kvf_give)(client, params, &handoff) == KVF_OK) {
        pause();
    }
}

static void kill_engine(size_t node, pid_t engine)
{
    kill(engine, SIGKILL);
    waitpid(engine, NULL, 0);
    await_stat(node, "clients", NULL, 1);
}

static void a_lease_outlives_both_engines(void **state)
{
#ifdef __SANITIZE_THREAD__
    skip(); // which lets no forked child start a thread
#endif
    start_small();
    struct text *text = text_on(0);
    kvf_handoff_params params = handoff_of(text);
    enter_node(PREFILL);
    pid_t giver = fork_child(be_an_engine, &params);
    await_stat(PREFILL, "pins", NULL, 1);
    enter_node(DECODE);
    params.node = nodes[PREFILL].address;
    pid_t taker = fork_child(be_an_engine, &params);
    await_stat(DECODE, "pins", NULL, 1);
    kill_engine(DECODE, taker);
    store_text(ranks[PREFILL], text);
    kill_engine(PREFILL, giver);
    churn(PREFILL);
    expect_take(params, KVF_OK);
    assert_int_equal(restore_text(ranks[DECODE], text), LENGTH);
}

static void a_take_names_only_a_member(void **state)
{
    start_small();
    start_node(2, FLAGS("--peers", ","));
    kvf_handoff *take = take_on(DECODE, 2, handoff_of(text_on(0)));
    assert_error(kvf_handoff_wait(take), KVF_UNAVAILABLE, "no member");
    kvf_handoff_free(take);
    await_stat(2, "cluster", "peers_up", 0);

    kvf_handoff_params params = handoff_of(text_on(0));
    assert_error(kvf_take(world.client, &params, &take), KVF_INVALID, "the giver's node");
    params.end_token = LENGTH + 1;
    assert_status(kvf_give(world.client, &params, &take), KVF_INVALID);
    params.id = 0;
    assert_error(kvf_give(world.client, &params, &take), KVF_INVALID, "an id");
}

static void only_the_window_of_a_sliding_layer_crosses(void **state)
{
    start_nodes(2, FLAGS("--ram", "4M"));
    struct test_layer full = {.head_count = 2, .part_bytes = {64, 64}};
    struct test_layer sliding = {KVF_ATTENTION_SLIDING, 2 * CHUNK, 2, {64, 64}};
    model = make_model(
        (struct model){.chunk_tokens = CHUNK, .layer_count = 2, .layers = {sliding, full}});
    struct text *text = text_on(0);
    struct pair pair = start_pair(text, PREFILL, DECODE);
    store_text(rank_on(PREFILL, model, (struct layout){.max_tokens = LENGTH}), text);
    assert_ok(kvf_handoff_wait(pair.take));
    struct rank *rank = rank_on(DECODE, model, (struct layout){.max_tokens = LENGTH});
    assert_int_equal(stat_of("shards", NULL), 2 * (13 + 3));
    rank_drop_sliding_blocks(rank, LENGTH - 2 * CHUNK + 1);
    assert_int_equal(restore_text(rank, text), LENGTH);
    assert_int_equal(stat_of("hit_tokens", "peer"), 0);
    end_pair(pair);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        NODES_TEST(chunks_are_kept_at_one_node_or_the_other_until_the_take_is_freed),
        TEST(engines_of_one_store_need_no_cluster),
        NODES_TEST(a_full_local_hit_or_an_abort_ends_the_lease),
        NODES_TEST(a_prefill_that_gives_up_or_leaves_a_gap_ends_the_take_with_what_came),
        NODES_TEST(a_decode_that_comes_after_the_lease_gets_the_right_bytes_or_a_miss),
        NODES_TEST(gives_wait_in_turn_for_the_budget),
        NODES_TEST(a_take_that_waits_for_its_budget_keeps_the_lease_alive),
        NODES_TEST(a_take_that_nobody_looks_after_ends_its_lease_in_time),
        NODES_TEST(an_early_take_waits_longer_for_a_giver_at_work_but_not_for_ever),
        NODES_TEST(a_take_of_other_kv_says_so_and_moves_nothing),
        NODES_TEST(a_prompt_that_would_fill_the_ram_is_left_under_its_lease),
        NODES_TEST(a_store_that_is_told_to_stop_serves_its_leases_first),
        ON_BOTH_TRANSPORTS(the_prefill_node_may_be_killed_at_any_stage),
        NODES_TEST(a_take_ends_when_either_store_is_frozen),
        NODES_TEST(a_lease_outlives_both_engines),
        NODES_TEST(a_take_names_only_a_member),
        NODES_TEST(only_the_window_of_a_sliding_layer_crosses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
