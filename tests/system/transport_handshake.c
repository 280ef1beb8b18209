// Who gets a link: keys, versions, settings, and connections that break the protocol.
#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/transport_rig.h"
#include "transport/cards.h"
#include "transport/handshake.h"

#define OLD_KEY "0123456789abcdef0123456789abcdef\n"
#define NEW_KEY "the key that comes after the old one\n"

static atomic_int warning_count;

static void count_warning(void *context, kvf_log_level level, const char *line)
{
    warning_count += level == KVF_LOG_WARNING && strstr(line, "no link");
}

static void expect_bad_setting(struct transport_params params, kvf_status status, const char *words)
{
    struct transport *transport = NULL;
    assert_error(transport_open(&params, &transport), status, words);
}

static void bad_settings_are_refused_with_their_cause(void **state)
{
    struct transport_params params = rig.params;
    params.listen_address = "0.0.0.0:0";
    expect_bad_setting(params, KVF_INVALID, "needs a cluster key");
    params.listen_address = "127.0.0.1:65536";
    expect_bad_setting(params, KVF_INVALID, "HOST:PORT");

    params = rig.params;
    params.key_file = "/nonexistent/key";
    expect_bad_setting(params, KVF_IO_ERROR, "cannot read the key file");
    params.key_file = write_key_file("key", OLD_KEY "secret\n");
    expect_bad_setting(params, KVF_INVALID, "has 6 characters, and needs 32");
    write_key_file("key", " \n");
    expect_bad_setting(params, KVF_INVALID, "holds no key");
    write_key_file("key", OLD_KEY NEW_KEY OLD_KEY);
    expect_bad_setting(params, KVF_INVALID, "more than 2 keys");

    params = rig.params;
    params.backend = "pigeon";
    expect_bad_setting(params, KVF_INVALID, "no transport 'pigeon'");
    params = rig.params;
    params.refuses_tcp = true;
    expect_bad_setting(params, KVF_INVALID, "lo is not an RDMA card");
    params.devices = "lo,absent0";
    expect_bad_setting(params, KVF_INVALID, "no device 'absent0'");
    params.devices = "lo,shm";
    expect_bad_setting(params, KVF_INVALID, "or all shm");
}

static void refusing_tcp_needs_an_rdma_card(void **state)
{
    struct cards cards;
    cards_find_rdma(&cards);
    if (cards.count > 0) {
        skip();
    }
    open_own(rig.params);
    rig.params.devices = NULL;
    rig.params.refuses_tcp = true;
    expect_bad_setting(rig.params, KVF_UNSUPPORTED, "no active RDMA card");
}

static void a_wrong_key_is_refused_and_logged_once(void **state)
{
    struct peer *keyless = peer_start(rig.params);
    rig.params.key_file = write_key_file("theirs", OLD_KEY);
    struct peer *peer = peer_start(rig.params);
    rig.params.key_file = write_key_file("ours", NEW_KEY);
    open_own(rig.params);
    warning_count = 0;
    for (int i = 0; i < 3; i++) {
        expect_refusal(peer->address.text, "another cluster key");
    }
    assert_int_equal(warning_count, 1);
    expect_refusal(keyless->address.text, "the peer has no cluster key");
    rig.params.key_file = NULL;
    open_own(rig.params);
    expect_refusal(peer->address.text, "this node has no cluster key");
}

static void a_key_rotates_without_a_restart(void **state)
{
    rig.params.key_file = write_key_file("theirs", OLD_KEY);
    struct peer *peer = peer_start(rig.params);
    rig.params.key_file = write_key_file("ours", OLD_KEY);
    open_own(rig.params);
    link_id first = link_up(peer->address.text);
    const char *const steps[][2] = {
        {"ours", NEW_KEY OLD_KEY}, {"theirs", OLD_KEY "\r\n" NEW_KEY},
        {"ours", NEW_KEY},         {"theirs", NEW_KEY},
        {"ours", "half writ"},
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        write_key_file(steps[i][0], steps[i][1]);
        expect_echo(link_up(peer->address.text));
    }
    write_key_file("ours", OLD_KEY);
    expect_refusal(peer->address.text, "another cluster key");
    expect_echo(first);
}

static void versions_are_negotiated_and_lanes_must_match(void **state)
{
    struct transport_params params = rig.params;
    struct peer *peer = peer_start(params);
    params.backend = "libfabric";
    struct peer *other = peer_start(params);
    params = rig.params;
    params.highest_version = 5;
    open_own(params);
    link_id link = transport_connect(rig.own, peer->address.text);
    assert_int_equal(expect_event(TRANSPORT_LINK_UP, link).version, 2);
    expect_refusal(other->address.text, "the peer uses libfabric, and this node ucx");
    params.lowest_version = 3;
    open_own(params);
    expect_refusal(peer->address.text, "protocol versions 1 to 2, and this node 3 to 5");
    params = rig.params;
    params.devices = "shm";
    open_own(params);
    expect_refusal(peer->address.text, "the peer's lane is tcp, and this node's shm");
}

static void a_node_knows_itself_under_any_name(void **state)
{
    rig.params.own_address = "localhost:0";
    open_own(rig.params);
    check_text(transport_address(rig.own), "localhost:", __FILE__, __LINE__);
    link_id link = transport_connect(rig.own, transport_address(rig.own));
    for (int i = 0; i < 2; i++) {
        struct transport_event up = expect_event(TRANSPORT_LINK_UP, 0);
        assert_int_equal(up.node_id, transport_node_id(rig.own));
        assert_int_equal(up.is_incoming, up.link != link);
    }
    transport_send(rig.own, link, rig.pattern, TRANSPORT_MAX_MESSAGE_BYTES);
    struct transport_event longest = expect_event(TRANSPORT_MESSAGE, 0);
    assert_int_equal(longest.message_bytes, TRANSPORT_MAX_MESSAGE_BYTES);
    assert_true(memcmp(longest.message, rig.pattern, longest.message_bytes) == 0);
    expect_refusal("no port", "HOST:PORT");
    transport_send(rig.own, link, rig.pattern, TRANSPORT_MAX_MESSAGE_BYTES + 1);
    check_text(expect_event(TRANSPORT_LINK_DOWN, link).text, "too long", __FILE__, __LINE__);
}

static int raw_connect(const char *address)
{
    struct resolved resolved;
    assert_ok(address_resolve(address, false, &resolved));
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    struct timeval patience = {.tv_sec = PATIENCE_MS / 1000};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    assert_int_equal(connect(fd, &resolved.items[0].any, sizeof resolved.items[0]), 0);
    return fd;
}

static void raw_send(int fd, const void *bytes, size_t size_bytes)
{
    assert_int_equal(send(fd, bytes, size_bytes, MSG_NOSIGNAL), size_bytes);
}

static void raw_receive(int fd, void *bytes, size_t size_bytes)
{
    assert_int_equal(recv(fd, bytes, size_bytes, MSG_WAITALL), size_bytes);
}

static void raw_send_frame(int fd, enum frame_type type, const void *body, size_t body_bytes)
{
    raw_send(fd, &(struct link_frame){(uint32_t)body_bytes, type}, sizeof(struct link_frame));
    if (body_bytes > 0) {
        raw_send(fd, body, body_bytes);
    }
}

// Closes it. With NULL, not a byte may come first.
static void expect_hang_up(int fd, const char *words)
{
    char rest[4096];
    ssize_t received = recv(fd, rest, sizeof rest, MSG_WAITALL);
    assert_true(words ? received > 0 && memmem(rest, received, words, strlen(words))
                      : received == 0);
    assert_int_equal(recv(fd, rest, 1, 0), 0);
    close(fd);
}

static int raw_greet(struct handshake *handshake, uint16_t frames_version)
{
    *handshake = (struct handshake){
        .is_caller = true,
        .ours = {HELLO_MAGIC, {frames_version, frames_version}, {1, 1}, 7, .backend = "ucx"},
    };
    int fd = raw_connect(transport_address(rig.own));
    raw_send(fd, &handshake->ours, sizeof handshake->ours);
    raw_receive(fd, &handshake->theirs, sizeof handshake->theirs);
    return fd;
}

// For a node with no key.
static int raw_shake_hands(uint16_t frames_version, struct proof *proof)
{
    struct handshake handshake;
    int fd = raw_greet(&handshake, frames_version);
    assert_ok(handshake_prove(&handshake, &(struct cluster_keys){0}, proof));
    raw_send(fd, proof, sizeof *proof);
    raw_receive(fd, &handshake.their_proof, sizeof handshake.their_proof);
    assert_ok(handshake_check_proof(&handshake, &(struct cluster_keys){0}));
    return fd;
}

static void expect_proof_refused(int fd, struct proof proof)
{
    raw_send(fd, &proof, sizeof proof);
    raw_receive(fd, &proof, sizeof proof);
    assert_memory_equal(&proof, &(struct proof){0}, sizeof proof);
    expect_hang_up(fd, NULL);
}

static void a_proof_is_good_for_one_role_in_one_handshake(void **state)
{
    open_own(rig.params);
    struct proof proof;
    expect_hang_up(raw_shake_hands(FRAMES_VERSION + 1, &proof), NULL);
    struct handshake handshake;
    expect_proof_refused(raw_greet(&handshake, FRAMES_VERSION + 1), proof);

    int fd = raw_greet(&handshake, FRAMES_VERSION);
    struct handshake as_callee = {.ours = handshake.theirs, .theirs = handshake.ours};
    assert_ok(handshake_prove(&as_callee, &(struct cluster_keys){0}, &proof));
    expect_proof_refused(fd, proof);

    fd = raw_greet(&handshake, FRAMES_VERSION);
    handshake.ours.messages.highest++;
    assert_ok(handshake_prove(&handshake, &(struct cluster_keys){0}, &proof));
    expect_proof_refused(fd, proof);
    assert_false(transport_next_event(rig.own, &(struct transport_event){0}));
}

// Gets a link up by offering the node its own lane.
static int raw_link_up(void)
{
    int fd = raw_shake_hands(FRAMES_VERSION, &(struct proof){0});
    struct link_frame frame;
    uint8_t offers[4096];
    raw_receive(fd, &frame, sizeof frame);
    assert_in_range(frame.body_bytes, 1, sizeof offers);
    raw_receive(fd, offers, frame.body_bytes);
    raw_send_frame(fd, FRAME_OFFER, offers, frame.body_bytes);
    raw_send_frame(fd, FRAME_READY, NULL, 0);
    expect_event(TRANSPORT_LINK_UP, 0);
    return fd;
}

static void malformed_frames_end_only_their_link(void **state)
{
    struct peer *peer = peer_start(rig.params);
    open_own(rig.params);
    link_id good = link_up(peer->address.text);
    int fd = raw_connect(transport_address(rig.own));
    raw_send(fd, rig.pattern, sizeof(struct hello));
    expect_hang_up(fd, NULL);

    const struct offer offer = {.address_bytes = UINT32_MAX, .key_bytes = 1};
    const struct want wants[] = {{0, 0, NODE_MEMORY_BYTES, 1}, {0, 0, 2, UINT64_MAX}, {1, 0, 0, 1}};
    const struct {
        bool is_up;
        enum frame_type type;
        const void *body;
        size_t body_bytes;
        const char *words;
    } cases[] = {
        {false, FRAME_MESSAGE, "x", 1, "out of place"},
        {false, FRAME_WANT, wants, sizeof *wants, "out of place"},
        {false, FRAME_OFFER, NULL, 0, "cut short"},
        {false, FRAME_OFFER, &offer, sizeof offer, "cut short"},
        {true, 99, NULL, 0, "out of place"},
        {true, FRAME_TURN, NULL, 0, "out of place"},
        {true, FRAME_WANT, wants, 3, "cut short"},
        {true, FRAME_WANT, &wants[0], sizeof *wants, "outside"},
        {true, FRAME_WANT, &wants[1], sizeof *wants, "outside"},
        {true, FRAME_WANT, &wants[2], sizeof *wants, "outside"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        fd = cases[i].is_up ? raw_link_up() : raw_shake_hands(FRAMES_VERSION, &(struct proof){0});
        raw_send_frame(fd, cases[i].type, cases[i].body, cases[i].body_bytes);
        expect_hang_up(fd, cases[i].words);
        if (cases[i].is_up) {
            expect_event(TRANSPORT_LINK_DOWN, 0);
        }
    }
    fd = raw_link_up();
    raw_send(fd, &(struct link_frame){UINT32_MAX, FRAME_MESSAGE}, sizeof(struct link_frame));
    expect_hang_up(fd, "too long");
    expect_event(TRANSPORT_LINK_DOWN, 0);
    expect_read(good, &(struct transport_piece){0, 0, MIB}, 1);
}

static void a_peer_that_takes_no_messages_loses_its_link(void **state)
{
    open_own(rig.params);
    int fd = raw_link_up();
    raw_send_frame(fd, FRAME_MESSAGE, "x", 1);
    link_id link = expect_event(TRANSPORT_MESSAGE, 0).link;
    for (int i = 0; i < 12; i++) {
        transport_send(rig.own, link, rig.pattern, TRANSPORT_MAX_MESSAGE_BYTES);
    }
    check_text(expect_event(TRANSPORT_LINK_DOWN, link).text, "does not take", __FILE__, __LINE__);
    close(fd);
}

static void strangers_are_bounded_in_number_and_time(void **state)
{
    struct peer *peer = peer_start(rig.params);
    open_own(rig.params);
    int fds[200];
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        fds[i] = raw_connect(peer->address.text);
    }
    link_id link = link_up(peer->address.text);
    assert_int_equal(poll(&(struct pollfd){fds[0], POLLIN, 0}, 1, 0), 1);
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        expect_hang_up(fds[i], NULL);
    }
    expect_echo(link);
}

#define WITH_RIG(function)                                                                         \
    cmocka_unit_test_prestate_setup_teardown(function, rig_set_up, rig_tear_down, &lane)

int main(void)
{
    struct transport_params lane = {.backend = "ucx", .devices = "lo"};
    const struct CMUnitTest tests[] = {
        WITH_RIG(bad_settings_are_refused_with_their_cause),
        WITH_RIG(refusing_tcp_needs_an_rdma_card),
        WITH_RIG(a_wrong_key_is_refused_and_logged_once),
        WITH_RIG(a_key_rotates_without_a_restart),
        WITH_RIG(versions_are_negotiated_and_lanes_must_match),
        WITH_RIG(a_node_knows_itself_under_any_name),
        WITH_RIG(a_proof_is_good_for_one_role_in_one_handshake),
        WITH_RIG(malformed_frames_end_only_their_link),
        WITH_RIG(a_peer_that_takes_no_messages_loses_its_link),
        WITH_RIG(strangers_are_bounded_in_number_and_time),
    };
    rig_load();
    kvf_log_set_handler(count_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
