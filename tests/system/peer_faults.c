// Peers that die, freeze, stall, lie or are damaged. Each costs a miss, and none a restart.
#include <endian.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/thread.h"
#include "kvstore/core/purge_rules.h"
#include "kvstore/peers/messages.h"
#include "tests/support/nodes.h"
#include "tests/support/raw_client.h"
#include "transport/transport.h"

#define IMPATIENT FLAGS("--peer-timeout-ms", "100", "--peer-stall-ms", "1000")

static struct text *text;
static struct rank *writer;
static struct rank *reader;

// And node 1 knows it.
static void give_node_0_the_text(void)
{
    struct model *model = make_small_model();
    text = make_text(model, (struct text){.length = 12 * SMALL_CHUNK_TOKENS});
    writer = rank_on(0, model, (struct layout){.max_tokens = text->length});
    store_text(writer, text);
    reader = rank_on(1, model, (struct layout){.max_tokens = text->length});
    await_match(1, text, text->length);
}

static void start_pair(const char *const *flags)
{
    start_nodes(2, flags);
    give_node_0_the_text();
}

static kvf_op *start_stalled_load(void)
{
    kvf_op *load = NULL;
    kvf_transfer_params params = transfer_of(reader, text);
    world.faults->stall_peer_reads = true;
    assert_ok(kvf_load(reader->pages, &params, &load));
    EVENTUALLY(world.faults->stalled_count > 0)
        ;
    return load;
}

static void expect_end(kvf_op *load, kvf_status status)
{
    enter_node(1);
    stat_of("pins", NULL); // wakes the store
    assert_status(kvf_op_wait(load), status);
    kvf_op_free(load);
}

static void expect_recovery(void)
{
    enter_node(1);
    EVENTUALLY(load_text(reader, text) == KVF_OK)
        ;
}

static void a_peer_is_killed_in_a_transfer_and_comes_back(void **state)
{
    start_pair(NO_FLAGS);
    kvf_op *load = start_stalled_load();
    enter_node(0);
    signal_store(SIGKILL);
    world.faults->stall_peer_reads = false;
    expect_end(load, KVF_MISS);
    await_match(1, text, 0);
    assert_int_equal(stat_of("used_bytes", "ram"), 0);
    start_node(0, NO_FLAGS);
    store_text(writer, text);
    expect_recovery();
}

static void a_frozen_peer_costs_one_wait_and_is_dropped(void **state)
{
    start_pair(IMPATIENT);
    enter_node(0);
    freeze_store();
    enter_node(1);
    assert_status(load_text(reader, text), KVF_MISS);
    await_peers(1, 0);
    uint64_t requests = stat_of("peer_requests", NULL);
    assert_status(load_text(reader, text), KVF_MISS);
    assert_int_equal(stat_of("peer_requests", NULL), requests);
    assert_nothing_is_pinned();
    assert_int_equal(kill(nodes[0].store, SIGCONT), 0);
    expect_recovery();
}

static void a_peer_that_answers_while_its_data_stalls_is_dropped_and_tried_again(void **state)
{
    start_pair(IMPATIENT);
    kvf_op *load = start_stalled_load();
    EVENTUALLY(held_tokens(text) == 0 && kvf_op_poll(load) != KVF_PENDING)
        ;
    expect_end(load, KVF_MISS);
    assert_int_equal(count_in_log("its data has stalled"), 1);
    world.faults->stall_peer_reads = false;
    expect_recovery();
}

static uint64_t count_settled_hints(size_t node_count)
{
    uint64_t count = 0;
    for (size_t i = 0; i < node_count; i++) {
        await_peers(i, node_count - 1);
        count += stat_of("cluster", "directory_hints");
    }
    return count;
}

static void a_fetch_turns_to_the_next_holder(void **state)
{
    start_pair(NO_FLAGS);
    start_node(2, NO_FLAGS);
    store_text(rank_on(2, reader->model, reader->layout), text);
    EVENTUALLY(count_settled_hints(3) == 2 * 12)
        ;
    kvf_op *load = start_stalled_load();
    enter_node(0);
    enter_node(stat_of("transfers", NULL) > 0 ? 0 : 2);
    signal_store(SIGKILL);
    world.faults->stall_peer_reads = false;
    expect_end(load, KVF_OK);
}

static void a_purge_voids_a_fetch_in_flight(void **state)
{
    start_pair(NO_FLAGS);
    kvf_op *load = start_stalled_load();
    assert_ok(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL));
    world.faults->stall_peer_reads = false;
    expect_end(load, KVF_MISS);
    await_match(1, text, 0);
}

static void a_read_that_outlasts_the_holders_lease_is_not_kept(void **state)
{
    start_node(0, IMPATIENT);
    start_node(1, NO_FLAGS);
    give_node_0_the_text();
    kvf_transfer_params params = transfer_of(reader, text);
    params.timeout_ms = 1000;
    world.faults->stall_peer_reads = true;
    EVENTUALLY(run_load(reader, params) == KVF_TIMEOUT && world.faults->stalled_count > 0)
        ;
    enter_node(0);
    assert_nothing_is_pinned();
    world.faults->stall_peer_reads = false;
    enter_node(1);
    assert_nothing_is_pinned();
    assert_int_equal(stat_of("peer_read_bytes", NULL), 0);
    expect_recovery();
}

static void damage_at_the_holder_fails_one_load_and_is_dropped_there_too(void **state)
{
    start_pair(NO_FLAGS);
    enter_node(0);
    struct raw_client *raw = raw_greet();
    uint64_t offset = 0;
    assert_ok(raw_fetch(raw, 1, text, &offset));
    raw->pool[offset + 1000] ^= 1;
    raw_send(raw, MESSAGE_RELEASE, 1, NULL, 0);
    assert_status(load_text(reader, text), KVF_CORRUPT);
    await_match(1, text, 0);
    await_match(0, text, 0);
    assert_int_equal(stat_of("checksum_failures", NULL), 1);
}

// ---- A peer that proves its key and then talks nonsense ----

#define LAST_ID UINT64_MAX

static struct transport *rogue;
static int rogue_fd;

static void open_rogue(void)
{
    static char memory[PAGE_BYTES];
    rogue_fd = eventfd(0, EFD_NONBLOCK);
    struct transport_params params = {.listen_address = "127.0.0.1:0",
                                      .devices = "lo",
                                      .lowest_version = PEER_PROTOCOL_VERSION,
                                      .highest_version = PEER_PROTOCOL_VERSION,
                                      .memory = memory,
                                      .memory_bytes = sizeof memory,
                                      .wakeup_fd = rogue_fd};
    assert_ok(transport_open(&params, &rogue));
}

static void close_rogue(void)
{
    transport_close(rogue);
    close(rogue_fd);
}

static bool has_last_reply(const struct transport_event *event)
{
    struct buffer input = {.data = (void *)event->message, .size = event->message_bytes};
    struct message reply = {0};
    for (size_t at = 0; reply.frame.id != LAST_ID && wire_next(&input, &at, &reply) == KVF_OK;) {
    }
    return reply.frame.id == LAST_ID;
}

// False if the link goes down first.
static bool await_event(link_id link, enum transport_event_kind kind)
{
    struct transport_event event;
    for (;;) {
        while (transport_next_event(rogue, &event)) {
            bool is_awaited =
                event.kind == kind && (kind != TRANSPORT_MESSAGE || has_last_reply(&event));
            if (event.link == link && (is_awaited || event.kind == TRANSPORT_LINK_DOWN)) {
                return is_awaited;
            }
        }
        assert_int_equal(poll(&(struct pollfd){rogue_fd, POLLIN, 0}, 1, PATIENCE_MS), 1);
        wakeup_clear(rogue_fd);
    }
}

// Sends node 0 the frames and a sound request, over a new link, and frees them. Returns whether
// that request is answered.
static bool is_tolerated(struct buffer *frames, size_t cut_bytes)
{
    link_id link = transport_connect(rogue, nodes[0].address);
    assert_true(await_event(link, TRANSPORT_LINK_UP));
    wire_put(frames, MESSAGE_LOCATE, LAST_ID, &(struct locate_request){0}, 8);
    transport_send(rogue, link, frames->data, frames->size - cut_bytes);
    buffer_free(frames);
    bool is_answered = await_event(link, TRANSPORT_MESSAGE);
    transport_drop(rogue, link);
    return is_answered;
}

static void malformed_messages_end_only_their_link(void **state)
{
    static const uint16_t types[] = {MESSAGE_HELLO,   MESSAGE_RESERVE, MESSAGE_FETCH,
                                     MESSAGE_RELEASE, MESSAGE_HINTS,   MESSAGE_LOCATE,
                                     MESSAGE_OFFER,   MESSAGE_SUSPECT, MESSAGE_STATUS};
    start_pair(IMPATIENT);
    open_rogue();
    uint64_t ended_count = 0;
    for (uint64_t round = 0; round < 3 * COUNT_OF(types); round++) {
        uint64_t words[8];
        for (size_t i = 0; i < COUNT_OF(words); i++) {
            words[i] = mix_bits(round * 8 + i) >> (round % 2 ? 0 : 62);
        }
        struct buffer frames = {0};
        wire_put(&frames, types[round / 3], 1, words, round % 3 * 32);
        ended_count += !is_tolerated(&frames, round == 11);
    }
    close_rogue();
    enter_node(0);
    assert_true(ended_count > 2 * COUNT_OF(types));
    assert_int_equal(stat_of("protocol_errors", NULL), ended_count);
    await_peers(0, 1);
    expect_recovery();
}

static void a_request_cannot_draw_an_answer_too_long_to_send(void **state)
{
    start_node(0, NO_FLAGS);
    open_rogue();
    struct buffer frames = {0};
    uint64_t parent = 1000;
    for (uint16_t length = 1; length < 140; length++) {
        struct hint tail = {.key = length, .parent = parent, .covered = 1, .tail_tokens = length};
        wire_put(&frames, MESSAGE_HINTS, 0, &tail, sizeof tail);
    }
    size_t start = wire_begin(&frames, MESSAGE_LOCATE, 1, KVF_OK);
    struct locate_request request = {MAX_LOCATE_KEYS, true};
    BUFFER_PUSH(&frames, request);
    for (size_t i = 0; i < MAX_LOCATE_KEYS; i++) {
        BUFFER_PUSH(&frames, parent);
    }
    wire_end(&frames, start);
    assert_true(is_tolerated(&frames, 0));
    close_rogue();
}

// The rogue stands for a node that can reach only one of the two.
static void a_purge_is_passed_on_over_links_that_are_up_however_many_rules_there_are(void **state)
{
    start_pair(FLAGS("--peer-stall-ms", "4000"));
    open_rogue();
    struct purge_rule rule = {.shared_generation = 1};
    uint32_t most_rules = TRANSPORT_MAX_MESSAGE_BYTES / sizeof rule;
    struct buffer frames = {0};
    for (uint32_t count = 1; count < most_rules;) {
        size_t start = wire_begin(&frames, MESSAGE_PURGE, 0, KVF_OK);
        for (uint32_t end = count + most_rules / 2 + 1; count < end; count++) {
            uint32_t rising = htobe32(count);
            memcpy(&rule.target, &rising, sizeof rising);
            BUFFER_PUSH(&frames, rule);
        }
        wire_end(&frames, start);
        assert_true(is_tolerated(&frames, 0));
    }
    store_text(reader, text);
    start_node(2, NO_FLAGS);
    await_match(2, text, text->length);

    struct purge_rule all = {.shared_generation = 1};
    wire_put(&frames, MESSAGE_PURGE, 1, &all, sizeof all);
    assert_true(is_tolerated(&frames, 0));
    close_rogue();
    await_match(1, text, 0);
    await_peers(0, 2);
}

// No later purge could be ordered after it.
static void a_purge_of_the_last_generation_is_refused(void **state)
{
    start_node(0, NO_FLAGS);
    open_rogue();
    struct purge_rule rule;
    memset(&rule, UINT8_MAX, sizeof rule);
    struct buffer frames = {0};
    wire_put(&frames, MESSAGE_PURGE, 0, &rule, sizeof rule);
    assert_false(is_tolerated(&frames, 0));
    close_rogue();
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        NODES_TEST(a_peer_is_killed_in_a_transfer_and_comes_back),
        NODES_TEST(a_frozen_peer_costs_one_wait_and_is_dropped),
        NODES_TEST(a_peer_that_answers_while_its_data_stalls_is_dropped_and_tried_again),
        NODES_TEST(a_fetch_turns_to_the_next_holder),
        NODES_TEST(a_purge_voids_a_fetch_in_flight),
        NODES_TEST(a_read_that_outlasts_the_holders_lease_is_not_kept),
        NODES_TEST(damage_at_the_holder_fails_one_load_and_is_dropped_there_too),
        NODES_TEST(malformed_messages_end_only_their_link),
        NODES_TEST(a_request_cannot_draw_an_answer_too_long_to_send),
        NODES_TEST(a_purge_is_passed_on_over_links_that_are_up_however_many_rules_there_are),
        NODES_TEST(a_purge_of_the_last_generation_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
