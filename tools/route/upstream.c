#include "tools/route/upstream.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include <event2/http.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/status.h"
#include "tools/route/headers.h"

enum {
    CONNECT_TIMEOUT_MS = 3000,
    MAX_HEAD_BYTES = 64 * 1024,
    MAX_IDLE_SECONDS = 3, // of a connection that is used again; uvicorn closes them after 5
    KEEPALIVE_SECONDS = 10
};

struct upstream {
    struct transfers *transfers;
    struct transfer transfer;
    struct upstream_watcher watcher;
    struct curl_slist *lines;
    struct event *silence;
    struct timeval silence_timeout;
    struct upstream_head head;
    size_t head_bytes;
    bool wants_plain_answer;
    bool has_head;
    bool is_paused;
    bool is_stopped;
    char error[CURL_ERROR_SIZE];
};

static void read_status_line(struct upstream_head *head, const char *line)
{
    char *rest = NULL;
    head->status = (int)strtol(line + strcspn(line, " "), &rest, 10);
    snprintf(head->reason, sizeof head->reason, "%s", rest + strspn(rest, " "));
}

static bool end_head(struct upstream *upstream)
{
    struct upstream_head *head = &upstream->head;
    if (head->status < HTTP_OK) { // an interim answer: the real one follows
        head->status = 0;
        evhttp_clear_headers(&head->headers);
        return true;
    }
    if (head->status >= UPSTREAM_STATUS_LIMIT) {
        return false;
    }
    upstream->has_head = true;
    upstream->is_stopped = !upstream->watcher.on_head(upstream->watcher.context, head);
    return !upstream->is_stopped;
}

static bool read_head_line(struct upstream *upstream, char *line)
{
    line[strcspn(line, "\r\n")] = '\0';
    if (*line == '\0') {
        return end_head(upstream);
    }
    if (upstream->head.status == 0) {
        read_status_line(&upstream->head, line);
        return true;
    }
    char *value = strchr(line, ':');
    if (!value) {
        return false;
    }
    *value++ = '\0';
    value += strspn(value, " \t");
    return header_is_well_formed(line, value) &&
           evhttp_add_header(&upstream->head.headers, line, value) == 0;
}

static size_t on_head_line(char *bytes, size_t one, size_t size, void *argument)
{
    (void)one;
    struct upstream *upstream = argument;
    if (upstream->has_head) { // a trailer
        return size;
    }
    event_add(upstream->silence, &upstream->silence_timeout);
    upstream->head_bytes += size;
    char *line = upstream->head_bytes <= MAX_HEAD_BYTES ? strndup(bytes, size) : NULL;
    bool goes_on = line && read_head_line(upstream, line);
    free(line);
    return goes_on ? size : 0;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *argument)
{
    (void)one;
    struct upstream *upstream = argument;
    if (!upstream->has_head) {
        return 0;
    }
    enum upstream_flow flow = upstream->watcher.on_body(upstream->watcher.context, bytes, size);
    upstream->is_paused = flow == UPSTREAM_LATER;
    upstream->is_stopped = flow == UPSTREAM_STOP;
    if (upstream->is_paused) {
        event_del(upstream->silence);
        return CURL_WRITEFUNC_PAUSE;
    }
    event_add(upstream->silence, &upstream->silence_timeout);
    return upstream->is_stopped ? 0 : size;
}

static void on_done(void *argument, CURLcode result)
{
    struct upstream *upstream = argument;
    enum upstream_end end = UPSTREAM_BROKEN;
    const char *why = *upstream->error ? upstream->error : curl_easy_strerror(result);
    if (upstream->is_stopped) {
        end = UPSTREAM_STOPPED;
    } else if (result == CURLE_COULDNT_CONNECT || result == CURLE_OPERATION_TIMEDOUT) {
        end = UPSTREAM_UNREACHABLE;
    } else if (!upstream->has_head && (result == CURLE_OK || result == CURLE_WRITE_ERROR)) {
        why = "the head of its answer is malformed or incomplete";
    } else if (result == CURLE_OK) {
        end = UPSTREAM_COMPLETE;
    }
    upstream->watcher.on_end(upstream->watcher.context, end, why);
}

static void on_silence(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct upstream *upstream = argument;
    upstream->watcher.on_end(upstream->watcher.context, UPSTREAM_SILENT, "it sent nothing in time");
}

// To libcurl "Name;" is an empty header, and "Name:", for a NULL value, leaves out its own.
static bool add_line(void *argument, const char *name, const char *value)
{
    struct upstream *upstream = argument;
    if (upstream->wants_plain_answer && strcasecmp(name, "Accept-Encoding") == 0) {
        return true;
    }
    struct buffer line = {0};
    if (value && *value) {
        buffer_printf(&line, "%s: %s", name, value);
    } else {
        buffer_printf(&line, "%s%c", name, value ? ';' : ':');
    }
    struct curl_slist *lines = line.failed ? NULL : curl_slist_append(upstream->lines, line.data);
    buffer_free(&line);
    upstream->lines = lines ? lines : upstream->lines;
    return lines != NULL;
}

static bool set_headers(struct upstream *upstream, const char *host,
                        const struct evkeyvalq *headers)
{
    return add_line(upstream, "Host", host) &&
           (!headers || headers_pass_request(headers, add_line, upstream)) &&
           add_line(upstream, "Accept", NULL) && add_line(upstream, "Content-Type", NULL) &&
           add_line(upstream, "Expect", NULL) &&
           curl_easy_setopt(upstream->transfer.handle, CURLOPT_HTTPHEADER, upstream->lines) == 0;
}

static bool set_request(CURL *handle, const char *address, const struct upstream_request *request)
{
    if (strcmp(request->method, "HEAD") == 0) {
        curl_easy_setopt(handle, CURLOPT_NOBODY, 1L);
    } else if (request->body_bytes > 0 || request->method[0] == 'P') { // POST, PUT and PATCH
        curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request->body_bytes);
        curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request->body_bytes > 0 ? request->body : "");
    }
    curl_easy_setopt(handle, CURLOPT_FRESH_CONNECT, (long)request->needs_new_connection);
    curl_easy_setopt(handle, CURLOPT_FORBID_REUSE, (long)request->needs_new_connection);
    char url[128];
    snprintf(url, sizeof url, "http://%s/", address);
    return curl_easy_setopt(handle, CURLOPT_URL, url) == CURLE_OK &&
           curl_easy_setopt(handle, CURLOPT_PROXY, "") == CURLE_OK &&
           curl_easy_setopt(handle, CURLOPT_REQUEST_TARGET, request->target) == CURLE_OK &&
           curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request->method) == CURLE_OK;
}

static void set_behaviour(struct upstream *upstream)
{
    CURL *handle = upstream->transfer.handle;
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(handle, CURLOPT_HTTP_CONTENT_DECODING, 0L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT_MS, (long)CONNECT_TIMEOUT_MS);
    curl_easy_setopt(handle, CURLOPT_MAXAGE_CONN, (long)MAX_IDLE_SECONDS);
    curl_easy_setopt(handle, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(handle, CURLOPT_TCP_KEEPIDLE, (long)KEEPALIVE_SECONDS);
    curl_easy_setopt(handle, CURLOPT_TCP_KEEPINTVL, (long)KEEPALIVE_SECONDS);
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, upstream->error);
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_head_line);
    curl_easy_setopt(handle, CURLOPT_HEADERDATA, upstream);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, upstream);
}

kvf_status upstream_open(struct transfers *transfers, const char *address, const char *host,
                         const struct upstream_request *request, struct upstream_watcher watcher,
                         struct upstream **opened)
{
    struct upstream *upstream = malloc(sizeof *upstream);
    if (!upstream) {
        return FAIL_NO_MEMORY();
    }
    uint32_t timeout_ms = request->silence_timeout_ms;
    *upstream = (struct upstream){
        .transfers = transfers,
        .transfer = {curl_easy_init(), on_done, upstream},
        .watcher = watcher,
        .wants_plain_answer = request->wants_plain_answer,
        .silence = evtimer_new(transfers_events(transfers), on_silence, upstream),
        .silence_timeout = *TIMEVAL_OF_MS(timeout_ms),
        .head.headers = TAILQ_HEAD_INITIALIZER(upstream->head.headers),
    };
    bool is_ready = upstream->transfer.handle && upstream->silence &&
                    set_request(upstream->transfer.handle, address, request) &&
                    set_headers(upstream, host, request->headers) &&
                    event_add(upstream->silence, &upstream->silence_timeout) == 0;
    if (is_ready) {
        set_behaviour(upstream);
    }
    if (!is_ready || transfers_add(transfers, &upstream->transfer) != KVF_OK) {
        upstream_close(upstream);
        return FAIL_NO_MEMORY();
    }
    *opened = upstream;
    return KVF_OK;
}

void upstream_resume(struct upstream *upstream)
{
    if (!upstream->is_paused) {
        return;
    }
    upstream->is_paused = false;
    event_add(upstream->silence, &upstream->silence_timeout);
    CURLcode result = curl_easy_pause(upstream->transfer.handle, CURLPAUSE_CONT);
    if (result != CURLE_OK) {
        on_done(upstream, result);
    }
}

void upstream_close(struct upstream *upstream)
{
    if (!upstream) {
        return;
    }
    if (upstream->transfer.handle) {
        transfers_remove(upstream->transfers, &upstream->transfer);
        curl_easy_cleanup(upstream->transfer.handle);
    }
    if (upstream->silence) {
        event_free(upstream->silence);
    }
    curl_slist_free_all(upstream->lines);
    evhttp_clear_headers(&upstream->head.headers);
    free(upstream);
}
