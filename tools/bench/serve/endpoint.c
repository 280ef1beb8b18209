#include "tools/bench/serve/endpoint.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "base/status.h"
#include "tools/bench/serve/stream.h"

enum {
    MAX_KEPT_BYTES = 16 << 20
};

size_t keep_body(char *bytes, size_t one, size_t size, void *buffer)
{
    struct buffer *body = buffer;
    buffer_append(body, bytes, size);
    return body->size > MAX_KEPT_BYTES ? 0 : one * size;
}

CURL *endpoint_make_handle(const struct endpoint *endpoint, const char *route)
{
    CURL *curl = curl_easy_init();
    if (curl) {
        curl_easy_setopt(curl, CURLOPT_URL, path_format("%s/%s", endpoint->base.text, route).text);
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, endpoint->headers);
        curl_easy_setopt(curl, CURLOPT_USERAGENT, "kvferry/" KVF_VERSION);
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)endpoint->timeout_s);
    }
    return curl;
}

kvf_status endpoint_explain(const struct endpoint *endpoint, CURLcode result)
{
    if (result == CURLE_OPERATION_TIMEDOUT) {
        return FAIL(KVF_TIMEOUT, "no whole answer within the --timeout of %" PRIu64 " s",
                    endpoint->timeout_s);
    }
    return FAIL(KVF_UNAVAILABLE, "%s", curl_easy_strerror(result));
}

static kvf_status get_models(const struct endpoint *endpoint, struct buffer *body)
{
    CURL *curl = endpoint_make_handle(endpoint, "models");
    if (!curl) {
        return FAIL_NO_MEMORY();
    }
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, body);
    CURLcode result = curl_easy_perform(curl);
    long code = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    curl_easy_cleanup(curl);
    if (result != CURLE_OK) {
        return endpoint_explain(endpoint, result);
    }
    return code == HTTP_STATUS_OK ? KVF_OK : explain_http_error(code, body);
}

static kvf_status find_model(struct endpoint *endpoint)
{
    struct buffer body = {0};
    kvf_status status = get_models(endpoint, &body);
    json_t *list = json_loadb(body.data, body.size, JSON_DECODE_INT_AS_REAL, NULL);
    const char *id = NULL;
    if (status != KVF_OK) {
        set_last_error("cannot get %s/models: %s", endpoint->base.text, kvf_last_error());
    } else if (json_unpack(list, "{s[{ss}]}", "data", "id", &id) == 0) {
        endpoint->model = path_format("%s", id);
    } else {
        status =
            FAIL(KVF_MISS, "%s/models lists no model: name one with --model", endpoint->base.text);
    }
    json_decref(list);
    buffer_free(&body);
    return status;
}

static kvf_status set_base(struct endpoint *endpoint, const char *url)
{
    size_t length = strlen(url);
    while (length > 0 && url[length - 1] == '/') {
        length--;
    }
    bool is_http = strncmp(url, "http://", strlen("http://")) == 0 ||
                   strncmp(url, "https://", strlen("https://")) == 0;
    if (!is_http || length <= strlen("https:")) {
        return FAIL(KVF_INVALID, "--url must start with http:// or https://, and a host");
    }
    bool has_version = strncmp(url + length - strlen("/v1"), "/v1", strlen("/v1")) == 0;
    endpoint->base = path_format("%.*s%s", (int)length, url, has_version ? "" : "/v1");
    return KVF_OK;
}

static kvf_status add_header(struct endpoint *endpoint, const char *line)
{
    struct curl_slist *headers = curl_slist_append(endpoint->headers, line);
    if (!headers) {
        return FAIL_NO_MEMORY();
    }
    endpoint->headers = headers;
    return KVF_OK;
}

static kvf_status add_key(struct endpoint *endpoint, const char *api_key)
{
    struct path line = path_format("Authorization: Bearer %s", api_key);
    bool is_fit = line.text[0] != '\0';
    for (const char *letter = api_key; *letter; letter++) {
        is_fit = is_fit && !iscntrl((unsigned char)*letter);
    }
    return is_fit ? add_header(endpoint, line.text)
                  : FAIL(KVF_INVALID, "--api-key is too long, or has a control character");
}

kvf_status endpoint_open(struct endpoint *endpoint, const char *url, const char *api_key,
                         const char *model, uint64_t timeout_s)
{
    *endpoint =
        (struct endpoint){.model = path_format("%s", model ? model : ""), .timeout_s = timeout_s};
    TRY(set_base(endpoint, url));
    TRY(add_header(endpoint, "Content-Type: application/json"));
    // Waiting for a "100 Continue" before a long prompt would count as time to the first token.
    TRY(add_header(endpoint, "Expect:"));
    TRY(api_key ? add_key(endpoint, api_key) : KVF_OK);
    return model ? KVF_OK : find_model(endpoint);
}

void endpoint_close(struct endpoint *endpoint)
{
    curl_slist_free_all(endpoint->headers);
    endpoint->headers = NULL;
}
