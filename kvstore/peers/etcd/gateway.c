#include "kvstore/peers/etcd/gateway.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include <curl/curl.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/private_fd.h"
#include "base/status.h"

#define MAX_UNREAD_BYTES (16 * MIB)

enum {
    HTTP_OK = 200,
    MAX_METHOD_BYTES = 32,
    QUOTED_BYTES = 120,
    PROBE_SECONDS = 10, // TCP's probes find a quiet stream that a firewall has forgotten
};

struct transfer {
    CURL *curl; // NULL between requests
    struct buffer unread;
    bool has_ended;
    CURLcode result;
    char detail[CURL_ERROR_SIZE];
};

struct gateway {
    const struct etcd_settings *settings;
    const struct endpoint *endpoint;
    uint32_t timeout_ms;
    CURLM *multi; // keeps the calls' connection open
    struct curl_slist *headers;
    struct transfer call;
    struct transfer stream;
    atomic_bool is_interrupted;
};

static size_t on_body(char *bytes, size_t one, size_t size, void *context)
{
    struct buffer *unread = context;
    if (unread->size + size > MAX_UNREAD_BYTES) {
        return 0;
    }
    buffer_append(unread, bytes, size);
    return unread->failed ? 0 : one * size;
}

static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address)
{
    (void)context;
    (void)purpose;
    return private_fd(socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol));
}

static int close_socket(void *context, curl_socket_t fd)
{
    (void)context;
    close_fd(&fd);
    return 0;
}

static void set_connection_options(const struct gateway *gateway, CURL *curl)
{
    const struct etcd_settings *settings = gateway->settings;
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(curl, CURLOPT_CLOSESOCKETFUNCTION, close_socket);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPIDLE, (long)PROBE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPINTVL, (long)PROBE_SECONDS);
    // We connect only after a failure, when etcd may have a new address or a new authority.
    curl_easy_setopt(curl, CURLOPT_DNS_CACHE_TIMEOUT, 0L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(curl, CURLOPT_CA_CACHE_TIMEOUT, 0L);
    // Otherwise a request that has been given up still waits for a dead name server.
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
#endif
    if (gateway->endpoint->is_loopback) {
        curl_easy_setopt(curl, CURLOPT_PROXY, "");
    }
    if (settings->ca_file[0] != '\0') {
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file);
        curl_easy_setopt(curl, CURLOPT_CAPATH, NULL); // trust that authority alone
    }
    if (settings->cert_file[0] != '\0') {
        curl_easy_setopt(curl, CURLOPT_SSLCERT, settings->cert_file);
        curl_easy_setopt(curl, CURLOPT_SSLKEY, settings->key_file);
    }
}

static void end_transfer(struct gateway *gateway, struct transfer *transfer)
{
    if (transfer->curl) {
        curl_multi_remove_handle(gateway->multi, transfer->curl);
        curl_easy_cleanup(transfer->curl);
    }
    buffer_free(&transfer->unread);
    *transfer = (struct transfer){0};
}

static kvf_status begin_transfer(struct gateway *gateway, struct transfer *transfer,
                                 const char *method, json_t *request)
{
    ASSERT(transfer->curl == NULL);
    char *body = json_dumps(request, JSON_COMPACT);
    json_decref(request);
    CURL *curl = transfer->curl = curl_easy_init();
    char url[URL_BYTES + MAX_METHOD_BYTES];
    snprintf(url, sizeof url, "%s/v3/%s", gateway->endpoint->url, method);
    bool is_ready = body && curl && curl_easy_setopt(curl, CURLOPT_URL, url) == CURLE_OK &&
                    curl_easy_setopt(curl, CURLOPT_COPYPOSTFIELDS, body) == CURLE_OK;
    free(body);
    if (!is_ready) {
        return FAIL_NO_MEMORY();
    }
    set_connection_options(gateway, curl);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "kvferry/" KVF_VERSION);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, gateway->headers);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer->unread);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer->detail);
    if (transfer == &gateway->call) {
        curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)gateway->timeout_ms);
    }
    return curl_multi_add_handle(gateway->multi, curl) == CURLM_OK ? KVF_OK : FAIL_NO_MEMORY();
}

// Sleeps until a socket, one of libcurl's timers or the deadline wakes it, and moves what it can.
static kvf_status advance(struct gateway *gateway, uint64_t deadline_ns)
{
    int count = 0;
    CURLMcode code = curl_multi_poll(gateway->multi, NULL, 0, (int)ms_until(deadline_ns), NULL);
    if (atomic_exchange(&gateway->is_interrupted, false)) {
        return FAIL(KVF_CANCELLED, "interrupted");
    }
    code = code == CURLM_OK ? curl_multi_perform(gateway->multi, &count) : code;
    for (CURLMsg *news; (news = curl_multi_info_read(gateway->multi, &count));) {
        bool is_call = news->easy_handle == gateway->call.curl;
        struct transfer *transfer = is_call ? &gateway->call : &gateway->stream;
        transfer->has_ended = true;
        transfer->result = news->data.result;
    }
    return code == CURLM_OK ? KVF_OK : FAIL(KVF_NO_MEMORY, "%s", curl_multi_strerror(code));
}

kvf_status gateway_reject_answer(const char *flaw)
{
    return FAIL(KVF_CORRUPT,
                "its answer is not etcd's (%s): check the URL's scheme and port, and that etcd "
                "is 3.4 or later and has its gRPC gateway on",
                flaw);
}

static kvf_status explain_failure(const struct transfer *transfer)
{
    CURLcode result = transfer->result;
    const char *cause = transfer->detail[0] ? transfer->detail : curl_easy_strerror(result);
    if (result == CURLE_WRITE_ERROR) {
        return transfer->unread.failed ? FAIL_NO_MEMORY() : gateway_reject_answer("too long");
    }
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
        return FAIL(KVF_INVALID,
                    "its certificate is not trusted (%s): give its authority with --etcd-ca, and "
                    "use a host name that it lists",
                    cause);
    }
    // Under TLS 1.3 a refusal of our certificate comes as an alert after the handshake.
    if (result == CURLE_SSL_CERTPROBLEM || result == CURLE_SSL_CONNECT_ERROR ||
        strstr(cause, " alert ")) {
        return FAIL(KVF_INVALID,
                    "TLS failed (%s): check that it serves TLS, and that --etcd-cert and "
                    "--etcd-key give a certificate that it trusts",
                    cause);
    }
    return FAIL(KVF_UNAVAILABLE, "%s: check the URL, and that etcd runs there with a quorum",
                result == CURLE_OK ? "it ended the watch" : cause);
}

// A method that streams wraps each message in "result", and an error in an object.
static kvf_status read_message(const struct transfer *transfer, size_t size_bytes, json_t **message)
{
    const char *text = size_bytes > 0 ? transfer->unread.data : "";
    long code = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &code);
    json_t *whole = json_loadb(text, size_bytes, 0, NULL);
    json_t *result = json_object_get(whole, "result");
    json_t *error = json_object_get(whole, "error");
    const char *refusal =
        json_string_value(json_object_get(json_is_object(error) ? error : whole, "message"));
    result = result ? result : whole;
    kvf_status status = KVF_OK;
    if (refusal) {
        status = FAIL(KVF_IO_ERROR,
                      "it refused with '%.*s': check its health and alarms, and that it asks for "
                      "no user name",
                      QUOTED_BYTES, refusal);
    } else if (code == HTTP_OK && json_is_object(json_object_get(result, "header"))) {
        *message = json_incref(result);
    } else {
        char flaw[2 * QUOTED_BYTES];
        snprintf(flaw, sizeof flaw, "HTTP %ld, '%.*s'", code, (int)MIN(size_bytes, QUOTED_BYTES),
                 text);
        status = gateway_reject_answer(flaw);
    }
    json_decref(whole);
    return status;
}

kvf_status gateway_call(struct gateway *gateway, const char *method, json_t *request,
                        json_t **reply)
{
    struct transfer *call = &gateway->call;
    kvf_status status = begin_transfer(gateway, call, method, request);
    while (status == KVF_OK && !call->has_ended) {
        status = advance(gateway, NO_DEADLINE);
    }
    if (status == KVF_OK) {
        status = call->result == CURLE_OK ? read_message(call, call->unread.size, reply)
                                          : explain_failure(call);
    }
    end_transfer(gateway, call);
    return status;
}

kvf_status gateway_begin_stream(struct gateway *gateway, const char *method, json_t *request)
{
    return begin_transfer(gateway, &gateway->stream, method, request);
}

kvf_status gateway_read_stream(struct gateway *gateway, uint64_t deadline_ns, json_t **message)
{
    struct transfer *stream = &gateway->stream;
    for (;;) {
        const char *text = stream->unread.data;
        const char *line_end = text ? memchr(text, '\n', stream->unread.size) : NULL;
        if (line_end || (stream->has_ended && stream->result == CURLE_OK && stream->unread.size)) {
            size_t size_bytes = line_end ? (size_t)(line_end + 1 - text) : stream->unread.size;
            kvf_status status = read_message(stream, size_bytes, message);
            buffer_drop_front(&stream->unread, size_bytes);
            return status;
        }
        if (stream->has_ended) {
            return explain_failure(stream);
        }
        if (clock_now_ns() >= deadline_ns) {
            return KVF_PENDING;
        }
        TRY(advance(gateway, deadline_ns));
    }
}

kvf_status gateway_pause(struct gateway *gateway, uint32_t duration_ms)
{
    for (uint64_t until_ns = deadline_after_ms(duration_ms); clock_now_ns() < until_ns;) {
        TRY(advance(gateway, until_ns));
    }
    return KVF_OK;
}

void gateway_interrupt(struct gateway *gateway)
{
    gateway->is_interrupted = true;
    curl_multi_wakeup(gateway->multi);
}

void gateway_aim(struct gateway *gateway, const struct endpoint *endpoint, uint32_t timeout_ms)
{
    end_transfer(gateway, &gateway->stream);
    gateway->endpoint = endpoint;
    gateway->timeout_ms = timeout_ms;
}

kvf_status gateway_open(const struct etcd_settings *settings, struct gateway **opened)
{
    struct gateway *gateway = calloc(1, sizeof *gateway);
    if (!gateway) {
        return FAIL_NO_MEMORY();
    }
    gateway->settings = settings;
    gateway->multi = curl_multi_init();
    gateway->headers = curl_slist_append(NULL, "Content-Type: application/json");
    // A member that is cut off from its leader then ends our watch, and does not just fall silent.
    if (!gateway->multi || !gateway->headers ||
        !curl_slist_append(gateway->headers, "Grpc-Metadata-Hasleader: true")) {
        gateway_close(gateway);
        return FAIL_NO_MEMORY();
    }
    *opened = gateway;
    return KVF_OK;
}

void gateway_close(struct gateway *gateway)
{
    if (!gateway) {
        return;
    }
    end_transfer(gateway, &gateway->stream);
    curl_multi_cleanup(gateway->multi);
    curl_slist_free_all(gateway->headers);
    free(gateway);
}
