#include "engine/api/handoff_json.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <event2/util.h>

// The id is text, since some proxies hold every JSON number in a double.
#define ID_FIELD "kvferry_handoff"
#define EARLY_FIELD "kvferry_early"

enum {
    ID_DIGITS = 16,
    MAX_HOST_BYTES = KVF_NODE_BYTES - sizeof ":65535",
};

static uint64_t read_id(struct fields *fields)
{
    const char *text = field_string(fields, ID_FIELD);
    if (text && (strlen(text) != ID_DIGITS || strspn(text, "0123456789abcdef") != ID_DIGITS)) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE, field_name(fields, ID_FIELD).text,
                    "must be %d lower-case hexadecimal digits", ID_DIGITS);
    }
    return text ? strtoull(text, NULL, 16) : 0;
}

static void read_node(struct fields *fields, char *node)
{
    const char *host = field_string(fields, "remote_host");
    int64_t port = field_integer(fields, "remote_port", 0, UINT16_MAX, -1);
    if (!host || port < 0 || strlen(host) > MAX_HOST_BYTES) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE,
                    field_name(fields, host && port < 0 ? "remote_port" : "remote_host").text,
                    "must be as the engine that prefilled gave it");
        return;
    }
    snprintf(node, KVF_NODE_BYTES, "%s:%u", host, (unsigned)port);
}

void handoff_read(json_t *params, struct handoff *handoff, struct problem *problem)
{
    struct fields fields = {.object = params, .path = HANDOFF_FIELD, .problem = problem};
    bool gives = field_bool(&fields, "do_remote_decode", false);
    bool takes = field_bool(&fields, "do_remote_prefill", false) && !gives;
    *handoff = (struct handoff){.id = read_id(&fields)};
    if (takes && handoff->id != 0) {
        read_node(&fields, handoff->node);
        handoff->is_early = field_bool(&fields, EARLY_FIELD, false);
    }
    if (problem->kind == PROBLEM_NONE && (gives || takes)) {
        handoff->role = gives ? HANDOFF_GIVE : HANDOFF_TAKE;
    }
}

// The members that mean nothing to us are there for the proxies that check for them.
json_t *handoff_to_json(const struct handoff *handoff)
{
    bool takes = handoff->role == HANDOFF_TAKE;
    json_t *json = json_pack("{s:b, s:b}", "do_remote_decode", !takes, "do_remote_prefill", takes);
    if (handoff->id != 0) {
        json = with_member(json, ID_FIELD, json_sprintf("%016" PRIx64, handoff->id));
    }
    const char *colon = strrchr(handoff->node, ':');
    if (!takes || handoff->id == 0 || !colon) {
        return json;
    }
    json = with_member(json, "remote_engine_id", json_string("kvferry"));
    json = with_member(json, "remote_block_ids", json_array());
    json = with_member(json, "remote_host",
                       text_to_json(handoff->node, (size_t)(colon - handoff->node)));
    json = with_member(json, "remote_port", json_integer(strtol(colon + 1, NULL, 10)));
    return handoff->is_early ? with_member(json, EARLY_FIELD, json_true()) : json;
}

uint64_t handoff_new_id(void)
{
    uint64_t id = 0;
    evutil_secure_rng_get_bytes(&id, sizeof id);
    return id | 1;
}
