// What a replica answers the router: its head, which is passed on, and the hand-off in its body.
// The replica is a listener of our own on loopback.
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "engine/api/handoff_json.h"
#include "tests/fuzz/fuzz.h"
#include "tools/route/headers.h"
#include "tools/route/upstream.h"

static struct {
    struct event_base *events;
    struct transfers *transfers;
    char address[32];
} router;

static struct attempt {
    struct input answer;
    struct upstream *upstream;
    struct buffer body;
    enum upstream_end end;
} attempt;

// It closes with a reset, so that a long run leaves no ports waiting.
static void on_request(evutil_socket_t fd, short what, void *unused)
{
    char request[1024];
    ASSERT(recv(fd, request, sizeof request, 0) > 0);
    send(fd, attempt.answer.bytes, attempt.answer.size, MSG_DONTWAIT);
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(fd);
}

static void on_caller(evutil_socket_t listener_fd, short what, void *unused)
{
    int fd = accept4(listener_fd, NULL, NULL, SOCK_CLOEXEC);
    ASSERT(fd >= 0 && event_base_once(router.events, fd, EV_READ, on_request, NULL, NULL) == 0);
}

static void set_up(void)
{
    static struct event *called;
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ASSERT(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 1) == 0 &&
           getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    snprintf(router.address, sizeof router.address, "127.0.0.1:%u", ntohs(address.sin_port));
    router.events = event_base_new();
    called = event_new(router.events, fd, EV_READ | EV_PERSIST, on_caller, NULL);
    ASSERT(event_add(called, NULL) == 0);
    ASSERT(transfers_open(router.events, &router.transfers) == KVF_OK);
}

// Nothing in a head may start a line of its own in the client's answer.
static bool check_header(void *context, const char *name, const char *value)
{
    ASSERT(*name && !strpbrk(name, " :\r\n") && !strpbrk(value, "\r\n"));
    ASSERT(strcasecmp(name, "Transfer-Encoding") != 0);
    return true;
}

static bool on_head(void *context, const struct upstream_head *head)
{
    ASSERT(head->status >= 200 && head->status < UPSTREAM_STATUS_LIMIT);
    ASSERT(!strpbrk(head->reason, "\r\n"));
    return headers_pass_answer(&head->headers, check_header, NULL);
}

static enum upstream_flow on_body(void *context, const char *bytes, size_t size_bytes)
{
    buffer_append(&attempt.body, bytes, size_bytes);
    return UPSTREAM_TAKEN;
}

static void on_end(void *context, enum upstream_end end, const char *why)
{
    ASSERT(end != UPSTREAM_SILENT && end != UPSTREAM_UNREACHABLE);
    attempt.end = end;
    upstream_close(attempt.upstream);
    attempt.upstream = NULL;
}

// The decode must read what the router writes as the router read it.
static bool read_handoff(void)
{
    json_t *answer = NULL;
    read_json_object(attempt.body.data, attempt.body.size, &answer);
    json_t *params = json_object_get(answer, HANDOFF_FIELD);
    struct handoff given = {0};
    if (json_is_object(params)) {
        handoff_read(params, &given, &(struct problem){0});
    }
    json_decref(answer);
    if (given.role != HANDOFF_TAKE) {
        return false;
    }
    json_t *written = handoff_to_json(&given);
    struct handoff again;
    handoff_read(written, &again, &(struct problem){0});
    ASSERT(again.role == given.role && again.id == given.id && strcmp(again.node, given.node) == 0);
    json_decref(written);
    return true;
}

// With a second part, that is the body, and the head is ended for it with the right length.
static bool run(struct input input)
{
    if (!router.events) {
        set_up();
    }
    struct input head = take_part(&input);
    struct buffer answer = {0};
    buffer_append(&answer, head.bytes, head.size);
    if (input.size > 0) {
        buffer_printf(&answer, "Content-Length: %zu\r\n\r\n", input.size);
        buffer_append(&answer, input.bytes, input.size);
    }
    attempt = (struct attempt){.answer = {answer.data, answer.size}};
    struct upstream_request request = {"GET", "/", .silence_timeout_ms = 600 * 1000,
                                       .needs_new_connection = true};
    ASSERT(upstream_open(router.transfers, router.address, "replica", &request,
                         (struct upstream_watcher){on_head, on_body, on_end, NULL},
                         &attempt.upstream) == KVF_OK);
    while (attempt.upstream) {
        event_base_loop(router.events, EVLOOP_ONCE);
    }
    bool is_sound = attempt.end == UPSTREAM_COMPLETE && (read_handoff() || input.size == 0);
    buffer_free(&attempt.body);
    buffer_free(&answer);
    return is_sound;
}

static void sow(void)
{
    SEED(ACCEPTED,
         "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close, X-A\r\n"
         "X-A: 1\r\nX-Empty:\r\n",
         "{'kv_transfer_params': {'do_remote_prefill': true, 'kvferry_early': false,"
         "'kvferry_handoff': '00000000000000a1', 'remote_host': '[::1]', 'remote_port': 7400}}");
    SEED(ACCEPTED, "HTTP/1.1 100 Continue\r\nA: b\r\n\r\nHTTP/1.1 429 Too Many\r\n"
                   "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\nTrailer: x\r\n\r\n");
    SEED(REFUSED, "HTTP/1.0 200 OK\r\nBad Name: x\r\n\r\n");
    SEED(REFUSED, "HTTP/1.1 999 What\r\n\r\n");
}

const struct fuzz_target replica_answers_target = {"replica_answers", run, sow, .takes_json = true};
