// The other nodes as a tier: what one has computed, each can load.
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/nodes.h"
#include "tools/commands/remote.h"

enum {
    CHUNK = SMALL_CHUNK_TOKENS,
    CHUNKS_IN_2_MIB = 2 * MIB / SMALL_CHUNK_BYTES,
};

static void start_with_disk(size_t index)
{
    enter_node(index);
    start_node(index, FLAGS("--disk", nodes[index].disk.text, "--disk-size", "32MiB"));
}

static void a_prefix_and_its_tail_hit_on_every_node_in_any_layout(void **state)
{
    start_nodes(3, FLAGS("--transport", *state));
    struct model *model = make_small_model();
    struct text *text = make_text(model, (struct text){.length = 20 * CHUNK + 5});
    struct layout layout = {.max_tokens = text->length, .rank_count = 2};
    for (layout.rank = 0; layout.rank < 2; layout.rank++) {
        store_text(rank_on(0, model, layout), text);
    }
    for (size_t node = 1; node < 3; node++) {
        await_match(node, text, text->length);
        assert_int_equal(look_up(world.client, text).peer_tokens, text->length);
        kvf_lookup_params local = KVF_INIT(kvf_lookup_params, .flags = KVF_LOOKUP_LOCAL);
        kvf_match match = {.size = sizeof match};
        assert_status(kvf_lookup(world.client, text->prompt, &local, &match), KVF_MISS);
        assert_true(match.peers_unasked);
        struct layout other = {.max_tokens = text->length, .block_tokens = 8, .axes = "BLHPN"};
        struct rank *rank = rank_on(node, model, other);
        assert_int_equal(restore_text(rank, text), text->length);
        assert_int_equal(stat_of("hit_tokens", "peer"), text->length);
        assert_int_equal(look_up(world.client, text).ram_tokens, text->length);
        assert_int_equal(restore_text(rank, text), text->length);
        assert_int_equal(stat_of("hit_tokens", "ram"), text->length);
    }
    assert_int_equal(held_tokens(make_text(model, (struct text){.length = 40, .salt = "x"})), 0);
}

static void a_restarted_peer_serves_from_its_disk(void **state)
{
    start_with_disk(0);
    start_node(1, NO_FLAGS);
    struct model *model = make_small_model();
    struct text *text = make_text(model, (struct text){.length = 18 * CHUNK + 1});
    struct layout layout = {.max_tokens = text->length};
    store_text(rank_on(0, model, layout), text);
    stop_store();
    await_match(1, text, 0);
    start_with_disk(0);
    await_match(1, text, text->length);
    assert_int_equal(restore_text(rank_on(1, model, layout), text), text->length);
    enter_node(0);
    assert_true(stat_of("read_bytes", "disk") >= 18 * SMALL_CHUNK_BYTES);
}

static void a_prefix_is_assembled_from_several_nodes_once_for_all_readers(void **state)
{
    start_nodes(4, NO_FLAGS);
    struct model *model = make_small_model();
    struct text *text = make_text(model, (struct text){.length = 18 * CHUNK});
    struct layout layout = {.max_tokens = text->length};
    for (uint32_t node = 0; node < 3; node++) {
        struct rank *rank = rank_on(node, model, layout);
        kvf_transfer_params part = transfer_of(rank, text);
        part.first_token = node * 6 * CHUNK;
        part.end_token = part.first_token + 6 * CHUNK;
        rank_fill(rank, text);
        assert_ok(run_store(rank, part));
    }
    await_match(3, text, text->length);
    uint64_t requests = stat_of("peer_requests", NULL);
    assert_int_equal(held_tokens(text), text->length);
    assert_in_range(stat_of("peer_requests", NULL) - requests, 0, 3);

    struct rank *readers[4];
    kvf_op *loads[COUNT_OF(readers)];
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        readers[i] = rank_on(3, model, layout);
        rank_poison(readers[i]);
    }
    world.faults->stall_peer_reads = true;
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        kvf_transfer_params params = transfer_of(readers[i], text);
        assert_ok(kvf_load(readers[i]->pages, &params, &loads[i]));
    }
    EVENTUALLY(stat_of("pins", NULL) == COUNT_OF(readers) && world.faults->stalled_count == 3)
        ;
    usleep(1200 * 1000); // an engine's store would wait for another writer only for a second
    world.faults->stall_peer_reads = false;
    stat_of("pins", NULL); // wakes the store
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        assert_ok(kvf_op_wait(loads[i]));
        kvf_op_free(loads[i]);
        assert_true(rank_holds(readers[i], text, text->length));
    }
    assert_int_equal(stat_of("peer_read_bytes", NULL), 18 * SMALL_CHUNK_BYTES);
}

static void windows_and_foreign_keys_hit_at_a_peer(void **state)
{
    start_nodes(2, NO_FLAGS);
    struct model *model = make_model((struct model){
        .chunk_tokens = CHUNK,
        .layer_count = 2,
        .layers = {{KVF_ATTENTION_FULL, 0, 2, {32, 32}}, {KVF_ATTENTION_SLIDING, 24, 1, {32, 32}}},
    });
    struct text *text = make_text(model, (struct text){.length = 6 * CHUNK + 3});
    struct layout layout = {.max_tokens = text->length};
    struct rank *writer = rank_on(0, model, layout);
    store_text(writer, text);
    await_match(1, text, text->length);
    assert_ok(load_text(rank_on(1, model, layout), text));

    kvf_digest keys[6] = {{{1}}, {{2}}, {{3}}, {{4}}, {{5}}, {{6}}};
    struct text whole = {0};
    struct text end = {0};
    assert_ok(kvf_prompt_create(model->space, NULL, &whole.prompt));
    assert_ok(kvf_prompt_create(model->space, NULL, &end.prompt));
    assert_ok(kvf_prompt_append_keys(whole.prompt, keys, 6));
    assert_ok(kvf_prompt_append_keys(end.prompt, keys + 2, 4));
    kvf_transfer_params params = transfer_of(writer, text);
    params.prompt = whole.prompt;
    params.end_token = 6 * CHUNK;
    assert_ok(run_store(writer, params));
    await_match(1, &end, 4 * CHUNK);
    kvf_prompt_free(whole.prompt);
    kvf_prompt_free(end.prompt);
}

static void copies_do_not_crowd_out_what_only_one_node_has(void **state)
{
    start_node(0, NO_FLAGS);
    start_node(1, FLAGS("--ram", "2MiB"));
    struct model *model = make_small_model();
    struct text *own = make_text(model, (struct text){.length = 50 * CHUNK, .topic = 1});
    struct text *other = make_text(model, (struct text){.length = 2 * CHUNKS_IN_2_MIB * CHUNK});
    struct layout layout = {.max_tokens = other->length};
    store_text(rank_on(0, model, layout), other);
    struct rank *rank = rank_on(1, model, layout);
    store_text(rank, own);
    await_match(1, other, other->length);
    for (uint32_t first = 0; first < other->length; first += 10 * CHUNK) {
        kvf_transfer_params part = transfer_of(rank, other);
        part.first_token = first;
        part.end_token = first + 10 * CHUNK;
        assert_ok(run_load(rank, part));
    }
    assert_int_equal(look_up(world.client, own).ram_tokens, own->length);
    assert_int_equal(restore_text(rank, other), other->length); // larger than RAM, all at once
}

static void what_is_stored_beneath_a_copy_reaches_the_disk(void **state)
{
    start_node(0, NO_FLAGS);
    start_with_disk(1);
    struct model *model = make_small_model();
    struct text *first_turn = make_text(model, (struct text){.length = 2 * CHUNK});
    struct text *text = make_text(model, (struct text){.length = 5 * CHUNK});
    struct layout layout = {.max_tokens = text->length};
    store_text(rank_on(0, model, layout), first_turn);
    await_match(1, text, first_turn->length);
    struct rank *rank = rank_on(1, model, layout);
    assert_ok(load_text(rank, first_turn));
    kvf_transfer_params second_turn = transfer_of(rank, text);
    second_turn.first_token = first_turn->length;
    rank_fill(rank, text);
    assert_ok(run_store(rank, second_turn));
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    assert_int_equal(stat_of("used_bytes", "disk"), 3 * SMALL_CHUNK_BYTES);
}

// One step of the load has more shards than a client's request has runs.
static void what_pipeline_stages_stored_is_loaded_whole_at_a_peer(void **state)
{
    start_nodes(2, FLAGS("--ram", "32MiB"));
    struct model *model = make_model((struct model){
        .chunk_tokens = CHUNK,
        .layer_count = 2,
        .layers = {{KVF_ATTENTION_FULL, 0, 32, {16, 16}}},
    });
    struct text *text = make_text(model, (struct text){.length = 17 * CHUNK});
    struct layout stage = {.max_tokens = text->length, .layer_count = 1};
    for (stage.first_layer = 0; stage.first_layer < 2; stage.first_layer++) {
        store_text(rank_on(0, model, stage), text);
    }
    await_match(1, text, text->length);
    assert_ok(load_text(rank_on(1, model, (struct layout){.max_tokens = text->length}), text));
}

static void a_node_with_no_engine_takes_what_another_evicts(void **state)
{
    nodes[1].is_spare = true;
    start_node(0, FLAGS("--ram", "2MiB"));
    start_node(1, NO_FLAGS);
    await_peers(0, 1);
    await_peers(1, 1);
    struct model *model = make_small_model();
    struct rank *rank = rank_on(0, model, (struct layout){.max_tokens = 4 * CHUNK});
    struct text *texts[CHUNKS_IN_2_MIB / 2];
    for (uint32_t i = 0; i < COUNT_OF(texts); i++) {
        texts[i] = make_text(model, (struct text){.length = 4 * CHUNK, .topic = i});
        store_text(rank, texts[i]);
        uint64_t stored = 4 * (i + 1);
        EVENTUALLY(stored - stat_of("peer_offered_chunks", NULL) + 4 < CHUNKS_IN_2_MIB)
            ;
    }
    assert_true(stat_of("evictions", "ram") > CHUNKS_IN_2_MIB / 2);
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        await_match(0, texts[i], 4 * CHUNK);
        assert_int_equal(restore_text(rank, texts[i]), 4 * CHUNK);
    }
}

static uint64_t purge_salt(const char *salt, bool local, const char *expected_missed)
{
    char *missed = NULL;
    uint64_t count = 0;
    assert_ok(kvf_client_purge(
        world.client,
        &KVF_INIT(kvf_purge_params, .salt = salt, .local = local, .missed_nodes = &missed),
        &count));
    assert_string_equal(missed ? missed : "", expected_missed);
    free(missed);
    return count;
}

static void a_purge_reaches_every_node_and_one_that_was_away(void **state)
{
    start_with_disk(0);
    start_with_disk(1);
    start_with_disk(2);
    struct model *model = make_small_model();
    struct text *secret = make_text(model, (struct text){.length = 5 * CHUNK, .salt = "secret"});
    struct text *kept = make_text(model, (struct text){.length = 5 * CHUNK, .salt = "kept"});
    struct rank *ranks[3];
    for (size_t i = 0; i < 3; i++) {
        await_peers(i, 2);
        ranks[i] = rank_on(i, model, (struct layout){.max_tokens = 5 * CHUNK});
        store_text(ranks[i], secret);
        store_text(ranks[i], kept);
    }
    assert_int_equal(purge_salt("kept", true, ""), 5);
    await_match(2, kept, kept->length);
    enter_node(0);
    stop_store();
    await_peers(2, 1);
    assert_int_equal(purge_salt("secret", false, nodes[0].address), 10);
    signal_store(SIGKILL);
    enter_node(1);
    assert_int_equal(purge_salt("secret", true, ""), 0); // must not displace the cluster's rule
    signal_store(SIGKILL);

    start_with_disk(0);
    assert_int_equal(held_tokens(secret), secret->length);
    start_with_disk(1);
    assert_int_equal(load_text(ranks[1], secret), KVF_MISS);
    await_match(0, secret, 0);
    assert_int_equal(restore_text(ranks[0], kept), kept->length);
    store_text(ranks[0], secret);
    start_with_disk(2);
    await_peers(2, 2);
    await_match(2, secret, secret->length);
    assert_ok(load_text(ranks[2], secret));
}

static size_t count_listed_peers(void)
{
    json_t *stat = NULL;
    assert_ok(remote_stat(world.client, &stat));
    size_t count = json_array_size(json_object_get(json_object_get(stat, "cluster"), "peers"));
    json_decref(stat);
    return count;
}

// Node 0 knew it only while it was connected, as one knows a member of etcd while its lease lasts.
static void a_purge_names_a_node_that_has_dropped_out(void **state)
{
    start_nodes(2, NO_FLAGS);
    signal_store(SIGKILL);
    await_peers(0, 0);
    EVENTUALLY(count_listed_peers() == 0)
        ;
    purge_salt("secret", false, nodes[1].address);
}

static void a_purge_is_passed_on_by_a_node_that_knew_a_later_one(void **state)
{
    start_with_disk(0);
    struct model *model = make_small_model();
    struct text *secret = make_text(model, (struct text){.length = CHUNK, .salt = "secret"});
    struct layout layout = {.max_tokens = CHUNK};
    store_text(rank_on(0, model, layout), secret);
    stop_store();
    start_node(1, NO_FLAGS);
    purge_salt("secret", false, nodes[0].address);
    freeze_store();

    start_node(2, NO_FLAGS);
    purge_salt("other", true, "");
    struct rank *rank = rank_on(2, model, layout);
    store_text(rank, secret);
    assert_int_equal(kill(nodes[1].store, SIGCONT), 0);
    await_match(2, secret, 0);
    enter_node(1);
    signal_store(SIGKILL);

    start_with_disk(0);
    EVENTUALLY(stat_of("purged_chunks", NULL) == 1)
        ;
    assert_status(load_text(rank, secret), KVF_MISS);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        ON_BOTH_TRANSPORTS(a_prefix_and_its_tail_hit_on_every_node_in_any_layout),
        NODES_TEST(a_restarted_peer_serves_from_its_disk),
        NODES_TEST(a_prefix_is_assembled_from_several_nodes_once_for_all_readers),
        NODES_TEST(windows_and_foreign_keys_hit_at_a_peer),
        NODES_TEST(copies_do_not_crowd_out_what_only_one_node_has),
        NODES_TEST(what_is_stored_beneath_a_copy_reaches_the_disk),
        NODES_TEST(what_pipeline_stages_stored_is_loaded_whole_at_a_peer),
        NODES_TEST(a_node_with_no_engine_takes_what_another_evicts),
        NODES_TEST(a_purge_reaches_every_node_and_one_that_was_away),
        NODES_TEST(a_purge_names_a_node_that_has_dropped_out),
        NODES_TEST(a_purge_is_passed_on_by_a_node_that_knew_a_later_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
