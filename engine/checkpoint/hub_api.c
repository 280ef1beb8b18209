#include "engine/checkpoint/hub_api.h"

#include <string.h>

#include "base/buffer.h"
#include "base/status.h"
#include "base/text.h"

enum {
    MAX_TRIES = 4,
    MAX_LISTING_BYTES = 64 << 20,
};

static struct path escape(struct hub_http *http, const char *text)
{
    char *escaped = curl_easy_escape(http->curl, text, 0);
    struct path path = path_format("%s", escaped ? escaped : "");
    curl_free(escaped);
    return path;
}

static struct path file_route(struct hub_http *http, const struct hub_commit *commit,
                              const char *name)
{
    struct path route = path_format("%s/resolve/%s", http->model, commit->text);
    struct path parts = path_format("%s", name);
    char *rest = NULL;
    for (char *part = strtok_r(parts.text, "/", &rest); part; part = strtok_r(NULL, "/", &rest)) {
        route = path_format("%s/%s", route.text, escape(http, part).text);
    }
    return route;
}

static kvf_status add_to_body(void *context, const void *bytes, size_t size)
{
    struct buffer *body = context;
    if (body->size + size > MAX_LISTING_BYTES) {
        return FAIL(KVF_CORRUPT, "the hub's list of files is over %s",
                    format_size(MAX_LISTING_BYTES).text);
    }
    buffer_append(body, bytes, size);
    return body->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

// Without a `body` it is a HEAD request.
static kvf_status ask(struct hub_http *http, const char *route, uint64_t hurry_ms,
                      struct buffer *body, struct hub_reply *reply)
{
    uint64_t patience_ms = http->settings->metadata_timeout_s * 1000;
    struct hub_request request = {.path = route,
                                  .timeout_ms = hurry_ms ? MIN(hurry_ms, patience_ms) : patience_ms,
                                  .sink = body ? add_to_body : NULL,
                                  .context = body};
    for (unsigned tries = 1;; tries++) {
        kvf_status status = hub_http_send(http, &request, reply);
        if (status != KVF_UNAVAILABLE || hurry_ms || tries == MAX_TRIES) {
            return status;
        }
        hub_http_pause(http, tries);
        if (body) {
            buffer_clear(body);
        }
    }
}

static kvf_status read_listing(const struct hub_http *http, const json_t *model,
                               struct hub_listing *listing)
{
    const char *commit = json_string_value(json_object_get(model, "sha"));
    const json_t *files = json_object_get(model, "siblings");
    if (!commit || !hub_commit_parse(commit, &listing->commit) || !json_is_array(files)) {
        return FAIL(KVF_CORRUPT, "%s did not answer with the commit and files of %s: is it a hub?",
                    http->origin.text, http->model);
    }
    listing->names = json_object();
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name =
            json_string_value(json_object_get(json_array_get(files, i), "rfilename"));
        if (name && json_object_set_new(listing->names, name, json_true()) != 0) {
            return FAIL_NO_MEMORY();
        }
    }
    return KVF_OK;
}

kvf_status hub_list(struct hub_http *http, const char *revision, uint64_t hurry_ms,
                    struct hub_listing *listing)
{
    struct path route =
        path_format("api/models/%s/revision/%s", http->model, escape(http, revision).text);
    struct buffer body = {0};
    struct hub_reply reply;
    kvf_status status = ask(http, route.text, hurry_ms, &body, &reply);
    if (status == KVF_OK) {
        json_t *model = json_loadb(body.data, body.size, JSON_DECODE_INT_AS_REAL, NULL);
        status = read_listing(http, model, listing);
        json_decref(model);
    }
    buffer_free(&body);
    return status;
}

kvf_status hub_describe(struct hub_http *http, const struct hub_commit *commit,
                        struct hub_file *file)
{
    struct hub_reply reply;
    TRY(ask(http, file_route(http, commit, file->name).text, 0, NULL, &reply));
    char *hash = reply.linked_etag[0] ? reply.linked_etag : reply.etag;
    hash += strspn(hash, "W/\"");
    hash[strcspn(hash, "\"")] = '\0';
    if (!is_hex(hash, SHA256_DIGITS) && !is_hex(hash, SHA1_DIGITS)) {
        return FAIL(KVF_CORRUPT, "%s gives no hash to check %s against: its ETag is '%s'",
                    http->origin.text, file->name, hash);
    }
    memcpy(file->hash, hash, strlen(hash) + 1);
    const char *size = reply.linked_size[0] ? reply.linked_size : reply.length;
    if (parse_count(size, &file->size_bytes) != KVF_OK) {
        return FAIL(KVF_CORRUPT, "%s gives no size for %s", http->origin.text, file->name);
    }
    return KVF_OK;
}

kvf_status hub_read(struct hub_http *http, const struct hub_commit *commit, const char *name,
                    uint64_t offset, hub_sink sink, void *context)
{
    struct path route = file_route(http, commit, name);
    struct hub_request request = {route.text, .offset = offset, .sink = sink, .context = context};
    struct hub_reply reply;
    return hub_http_send(http, &request, &reply);
}
