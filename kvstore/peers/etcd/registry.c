#include "kvstore/peers/etcd/registry.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <openssl/evp.h>

#include "base/clock.h"
#include "base/status.h"

enum {
    KEY_BYTES = FOLDER_BYTES + ADDRESS_BYTES,
    ENCODED_KEY_BYTES = (KEY_BYTES + 2) / 3 * 4 + 1,
};

// The gateway writes bytes in base64 and 64-bit numbers as strings, and leaves out what is zero.
static json_t *encode_key(const char *key)
{
    unsigned char text[ENCODED_KEY_BYTES];
    EVP_EncodeBlock(text, (const unsigned char *)key, (int)strlen(key));
    return json_string((const char *)text);
}

static json_t *encode_number(int64_t number)
{
    return json_sprintf("%" PRId64, number);
}

static int64_t number_in(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    errno = 0;
    int64_t number = text ? strtoll(text, NULL, 10) : 0;
    return errno == 0 ? number : 0;
}

// Finds the member that a key-value pair stands for. `address` has ADDRESS_BYTES.
static bool decode_address(struct registry *registry, const json_t *pair, char *address)
{
    const json_t *encoded = json_object_get(pair, "key");
    const char *text = json_string_value(encoded);
    size_t text_length = json_string_length(encoded);
    char key[ENCODED_KEY_BYTES];
    int length = 0;
    if (text_length >= 4 && text_length < ENCODED_KEY_BYTES) {
        length =
            EVP_DecodeBlock((unsigned char *)key, (const unsigned char *)text, (int)text_length);
        length -= (text[text_length - 1] == '=') + (text[text_length - 2] == '=');
    }
    int start = (int)strlen(registry->settings->folder);
    if (length <= start || !is_listable(key + start, (size_t)(length - start))) {
        registry->has_met_stray_key = true;
        return false;
    }
    snprintf(address, ADDRESS_BYTES, "%.*s", length - start, key + start);
    return true;
}

// A request for all keys in the folder, with one more field, which it takes over.
static json_t *ask_for_folder(const struct registry *registry, const char *name, json_t *value)
{
    const char *folder = registry->settings->folder;
    char end[FOLDER_BYTES];
    memcpy(end, folder, sizeof end);
    end[strlen(end) - 1]++;
    return json_pack("{so so so}", "key", encode_key(folder), "range_end", encode_key(end), name,
                     value);
}

// `number` gets the field `name` of the reply. Both may be NULL.
static kvf_status call(struct registry *registry, const char *method, json_t *request,
                       const char *name, int64_t *number)
{
    json_t *reply = NULL;
    TRY(gateway_call(registry->gateway, method, request, &reply));
    if (number) {
        *number = number_in(reply, name);
    }
    json_decref(reply);
    return KVF_OK;
}

static json_t *name_lease(const struct registry *registry)
{
    return json_pack("{so}", "ID", encode_number(registry->lease));
}

kvf_status registry_renew(struct registry *registry)
{
    int64_t seconds_left = 0;
    TRY(call(registry, "lease/keepalive", name_lease(registry), "TTL", &seconds_left));
    if (seconds_left <= 0) {
        registry->lease = 0;
        return FAIL(KVF_MISS, "this node's lease has expired");
    }
    return KVF_OK;
}

kvf_status registry_enter(struct registry *registry)
{
    const struct etcd_settings *settings = registry->settings;
    kvf_status status = registry->lease != 0 ? registry_renew(registry) : KVF_MISS;
    if (status == KVF_MISS) {
        json_t *request = json_pack("{so}", "TTL", encode_number(settings->lease_seconds));
        status = call(registry, "lease/grant", request, "ID", &registry->lease);
    }
    TRY(status);
    if (registry->lease == 0) {
        return gateway_reject_answer("a lease has no ID");
    }
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%s%s", settings->folder, settings->own_address);
    json_t *request =
        json_pack("{so so}", "key", encode_key(key), "lease", encode_number(registry->lease));
    return call(registry, "kv/put", request, NULL, NULL);
}

kvf_status registry_leave(struct registry *registry)
{
    return registry->lease != 0 ? call(registry, "lease/revoke", name_lease(registry), NULL, NULL)
                                : KVF_OK;
}

static kvf_status read_members(struct registry *registry, uint32_t grace_ms, int64_t *revision)
{
    json_t *reply = NULL;
    json_t *request = ask_for_folder(registry, "keys_only", json_true());
    TRY(gateway_call(registry->gateway, "kv/range", request, &reply));
    *revision = number_in(json_object_get(reply, "header"), "revision");
    registry->grace_end_ns = deadline_after_ms(roster_is_empty(&registry->roster) ? 0 : grace_ms);
    roster_doubt(&registry->roster, NULL, registry->grace_end_ns);

    const json_t *pairs = json_object_get(reply, "kvs");
    bool has_own_key = false;
    kvf_status status = KVF_OK;
    for (size_t i = 0; status == KVF_OK && i < json_array_size(pairs); i++) {
        char address[ADDRESS_BYTES];
        if (decode_address(registry, json_array_get(pairs, i), address)) {
            has_own_key |= strcmp(address, registry->settings->own_address) == 0;
            status = roster_add(&registry->roster, address);
        }
    }
    json_decref(reply);
    TRY(status);
    return has_own_key ? KVF_OK : FAIL(KVF_MISS, "this node's key has gone");
}

kvf_status registry_watch(struct registry *registry, uint32_t grace_ms, uint32_t timeout_ms)
{
    int64_t revision = 0;
    TRY(read_members(registry, grace_ms, &revision));
    if (revision <= 0 || revision == INT64_MAX) {
        return gateway_reject_answer("a range has no revision");
    }
    json_t *watch = ask_for_folder(registry, "start_revision", encode_number(revision + 1));
    TRY(gateway_begin_stream(registry->gateway, "watch",
                             json_pack("{so}", "create_request", watch)));
    // The first message confirms the watch.
    kvf_status status = registry_follow(registry, deadline_after_ms(timeout_ms));
    if (status == KVF_PENDING) {
        return FAIL(KVF_UNAVAILABLE, "it did not confirm a watch: check that etcd is well, and "
                                     "that no proxy before it holds streamed answers back");
    }
    return status;
}

static bool is_deletion(const json_t *event)
{
    const char *type = json_string_value(json_object_get(event, "type"));
    return type && strcmp(type, "DELETE") == 0;
}

static kvf_status apply_events(struct registry *registry, const json_t *events)
{
    char address[ADDRESS_BYTES];
    size_t index = 0;
    const json_t *event = NULL;
    // Whatever took our key may have taken the others', whose owners will write them again too.
    json_array_foreach(events, index, event) {
        if (is_deletion(event) && decode_address(registry, json_object_get(event, "kv"), address) &&
            strcmp(address, registry->settings->own_address) == 0) {
            return FAIL(KVF_MISS, "this node's key has gone");
        }
    }
    json_array_foreach(events, index, event) {
        if (!decode_address(registry, json_object_get(event, "kv"), address)) {
            continue;
        }
        if (is_deletion(event)) {
            roster_doubt(&registry->roster, address, registry->grace_end_ns);
        } else {
            TRY(roster_add(&registry->roster, address));
        }
    }
    return KVF_OK;
}

kvf_status registry_follow(struct registry *registry, uint64_t deadline_ns)
{
    json_t *message = NULL;
    TRY(gateway_read_stream(registry->gateway, deadline_ns, &message));
    kvf_status status = KVF_OK;
    if (json_is_true(json_object_get(message, "canceled"))) {
        const char *reason = json_string_value(json_object_get(message, "cancel_reason"));
        status = FAIL(KVF_IO_ERROR, "it cancelled the watch (%s): check that we may read %s",
                      reason ? reason : "its history was compacted", registry->settings->folder);
    } else {
        status = apply_events(registry, json_object_get(message, "events"));
    }
    json_decref(message);
    return status;
}
