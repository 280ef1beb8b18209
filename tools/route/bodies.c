#include "tools/route/bodies.h"

// A prefill is asked for one token, in one piece.
static const char *const decode_only[] = {
    HANDOFF_FIELD, "best_of", "max_completion_tokens", "max_tokens", "min_tokens",
    "n",           "stream",  "stream_options",
};

static bool has_own_handoff(json_t *request)
{
    json_t *params = json_object_get(request, HANDOFF_FIELD);
    struct handoff handoff;
    struct problem problem = {0};
    if (!json_is_object(params)) {
        return params && !json_is_null(params);
    }
    handoff_read(params, &handoff, &problem);
    return handoff.role != HANDOFF_NONE || problem.kind != PROBLEM_NONE;
}

bool bodies_prepare(struct bodies *bodies, json_t *request)
{
    if (has_own_handoff(request)) {
        return false;
    }
    const json_t *second_prompt = json_array_get(json_object_get(request, "prompt"), 1);
    bodies->is_batch = json_is_string(second_prompt) || json_is_array(second_prompt);
    bodies->own = json_object();
    for (size_t i = 0; i < COUNT_OF(decode_only); i++) {
        json_t *value = json_object_get(request, decode_only[i]);
        if (value) {
            bodies->own = with_member(bodies->own, decode_only[i], json_incref(value));
            json_object_del(request, decode_only[i]);
        }
    }
    write_json_exactly(json_incref(request), &bodies->common);
    return bodies->own && !bodies->common.failed && json_object_size(request) > 0;
}

void bodies_free(struct bodies *bodies)
{
    buffer_free(&bodies->common);
    json_decref(bodies->own);
}

// Takes over `members` and `handoff`. The client's other kv_transfer_params stay.
static void write_body(const struct bodies *bodies, json_t *members, json_t *handoff,
                       struct buffer *out)
{
    json_object_update_missing(handoff, json_object_get(bodies->own, HANDOFF_FIELD));
    buffer_clear(out);
    write_json_exactly(with_member(members, HANDOFF_FIELD, handoff), out);
    if (!out->failed) {
        ((char *)out->data)[out->size - 1] = ','; // in place of its '}', and of the other's '{'
        buffer_append(out, (const char *)bodies->common.data + 1, bodies->common.size - 1);
    }
}

void bodies_write_prefill(const struct bodies *bodies, uint64_t handoff_id, struct buffer *out)
{
    json_t *handoff = handoff_to_json(&(struct handoff){.role = HANDOFF_GIVE, .id = handoff_id});
    write_body(bodies, json_pack("{s:i, s:b}", "max_tokens", 1, "stream", false), handoff, out);
}

void bodies_write_decode(const struct bodies *bodies, json_t *handoff, struct buffer *out)
{
    write_body(bodies, json_copy(bodies->own), handoff, out);
}
