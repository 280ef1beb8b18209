#include "engine/checkpoint/hub_http.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"

enum {
    MAX_REDIRECTS = 10,
    FIRST_PAUSE_MS = 100,
    LONGEST_PAUSE_S = 300, // the hub counts requests over five minutes
    RECEIVE_BYTES = 512 * 1024,
};

enum {
    HTTP_OK = 200,
    HTTP_PARTIAL = 206,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_TIMEOUT = 408,
    HTTP_TOO_MANY = 429,
    HTTP_SERVER_ERROR = 500,
};

struct exchange {
    struct hub_http *http;
    const struct hub_request *request;
    struct hub_reply *reply;
    uint64_t deadline_ns;
    uint64_t skipped_bytes;
    kvf_status sink_status;
    struct path origin; // of the URL being asked
    long code;
};

// "" for anything but an HTTP or HTTPS URL. It has no password in it, so it is fit for messages.
static struct path origin_of(const char *url)
{
    struct path origin = {""};
    char *scheme = NULL;
    char *host = NULL;
    char *port = NULL;
    CURLU *parts = curl_url();
    if (parts && curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
        (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0)) {
        curl_url_get(parts, CURLUPART_PORT, &port, CURLU_NO_DEFAULT_PORT);
        origin = path_format("%s://%s%s%s", scheme, host, port ? ":" : "", port ? port : "");
    }
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return origin;
}

static void keep_header(const char *line, size_t length, const char *name, char *value)
{
    size_t start = strlen(name);
    if (length < start || strncasecmp(line, name, start) != 0) {
        return;
    }
    while (start < length && line[start] == ' ') {
        start++;
    }
    while (length > start && strchr(" \r\n", line[length - 1])) {
        length--;
    }
    snprintf(value, HUB_HEADER_BYTES, "%.*s", (int)(length - start), line + start);
}

static size_t on_header(char *line, size_t one, size_t length, void *context)
{
    struct hub_reply *reply = context;
    keep_header(line, length, "ETag:", reply->etag);
    keep_header(line, length, "Content-Length:", reply->length);
    keep_header(line, length, "X-Linked-ETag:", reply->linked_etag);
    keep_header(line, length, "X-Linked-Size:", reply->linked_size);
    keep_header(line, length, "X-Error-Code:", reply->error_code);
    keep_header(line, length, "X-Error-Message:", reply->error_message);
    return one * length;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context)
{
    struct exchange *exchange = context;
    const struct hub_request *request = exchange->request;
    long code = 0;
    curl_easy_getinfo(exchange->http->curl, CURLINFO_RESPONSE_CODE, &code);
    if (code != HTTP_OK && code != HTTP_PARTIAL) {
        return one * size;
    }
    // A server that ignores ranges starts from the beginning.
    size_t skipped = code == HTTP_OK ? MIN(size, request->offset - exchange->skipped_bytes) : 0;
    exchange->skipped_bytes += skipped;
    exchange->sink_status = request->sink(request->context, bytes + skipped, size - skipped);
    return exchange->sink_status == KVF_OK ? size : 0;
}

kvf_status hub_http_open(struct hub_http *http, const struct hub_settings *settings,
                         const char *model)
{
    *http = (struct hub_http){.settings = settings, .model = model, .curl = curl_easy_init()};
    CURL *curl = http->curl;
    if (!curl) {
        return FAIL_NO_MEMORY();
    }
    http->origin = origin_of(settings->endpoint.text);
    if (http->origin.text[0] == '\0') {
        return FAIL(KVF_INVALID, "HF_ENDPOINT must be a URL that starts with http:// or https://");
    }
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "kvferry/" KVF_VERSION);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    // Otherwise a request that has run out of time still waits for a dead name server.
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
#endif
    if (settings->authority_file) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->authority_file);
    }
    if (settings->authority_folder) {
        curl_easy_setopt(curl, CURLOPT_CAPATH, settings->authority_folder);
    }
    return KVF_OK;
}

void hub_http_close(struct hub_http *http)
{
    curl_easy_cleanup(http->curl);
    http->curl = NULL;
}

static bool is_at_hub(const struct exchange *exchange)
{
    return strcasecmp(exchange->origin.text, exchange->http->origin.text) == 0;
}

static kvf_status explain_failure(const struct exchange *exchange, CURLcode result,
                                  const char *detail)
{
    const char *origin = exchange->origin.text;
    const char *cause = *detail ? detail : curl_easy_strerror(result);
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
        return FAIL(KVF_IO_ERROR, "cannot trust %s (%s): name its authority in SSL_CERT_FILE",
                    origin, cause);
    }
    return FAIL(KVF_UNAVAILABLE, "the connection to %s failed: %s", origin, cause);
}

static kvf_status ask(struct exchange *exchange, const char *url)
{
    const struct hub_request *request = exchange->request;
    const struct hub_settings *settings = exchange->http->settings;
    CURL *curl = exchange->http->curl;
    long timeout_ms = request->timeout_ms ? MAX(1L, (long)ms_until(exchange->deadline_ns)) : 0;
    long stall_s = request->timeout_ms ? 0 : (long)settings->stall_timeout_s;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", request->offset);
    char detail[CURL_ERROR_SIZE] = "";
    struct curl_slist *headers = NULL;
    if (settings->token[0] != '\0' && is_at_hub(exchange)) {
        char line[HUB_TOKEN_BYTES + sizeof "Authorization: Bearer "];
        snprintf(line, sizeof line, "Authorization: Bearer %s", settings->token);
        headers = curl_slist_append(NULL, line);
    }
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->offset > 0 ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, timeout_ms);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, stall_s);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, stall_s);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange->reply);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
    CURLcode result = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(headers);

    curl_off_t retry_after_s = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after_s);
    exchange->http->retry_after_s = (uint64_t)MAX(retry_after_s, 0);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &exchange->code);
    TRY(exchange->sink_status);
    return result == CURLE_OK ? KVF_OK : explain_failure(exchange, result, detail);
}

static kvf_status explain_refusal(const struct exchange *exchange)
{
    const struct hub_reply *reply = exchange->reply;
    const char *model = exchange->http->model;
    const char *origin = exchange->origin.text;
    long code = exchange->code;
    const char *token_advice =
        exchange->http->settings->token[0] != '\0'
            ? "check that the token in HF_TOKEN or the token file may read it"
            : "set HF_TOKEN to a token that may read it";
    struct path answer = path_format("HTTP %ld%s%s", code, reply->error_message[0] ? ": " : "",
                                     reply->error_message);
    if (strcmp(reply->error_code, "GatedRepo") == 0) {
        return FAIL(KVF_MISS, "%s is gated: ask for access at %s/%s, and %s", model, origin, model,
                    token_advice);
    }
    if (strcmp(reply->error_code, "RevisionNotFound") == 0) {
        return FAIL(KVF_MISS, "%s has no such branch, tag or commit (%s)", model, answer.text);
    }
    // The hub does not tell strangers whether a model is private or does not exist.
    if (is_at_hub(exchange) && strcmp(reply->error_code, "EntryNotFound") != 0 &&
        (code == HTTP_UNAUTHORIZED || code == HTTP_FORBIDDEN || code == HTTP_NOT_FOUND)) {
        return FAIL(KVF_MISS,
                    "%s is neither a folder nor a model that %s offers (%s): check the spelling, "
                    "and if it is private, %s",
                    model, origin, answer.text, token_advice);
    }
    bool may_pass = code == HTTP_TIMEOUT || code == HTTP_TOO_MANY || code >= HTTP_SERVER_ERROR;
    return FAIL(may_pass ? KVF_UNAVAILABLE : KVF_IO_ERROR, "%s answered with %s", origin,
                answer.text);
}

static kvf_status check_redirect(const struct path *from, const struct path *to)
{
    bool was_secure = strncmp(from->text, "https:", strlen("https:")) == 0;
    const char *required = was_secure ? "https:" : "http";
    if (strncmp(to->text, required, strlen(required)) != 0) {
        return FAIL(KVF_IO_ERROR, "%s redirects to a URL that is not %s", from->text,
                    was_secure ? "HTTPS" : "HTTP");
    }
    return KVF_OK;
}

// Replaces `*url` with the next one, or with NULL once the exchange is over. We follow redirects
// ourselves so that which hosts see the token does not depend on libcurl's version.
static kvf_status take_step(struct exchange *exchange, char **url)
{
    struct hub_reply *reply = exchange->reply;
    reply->etag[0] = '\0';
    reply->length[0] = '\0';
    kvf_status status = ask(exchange, *url);
    free(*url);
    *url = NULL;
    TRY(status);
    if (exchange->code == HTTP_OK || exchange->code == HTTP_PARTIAL) {
        return KVF_OK;
    }
    const char *next = NULL;
    curl_easy_getinfo(exchange->http->curl, CURLINFO_REDIRECT_URL, &next);
    if (!next) {
        return explain_refusal(exchange);
    }
    if (!exchange->request->sink && reply->linked_etag[0] && reply->linked_size[0]) {
        return KVF_OK;
    }
    struct path origin = origin_of(next);
    TRY(check_redirect(&exchange->origin, &origin));
    exchange->origin = origin;
    *url = strdup(next);
    return *url ? KVF_OK : FAIL_NO_MEMORY();
}

kvf_status hub_http_send(struct hub_http *http, const struct hub_request *request,
                         struct hub_reply *reply)
{
    struct exchange exchange = {.http = http,
                                .request = request,
                                .reply = reply,
                                .deadline_ns = deadline_after_ms(request->timeout_ms),
                                .origin = http->origin};
    memset(reply, 0, sizeof *reply);
    char *url = NULL;
    if (asprintf(&url, "%s/%s", http->settings->endpoint.text, request->path) < 0) {
        return FAIL_NO_MEMORY();
    }
    for (unsigned redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        kvf_status status = take_step(&exchange, &url);
        if (!url) {
            return status;
        }
    }
    free(url);
    return FAIL(KVF_IO_ERROR, "%s redirects more than %d times", http->origin.text, MAX_REDIRECTS);
}

void hub_http_pause(const struct hub_http *http, unsigned failure_count)
{
    uint64_t asked_ms = MIN(http->retry_after_s, LONGEST_PAUSE_S) * 1000;
    uint64_t pause_ms = MAX(asked_ms, (uint64_t)FIRST_PAUSE_MS << (failure_count - 1));
    LOG_WARNING("%s; trying again in %.1f s", kvf_last_error(), (double)pause_ms / 1000);
    poll(NULL, 0, (int)pause_ms);
}
