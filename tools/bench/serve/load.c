#include "tools/bench/serve/load.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/status.h"

enum {
    POLL_MS = 1000
};

// The place of one request in flight.
struct slot {
    CURL *curl;
    struct conversation *conversation; // NULL while it is free
    struct buffer body;
    uint64_t start_ns;
    struct stream stream;
    struct buffer error_body;
    kvf_status stream_status;
    struct path stream_error; // kept here, since another slot may fail before this one is reaped
};

struct load {
    const struct endpoint *endpoint;
    const struct workload *workload;
    struct results *results;
    CURLM *multi;
    struct conversation *conversations;
    struct slot *slots;
    size_t slot_count;
    size_t busy_count;
    // A ring of conversations. One that has had its turn waits behind all the others, which is
    // the worst case for a cache that drops the least recently used.
    struct conversation **waiting;
    size_t first_waiting;
    size_t waiting_count;
    bool shows_progress;
};

static void join_queue(struct load *load, struct conversation *conversation)
{
    size_t place = load->first_waiting + load->waiting_count++;
    load->waiting[place % load->workload->conversation_count] = conversation;
}

static struct conversation *leave_queue(struct load *load)
{
    load->waiting_count--;
    return load->waiting[load->first_waiting++ % load->workload->conversation_count];
}

static long http_code(const struct slot *slot)
{
    long code = 0;
    curl_easy_getinfo(slot->curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context)
{
    struct slot *slot = context;
    if (http_code(slot) != HTTP_STATUS_OK) {
        return keep_body(bytes, one, size, &slot->error_body);
    }
    slot->stream_status = stream_read(&slot->stream, bytes, size, clock_now_ns());
    if (slot->stream_status != KVF_OK) {
        slot->stream_error = path_format("%s", kvf_last_error());
        return 0;
    }
    return size;
}

static kvf_status start_turn(struct load *load, struct slot *slot)
{
    struct conversation *conversation = leave_queue(load);
    TRY(conversation_write_request(conversation, load->workload, load->endpoint->model.text,
                                   &slot->body));
    stream_free(&slot->stream);
    slot->stream = (struct stream){.uses_token_ids = load->workload->uses_token_ids};
    slot->stream_status = KVF_OK;
    buffer_clear(&slot->error_body);
    curl_easy_setopt(slot->curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)slot->body.size);
    curl_easy_setopt(slot->curl, CURLOPT_POSTFIELDS, slot->body.data);
    CURLMcode result = curl_multi_add_handle(load->multi, slot->curl);
    if (result != CURLM_OK) {
        return FAIL(KVF_IO_ERROR, "cannot start a request: %s", curl_multi_strerror(result));
    }
    slot->conversation = conversation;
    slot->start_ns = clock_now_ns();
    load->busy_count++;
    return KVF_OK;
}

static kvf_status judge_reply(const struct load *load, struct slot *slot, CURLcode result,
                              uint64_t now_ns)
{
    long code = http_code(slot);
    if (code != 0 && code != HTTP_STATUS_OK) {
        return explain_http_error(code, &slot->error_body);
    }
    if (slot->stream_status != KVF_OK) {
        return FAIL(slot->stream_status, "%s", slot->stream_error.text);
    }
    return result == CURLE_OK ? stream_end(&slot->stream, now_ns)
                              : endpoint_explain(load->endpoint, result);
}

static void end_turn(struct load *load, struct slot *slot, CURLcode result)
{
    uint64_t now_ns = clock_now_ns();
    struct conversation *conversation = slot->conversation;
    if (judge_reply(load, slot, result, now_ns) == KVF_OK) {
        results_add(load->results, conversation->turn, &slot->stream, slot->start_ns, now_ns);
        if (conversation->turn + 1 < load->workload->turn_count) {
            conversation_advance(conversation, load->workload, &slot->stream.answer);
            join_queue(load, conversation);
        }
    } else {
        results_add_failure(load->results, conversation->turn, kvf_last_error());
    }
    curl_multi_remove_handle(load->multi, slot->curl);
    slot->conversation = NULL;
    load->busy_count--;
    if (load->shows_progress) {
        fprintf(stderr, "\r%" PRIu64 " of %" PRIu64 " requests",
                load->results->tallies[ALL_TURNS].completed_count,
                load->workload->conversation_count * load->workload->turn_count);
    }
}

// Returns whether any turn had ended.
static bool reap(struct load *load)
{
    bool has_reaped = false;
    int left = 0;
    for (CURLMsg *message = NULL; (message = curl_multi_info_read(load->multi, &left));) {
        char *slot = NULL;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &slot);
        end_turn(load, (struct slot *)slot, message->data.result);
        has_reaped = true;
    }
    return has_reaped;
}

static kvf_status drive(struct load *load)
{
    while (load->waiting_count > 0 || load->busy_count > 0) {
        for (size_t i = 0; i < load->slot_count && load->waiting_count > 0; i++) {
            TRY(load->slots[i].conversation ? KVF_OK : start_turn(load, &load->slots[i]));
        }
        int running = 0;
        CURLMcode result = curl_multi_perform(load->multi, &running);
        if (result == CURLM_OK && !reap(load)) {
            result = curl_multi_poll(load->multi, NULL, 0, POLL_MS, NULL);
        }
        if (result != CURLM_OK) {
            return FAIL(KVF_IO_ERROR, "libcurl failed: %s", curl_multi_strerror(result));
        }
    }
    return KVF_OK;
}

static kvf_status prepare(struct load *load)
{
    size_t conversation_count = load->workload->conversation_count;
    load->multi = curl_multi_init();
    load->slots = calloc(load->slot_count, sizeof *load->slots);
    load->conversations = calloc(conversation_count, sizeof *load->conversations);
    load->waiting = calloc(conversation_count, sizeof *load->waiting);
    if (!load->multi || !load->slots || !load->conversations || !load->waiting) {
        return FAIL_NO_MEMORY();
    }
    for (size_t i = 0; i < load->slot_count; i++) {
        struct slot *slot = &load->slots[i];
        slot->curl = endpoint_make_handle(load->endpoint, "completions");
        if (!slot->curl) {
            return FAIL_NO_MEMORY();
        }
        curl_easy_setopt(slot->curl, CURLOPT_WRITEFUNCTION, on_body);
        curl_easy_setopt(slot->curl, CURLOPT_WRITEDATA, slot);
        curl_easy_setopt(slot->curl, CURLOPT_PRIVATE, slot);
    }
    for (size_t i = 0; i < conversation_count; i++) {
        TRY(conversation_start(&load->conversations[i], load->workload, i));
        join_queue(load, &load->conversations[i]);
    }
    return KVF_OK;
}

static void release(struct load *load)
{
    for (size_t i = 0; load->slots && i < load->slot_count; i++) {
        struct slot *slot = &load->slots[i];
        if (slot->conversation) {
            curl_multi_remove_handle(load->multi, slot->curl);
        }
        curl_easy_cleanup(slot->curl);
        stream_free(&slot->stream);
        buffer_free(&slot->body);
        buffer_free(&slot->error_body);
    }
    for (size_t i = 0; load->conversations && i < load->workload->conversation_count; i++) {
        buffer_free(&load->conversations[i].prompt);
    }
    curl_multi_cleanup(load->multi);
    free(load->slots);
    free(load->conversations);
    free(load->waiting);
}

kvf_status load_run(const struct endpoint *endpoint, const struct workload *workload,
                    uint64_t concurrency, struct results *results)
{
    struct load load = {.endpoint = endpoint,
                        .workload = workload,
                        .results = results,
                        .slot_count = concurrency,
                        .shows_progress = isatty(STDERR_FILENO)};
    kvf_status status = prepare(&load);
    status = status == KVF_OK ? drive(&load) : status;
    if (load.shows_progress) {
        fputs("\r\x1b[K", stderr);
    }
    release(&load);
    return status;
}
