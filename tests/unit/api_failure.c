// The server in front of an engine that goes wrong. The functions below replace the real engine.
#include <math.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/thread.h"
#include "engine/api/api.h"
#include "tests/support/harness.h"

// The first token of a prompt says what becomes of its job.
enum fate {
    GETS_NAN,
    LACKS_MEMORY,
    WAITS,       // after one token
    ENDS_ENGINE, // and with it the job that waits
};

struct engine {
    int event_fd;
    struct buffer events;
    void *waiting_owner;
    const char *failure;
};

static atomic_int port;
static kvf_status served;

const struct engine_facts *engine_facts(const struct engine *engine)
{
    static const struct engine_facts facts = {.vocabulary_size = 10, .max_model_len = 100};
    return &facts;
}

static void post(struct engine *engine, void *owner, enum finish finish)
{
    struct engine_event event = {owner, finish, .drawn = {7, NAN, {5}, {-INFINITY}}};
    BUFFER_PUSH(&engine->events, event);
    wakeup_send(engine->event_fd);
}

kvf_status engine_submit(struct engine *engine, const struct job_params *params, struct job **job)
{
    static const enum finish finishes[] = {FINISH_LENGTH, FINISH_ERROR, FINISH_NONE, FINISH_ERROR};
    post(engine, params->owner, finishes[params->tokens[0]]);
    if (params->tokens[0] == WAITS) {
        engine->waiting_owner = params->owner;
    } else if (params->tokens[0] == ENDS_ENGINE) {
        engine->failure = "the card fell out";
        post(engine, engine->waiting_owner, FINISH_ERROR);
    }
    *job = params->owner;
    return KVF_OK;
}

void engine_abort(struct engine *engine, struct job *job)
{
}

void engine_decline(struct engine *engine, const struct handoff *handoff)
{
}

void engine_name_node(struct engine *engine, char node[KVF_NODE_BYTES])
{
}

int engine_event_fd(const struct engine *engine)
{
    return engine->event_fd;
}

bool engine_next_event(struct engine *engine, struct engine_event *event)
{
    if (engine->events.size == 0) {
        wakeup_clear(engine->event_fd);
        return false;
    }
    memcpy(event, engine->events.data, sizeof *event);
    buffer_drop_front(&engine->events, sizeof *event);
    return true;
}

uint32_t engine_waiting_count(struct engine *engine)
{
    return 0;
}

const char *engine_failure(struct engine *engine)
{
    return engine->failure;
}

void engine_metrics(struct engine *engine, struct buffer *out)
{
}

static void find_port(void *context, kvf_log_level level, const char *line)
{
    if (strstr(line, "serving m on http://127.0.0.1:")) {
        port = (int)strtol(strrchr(line, ':') + 1, NULL, 10);
    }
}

static void *serve(void *argument)
{
    struct engine engine = {.event_fd = eventfd(0, EFD_NONBLOCK)};
    served = api_serve(&(struct api_params){"0", "m", .max_body_bytes = KIB, .max_waiting = 10,
                                            .drain_timeout_ms = PATIENCE_MS, .engine = &engine});
    close(engine.event_fd);
    buffer_free(&engine.events);
    return NULL;
}

static int ask(enum fate fate, const char *field)
{
    struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    char body[100];
    int size = snprintf(body, sizeof body, "{\"prompt\": [%d], %s}", fate, field);
    dprintf(fd, "POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s", size, body);
    return fd;
}

static void assert_answer(int fd, const char *first_words, const char *later_words)
{
    char text[4096] = "";
    assert_true(recv(fd, text, sizeof text - 1, MSG_WAITALL) > 0);
    close(fd);
    check_text(text, first_words, __FILE__, __LINE__);
    check_text(strstr(text, first_words), later_words, __FILE__, __LINE__);
}

static void every_client_hears_what_went_wrong(void **state)
{
    pthread_t thread;
    kvf_log_set_handler(find_port, NULL);
    assert_ok(log_set_level("info"));
    assert_ok(thread_start(&thread, "server", serve, NULL));
    EVENTUALLY(port != 0)
        ;
    assert_answer(ask(GETS_NAN, "\"logprobs\": 1"), "\"token_logprobs\":[-9999.0]",
                  "{\"token_id:5\":-9999.0,\"token_id:7\":-9999.0}");
    assert_answer(ask(LACKS_MEMORY, "\"n\": 2"), "HTTP/1.0 503", "out_of_memory");

    int stream = ask(WAITS, "\"stream\": true, \"return_token_ids\": true");
    assert_int_equal(recv(stream, &(char){0}, 1, MSG_PEEK), 1);
    assert_answer(ask(ENDS_ENGINE, "\"n\": 1"), "HTTP/1.0 500", "the card fell out");
    assert_answer(stream, "\"token_ids\":[7]", "engine_failed\"}}\n\ndata: [DONE]\n\n");
    pthread_join(thread, NULL);
    assert_status(served, KVF_DEVICE_ERROR);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_client_hears_what_went_wrong)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
