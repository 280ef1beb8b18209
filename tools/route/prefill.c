#include "tools/route/prefill.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"

struct prefill {
    struct prefill_params params;
    struct tried tried;
    json_t *handoff;

    // The present attempt.
    struct replica *replica;
    struct upstream *upstream;
    struct handoff told; // before its answer; or no role
    struct buffer body;
    int status;
    struct buffer answer;
};

static void end_attempt(struct prefill *prefill)
{
    upstream_close(prefill->upstream);
    prefill->upstream = NULL;
    if (prefill->replica) {
        fleet_give_back(prefill->params.router->prefillers, prefill->replica);
        prefill->replica = NULL;
    }
    buffer_clear(&prefill->answer);
}

// Takes over `handoff`.
static void set_handoff(struct prefill *prefill, json_t *handoff)
{
    json_decref(prefill->handoff);
    prefill->handoff = handoff;
}

// The decode is still told of a hand-off, so that it counts the prompt against its cap.
static void give_up(struct prefill *prefill)
{
    end_attempt(prefill);
    prefill->params.router->prefill_counts[PREFILL_FAILED]++;
    set_handoff(prefill, handoff_to_json(&(struct handoff){.role = HANDOFF_TAKE}));
}

static bool on_head(void *argument, const struct upstream_head *head)
{
    ((struct prefill *)argument)->status = head->status;
    return head->status == HTTP_OK;
}

static enum upstream_flow on_body(void *argument, const char *bytes, size_t size_bytes)
{
    struct prefill *prefill = argument;
    buffer_append(&prefill->answer, bytes, size_bytes);
    bool is_too_long = prefill->answer.size > 4 * prefill->params.router->params->max_body_bytes;
    return prefill->answer.failed || is_too_long ? UPSTREAM_STOP : UPSTREAM_TAKEN;
}

static void on_end(void *argument, enum upstream_end end, const char *why);

static void attempt(struct prefill *prefill)
{
    const struct prefill_params *params = &prefill->params;
    struct router *router = params->router;
    end_attempt(prefill);
    if (prefill->tried.count <= router->params->retry_count) {
        prefill->replica = fleet_take(router->prefillers, params->hashes, &prefill->tried, NULL);
    }
    struct replica *replica = prefill->replica;
    uint64_t id = handoff_new_id();
    bodies_write_prefill(params->bodies, id, &prefill->body);
    struct upstream_request request = *params->request;
    request.body = prefill->body.data;
    request.body_bytes = prefill->body.size;
    request.wants_plain_answer = true;
    prefill->status = 0;
    struct upstream_watcher watcher = {on_head, on_body, on_end, prefill};
    if (!replica || prefill->body.failed ||
        upstream_open(router->transfers, replica->address.text, replica->origin->authority,
                      &request, watcher, &prefill->upstream) != KVF_OK) {
        give_up(prefill);
        return;
    }
    router->retry_count += prefill->tried.count > 1;
    // vLLM has one lease for a whole batch, so a decode that came early would miss the rest.
    bool tells_early = *replica->node && !params->bodies->is_batch;
    prefill->told = (struct handoff){
        .role = tells_early ? HANDOFF_TAKE : HANDOFF_NONE, .id = id, .is_early = true};
    memcpy(prefill->told.node, replica->node, sizeof replica->node);
    set_handoff(prefill, tells_early ? handoff_to_json(&prefill->told) : NULL);
}

// Returns whether the decode must be told anew.
static bool take_answer(struct prefill *prefill)
{
    json_t *answer = NULL;
    read_json_object(prefill->answer.data, prefill->answer.size, &answer);
    json_t *params = json_object_get(answer, HANDOFF_FIELD);
    struct handoff given = {0};
    if (json_is_object(params)) {
        handoff_read(params, &given, &(struct problem){0});
    }
    const struct handoff *told = &prefill->told;
    bool was_right =
        told->role != HANDOFF_NONE && given.id == told->id && strcmp(given.node, told->node) == 0;
    // An engine that ignores our id could not be met early.
    if (given.id != 0) {
        snprintf(prefill->replica->node, sizeof prefill->replica->node, "%s",
                 given.id == told->id ? given.node : "");
    }
    if (json_is_object(params)) {
        end_attempt(prefill);
        prefill->params.router->prefill_counts[was_right ? PREFILL_OVERLAPPED : PREFILL_IN_TURN]++;
        set_handoff(prefill, json_incref(params));
    } else {
        if (log_is_due(&prefill->params.router->complained_ns)) {
            LOG_WARNING("replica %s prefills, but its answer has no " HANDOFF_FIELD,
                        prefill->replica->address.text);
        }
        give_up(prefill);
    }
    json_decref(answer);
    return !was_right;
}

// A request that is itself wrong goes on to the decode, which says so in its own words.
static void on_end(void *argument, enum upstream_end end, const char *why)
{
    struct prefill *prefill = argument;
    int status = prefill->status;
    bool is_refused =
        status >= HTTP_BADREQUEST && status < HTTP_INTERNAL && status != STATUS_TOO_MANY;
    bool has_changed = true;
    if (end == UPSTREAM_COMPLETE) {
        has_changed = take_answer(prefill);
    } else if (is_refused) {
        if (log_is_due(&prefill->params.router->complained_ns)) {
            LOG_WARNING("replica %s refused a prefill with %d", prefill->replica->address.text,
                        status);
        }
        give_up(prefill);
    } else {
        replica_note_end(prefill->replica, end, "a prefill", why);
        prefill->replica->failure_count += end == UPSTREAM_STOPPED;
        attempt(prefill);
    }
    if (has_changed) {
        prefill->params.on_change(prefill->params.context);
    }
}

struct prefill *prefill_start(const struct prefill_params *params)
{
    struct prefill *prefill = calloc(1, sizeof *prefill);
    if (prefill) {
        prefill->params = *params;
        attempt(prefill);
    }
    return prefill;
}

void prefill_close(struct prefill *prefill)
{
    if (prefill) {
        prefill->params.router->prefill_counts[PREFILL_DROPPED] += prefill_is_going(prefill);
        end_attempt(prefill);
        json_decref(prefill->handoff);
        buffer_free(&prefill->body);
        buffer_free(&prefill->answer);
        free(prefill);
    }
}

json_t *prefill_handoff(const struct prefill *prefill)
{
    return prefill->handoff;
}

bool prefill_is_going(const struct prefill *prefill)
{
    return prefill->upstream != NULL;
}

void prefill_leave(struct prefill *prefill, uint32_t replica_id)
{
    if (prefill->replica && prefill->replica->standing.id == replica_id) {
        prefill->replica->failure_count++;
        attempt(prefill);
        prefill->params.on_change(prefill->params.context);
    }
}
