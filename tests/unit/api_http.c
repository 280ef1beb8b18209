// The HTTP service and a stream on it, with the loop and the client on this one thread.
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <event2/bufferevent.h>

#include "engine/api/sse.h"
#include "tests/support/harness.h"

#define REQUEST "POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\nx"

enum {
    SHORT_TIMEOUT_MS = 200,
    MAX_BODY_BYTES = 1000
};

static struct {
    struct event_base *events;
    struct http_service *service;
    struct exchange *exchange; // the latest
    size_t gone_count;
    int client;
    struct buffer received;
} rig;

static void on_gone(void *context)
{
    rig.gone_count++;
}

static void keep_exchange(struct exchange *exchange, void *context)
{
    rig.exchange = exchange;
    exchange_watch(exchange, (struct exchange_watcher){.on_gone = on_gone});
}

static void explain(int status, struct buffer *json, void *context)
{
    buffer_printf(json, "[%d]", status);
}

// True, so that it can lead a condition.
static bool turn(void)
{
    return event_base_loop(rig.events, EVLOOP_NONBLOCK) >= 0;
}

static int connect_client(void)
{
    struct http_url url = http_service_url(rig.service);
    const char *port = strrchr(url.text, ':') + 1;
    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((uint16_t)strtol(port, NULL, 10)),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

// False once the server has closed the connection.
static bool receive(int fd)
{
    char bytes[64 * 1024];
    ssize_t count = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT);
    if (count > 0) {
        buffer_printf(&rig.received, "%.*s", (int)count, bytes);
    }
    return count > 0 || (count < 0 && errno == EAGAIN);
}

static bool has_received(const char *words)
{
    receive(rig.client);
    return rig.received.size > 0 && strstr(rig.received.data, words);
}

static void ask(const char *text)
{
    assert_int_equal(send(rig.client, text, strlen(text), 0), strlen(text));
}

static void start(uint32_t idle_timeout_ms, const char *request)
{
    struct http_service_params params = {"0",           MAX_BODY_BYTES, idle_timeout_ms,
                                         keep_exchange, explain,        NULL};
    rig.events = event_base_new();
    assert_ok(http_service_open(rig.events, &params, &rig.service));
    rig.client = connect_client();
    ask(request);
}

static int stop(void **state)
{
    close(rig.client);
    http_service_close(rig.service);
    event_base_free(rig.events);
    buffer_free(&rig.received);
    memset(&rig, 0, sizeof rig);
    return 0;
}

// A newer connection that stays silent is closed, so the idle timeout has passed for ours too.
static void outlast_an_idle_client(void)
{
    int idle = connect_client();
    EVENTUALLY(turn() && !receive(idle))
        ;
    close(idle);
}

static void a_client_that_waits_for_us_is_not_idle(void **state)
{
    start(SHORT_TIMEOUT_MS, REQUEST);
    EVENTUALLY(turn() && rig.exchange)
        ;
    ask("\r"); // input would start a forgotten read timeout again
    outlast_an_idle_client();
    assert_int_equal(rig.gone_count, 0);
    exchange_begin(rig.exchange, "text/plain");
    outlast_an_idle_client();
    assert_int_equal(rig.gone_count, 0);
    assert_true(exchange_write(rig.exchange, "late", strlen("late")));
    exchange_end(rig.exchange);
    EVENTUALLY(turn() && !receive(rig.client))
        ; // now it is idle
    assert_true(has_received("late\r\n0\r\n\r\n"));
}

static void a_hang_up_is_noticed_before_anything_is_written(void **state)
{
    start(2 * PATIENCE_MS, REQUEST);
    EVENTUALLY(turn() && rig.exchange)
        ;
    ask(REQUEST);
    shutdown(rig.client, SHUT_RDWR);
    EVENTUALLY(turn() && rig.gone_count == 1)
        ;
    assert_int_equal(http_service_exchange_count(rig.service), 0);
}

static void small_writes_do_not_wait_for_each_other(void **state)
{
    start(PATIENCE_MS, REQUEST);
    EVENTUALLY(turn() && rig.exchange)
        ;
    struct evhttp_connection *connection =
        evhttp_request_get_connection(exchange_request(rig.exchange));
    int is_on = 0;
    getsockopt(bufferevent_getfd(evhttp_connection_get_bufferevent(connection)), IPPROTO_TCP,
               TCP_NODELAY, &is_on, &(socklen_t){sizeof is_on});
    assert_true(is_on);
}

static void a_client_that_takes_nothing_is_dropped(void **state)
{
    static const char megabyte[MIB];
    start(SHORT_TIMEOUT_MS, REQUEST);
    EVENTUALLY(turn() && rig.exchange)
        ;
    exchange_begin(rig.exchange, "text/plain");
    while (rig.gone_count == 0 && exchange_unsent_bytes(rig.exchange) < MIB) {
        assert_true(exchange_write(rig.exchange, megabyte, sizeof megabyte) && turn());
    }
    EVENTUALLY(turn() && rig.gone_count == 1)
        ;
}

static void endless_input_ends_the_connection(void **state)
{
    static char digits[16 * 1024];
    memset(digits, '0', sizeof digits);
    start(PATIENCE_MS, "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
    for (size_t sent = 0; turn() && receive(rig.client); sent += sizeof digits) {
        assert_true(sent < MIB);
        send(rig.client, digits, sizeof digits, MSG_DONTWAIT);
    }
}

static size_t count_received(const char *words)
{
    size_t count = 0;
    for (const char *at = rig.received.data; (at = strstr(at, words)); at++) {
        count++;
    }
    return count;
}

static void little_is_buffered_for_a_slow_reader_and_nothing_is_lost(void **state)
{
    start(PATIENCE_MS, REQUEST);
    EVENTUALLY(turn() && rig.exchange)
        ;
    struct prompt prompt = {0};
    struct request request = {
        .prompts = &prompt, .n = 1, .streams = true, .returns_token_ids = true};
    request.sampling.wants_logprobs = true;
    struct served_model model = {.name = "m"};
    struct choice choice;
    struct answer answer = {&request, &model, .choices = &choice, .choice_count = 1};
    struct sse stream = {.exchange = rig.exchange, .answer = &answer};
    choice_start(&choice, &request, &model, 0);
    sse_begin(&stream);
    for (int i = 0; i < 2000; i++) { // and the loop, which would write, does not run
        assert_true(choice_take(&choice, &(struct engine_event){.drawn.token = 777}));
        sse_offer(&stream, &choice);
    }
    assert_in_range(exchange_unsent_bytes(rig.exchange), 1, 65 * KIB);
    assert_false(sse_catch_up(&stream));
    for (bool is_level = false; !is_level;) {
        assert_true(turn() && receive(rig.client));
        is_level = sse_catch_up(&stream);
        assert_in_range(exchange_unsent_bytes(rig.exchange), 1, 70 * KIB);
    }
    sse_end(&stream);
    EVENTUALLY(turn() && has_received("[DONE]"))
        ;
    assert_int_equal(count_received("777,") + count_received("777]"), 2000);
    choice_free(&choice);
}

#define HTTP_TEST(function) cmocka_unit_test_teardown(function, stop)

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        HTTP_TEST(a_client_that_waits_for_us_is_not_idle),
        HTTP_TEST(a_hang_up_is_noticed_before_anything_is_written),
        HTTP_TEST(small_writes_do_not_wait_for_each_other),
        HTTP_TEST(a_client_that_takes_nothing_is_dropped),
        HTTP_TEST(endless_input_ends_the_connection),
        HTTP_TEST(little_is_buffered_for_a_slow_reader_and_nothing_is_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
