// Clients that misbehave, freeze or die cost the others nothing.
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "tests/support/raw_client.h"

enum {
    LENGTH = 160,
    SHARD_BYTES = SMALL_CHUNK_BYTES / 2
};

static struct model *model;
static struct rank *rank;
static struct text *text;

static int start(void **state)
{
    set_up_world(state);
    start_store(FLAGS("--ram", "1M"));
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    text = make_text(model, (struct text){.length = LENGTH});
    return 0;
}

static void assert_closed(struct raw_client *client)
{
    struct message reply;
    assert_false(raw_receive(client, &reply));
    close_fd(&client->fd);
}

static void a_malformed_message_closes_that_connection_alone(void **state)
{
    store_text(rank, text);
    static const char http[] = "GET /metrics HTTP/1.1\r\n\r\n";
    struct raw_client *client = raw_connect();
    assert_int_equal(write(client->fd, http, sizeof http), sizeof http);
    assert_closed(client);
    client = raw_connect();
    raw_send(client, MESSAGE_STAT, 1, NULL, 0); // before a hello
    assert_closed(client);

    static const uint32_t huge_count[8] = {UINT32_MAX, 1, UINT32_MAX};
    static const int types[] = {0,
                                99,
                                MESSAGE_HELLO,
                                MESSAGE_LOOKUP,
                                MESSAGE_RESERVE,
                                MESSAGE_PUBLISH,
                                MESSAGE_FETCH,
                                MESSAGE_HOLD};
    for (size_t i = 0; i < 2 * COUNT_OF(types); i++) {
        client = raw_greet();
        raw_send(client, types[i / 2], 1, huge_count, i % 2 ? sizeof huge_count : 0);
        assert_closed(client);
    }
    assert_int_equal(stat_of("protocol_errors", NULL), 2 + 2 * COUNT_OF(types));
    assert_ok(load_text(rank, text));
}

// Small numbers make a body pass the first checks, and so reach the later ones.
static void random_messages_leave_the_store_serving(void **state)
{
    store_text(rank, text);
    for (uint64_t round = 0; round < 400; round++) {
        struct raw_client *client = raw_greet();
        uint16_t body[256] = {0};
        for (size_t i = 0; i < COUNT_OF(body); i++) {
            uint64_t bits = mix_bits(round << 16 | i);
            body[i] = (uint16_t)(bits % 2 || i % 2 == round % 3 ? 0 : bits >> 8 & 3);
        }
        raw_send(client, (enum message_type)(MESSAGE_LOOKUP + round % 8), round % 3, body,
                 mix_bits(round) % sizeof body);
        shutdown(client->fd, SHUT_WR);
        for (struct message reply; raw_receive(client, &reply);) {
        }
        close_fd(&client->fd);
    }
    assert_in_range(stat_of("protocol_errors", NULL), 1, 399);
    assert_ok(load_text(rank, text));
}

static void another_version_is_told_so(void **state)
{
    struct raw_client *client = raw_connect();
    struct hello_request hello = {PROTOCOL_MAGIC, 7, 9, false};
    struct message reply;
    raw_send(client, MESSAGE_HELLO, 0, &hello, sizeof hello);
    assert_true(raw_receive(client, &reply));
    assert_status(reply.frame.status, KVF_UNSUPPORTED);
    assert_non_null(strstr(message_take_text(&reply), "speaks protocol 1, and the client 7 to 9"));

    hello.lowest_version = 1; // a later client that still speaks ours
    raw_send(client, MESSAGE_HELLO, 0, &hello, sizeof hello);
    assert_true(raw_receive(client, &reply));
    assert_int_equal(MESSAGE_TAKE(&reply, struct hello_reply, 1)->version, 1);
}

static void fill_the_pool_twice_over(struct text **last_texts)
{
    for (uint32_t topic = 0; topic < 9; topic++) {
        last_texts[topic % 3] =
            make_text(model, (struct text){.length = LENGTH, .topic = topic + 1});
        store_text(rank, last_texts[topic % 3]);
    }
}

static void a_frozen_writers_late_bytes_land_in_nobodys_chunk(void **state)
{
    struct raw_client *frozen = raw_greet();
    uint64_t offset = 0;
    assert_ok(raw_reserve(frozen, 1, text, SHARD_BYTES, 20, &offset));
    EVENTUALLY(stat_of("quarantined_bytes", NULL) == SHARD_BYTES)
        ;
    store_text(rank, text); // its claim on the key has lapsed
    assert_ok(load_text(rank, text));

    struct text *others[3];
    fill_the_pool_twice_over(others);
    for (size_t i = 0; i < SHARD_BYTES; i++) {
        assert_int_equal(frozen->pool[offset + i], 0); // nobody was given it
    }
    memset(frozen->pool + offset, 0x55, SHARD_BYTES);
    assert_status(raw_publish(frozen, 1), KVF_TIMEOUT);
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        assert_ok(load_text(rank, others[i]));
    }
    assert_nothing_is_pinned();
}

static void a_store_does_not_count_on_another_writer(void **state)
{
    struct raw_client *other = raw_greet();
    assert_ok(raw_reserve(other, 1, text, SHARD_BYTES, 10 * PATIENCE_MS, NULL));
    store_text(rank, text);
    assert_int_equal(restore_text(rank, text), LENGTH);

    // It comes second, so its bytes, which are no shard at all, are thrown away.
    assert_ok(raw_publish(other, 1));
    assert_ok(load_text(rank, text));
    assert_int_equal(stat_of("shards", NULL), 2 * LENGTH / SMALL_CHUNK_TOKENS);
}

static void a_frozen_client_does_not_keep_a_store_that_cannot_fit_waiting(void **state)
{
    enum {
        LONG = 60 * SMALL_CHUNK_TOKENS
    };
    struct rank *wide = make_rank(model, (struct layout){.max_tokens = LONG});
    struct text *long_text = make_text(model, (struct text){.length = LONG, .topic = 1});
    assert_ok(raw_reserve(raw_greet(), 1, text, SHARD_BYTES, 10 * PATIENCE_MS, NULL));
    assert_status(run_store(wide, transfer_of(wide, long_text)), KVF_BUSY);
}

static void a_frozen_readers_shard_stays_as_it_was(void **state)
{
    store_text(rank, text);
    struct raw_client *frozen = raw_greet();
    uint64_t offset = 0;
    uint8_t before[SHARD_BYTES];
    assert_ok(raw_fetch(frozen, 1, text, &offset));
    memcpy(before, frozen->pool + offset, sizeof before);
    assert_ok(kvf_client_purge(world.client, &KVF_INIT(kvf_purge_params, .all = true), NULL));
    struct text *others[3];
    fill_the_pool_twice_over(others);
    assert_memory_equal(frozen->pool + offset, before, sizeof before);
    raw_send(frozen, MESSAGE_RELEASE, 1, NULL, 0);
    assert_nothing_is_pinned();
}

static void a_clients_quarantine_is_capped(void **state)
{
    struct raw_client *frozen = raw_greet();
    struct text *other = make_text(model, (struct text){.length = LENGTH, .topic = 1});
    assert_ok(raw_reserve(frozen, 1, text, 300 * KIB, 1, NULL));
    EVENTUALLY(stat_of("quarantined_bytes", NULL) > 0)
        ;
    assert_status(raw_reserve(frozen, 2, other, SHARD_BYTES, PATIENCE_MS, NULL), KVF_BUSY);
    store_text(rank, other);
    raw_send(frozen, MESSAGE_RELEASE, 1, NULL, 0);
    assert_ok(raw_reserve(frozen, 3, text, SHARD_BYTES, PATIENCE_MS, NULL));
}

static void connect_for_parent(void *client)
{
    struct sockaddr_un address;
    wire_address(world.socket.text, &address);
    if (connect(((struct raw_client *)client)->fd, (struct sockaddr *)&address, sizeof address) ==
        0) {
        raise(SIGSTOP);
    }
}

// The store takes the process that connected for the client. We keep its socket open, as a
// forked child of an engine would.
static void a_dead_clients_room_is_freed_though_its_socket_stays_open(void **state)
{
    struct raw_client *client = raw_socket();
    pid_t engine = fork_child(connect_for_parent, client);
    assert_int_equal(waitpid(engine, NULL, WUNTRACED), engine);
    raw_hello(client);
    assert_ok(raw_reserve(client, 1, text, SHARD_BYTES, 10 * PATIENCE_MS, NULL));
    assert_int_equal(stat_of("used_bytes", "ram"), SHARD_BYTES);
    kill(engine, SIGKILL);
    assert_int_equal(waitpid(engine, NULL, 0), engine);
    assert_nothing_is_pinned();
    assert_int_equal(stat_of("used_bytes", "ram"), 0);
    assert_int_equal(stat_of("dropped_stores", "abandoned"), 1);
}

static void a_closed_socket_keeps_its_room_in_quarantine_for_a_while(void **state)
{
    struct raw_client *client = raw_greet();
    assert_ok(raw_reserve(client, 1, text, SHARD_BYTES, 10 * PATIENCE_MS, NULL));
    close_fd(&client->fd);
    EVENTUALLY(stat_of("quarantined_bytes", NULL) == SHARD_BYTES)
        ;
    assert_nothing_is_pinned();
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST_AFTER(start, a_malformed_message_closes_that_connection_alone),
        TEST_AFTER(start, random_messages_leave_the_store_serving),
        TEST_AFTER(start, another_version_is_told_so),
        TEST_AFTER(start, a_frozen_writers_late_bytes_land_in_nobodys_chunk),
        TEST_AFTER(start, a_frozen_readers_shard_stays_as_it_was),
        TEST_AFTER(start, a_store_does_not_count_on_another_writer),
        TEST_AFTER(start, a_frozen_client_does_not_keep_a_store_that_cannot_fit_waiting),
        TEST_AFTER(start, a_clients_quarantine_is_capped),
        TEST_AFTER(start, a_dead_clients_room_is_freed_though_its_socket_stays_open),
        TEST_AFTER(start, a_closed_socket_keeps_its_room_in_quarantine_for_a_while),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
