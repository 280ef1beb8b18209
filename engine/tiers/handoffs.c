#include "engine/tiers/handoffs.h"

#include <string.h>

#include "base/log.h"

static kvf_handoff *start(const struct handoffs *handoffs, const struct handoff *asked,
                          kvf_prompt *prompt)
{
    kvf_handoff_params params = KVF_INIT(kvf_handoff_params, .id = asked->id, .prompt = prompt,
                                         .timeout_ms = handoffs->timeout_ms, .node = asked->node,
                                         .flags = (asked->is_early ? KVF_HANDOFF_EARLY : 0) |
                                                  (asked->cannot_wait ? KVF_HANDOFF_NO_WAIT : 0));
    kvf_handoff *handoff = NULL;
    if (prompt && asked->id != 0) {
        (asked->role == HANDOFF_GIVE ? kvf_give : kvf_take)(handoffs->own->client, &params,
                                                            &handoff);
    }
    return handoff;
}

static void hold(struct handoffs *handoffs, struct handoff_entry *entry)
{
    entry->sequence->is_held = true;
    LIST_INSERT_HEAD(&handoffs->held, entry, held_link);
}

static void let_go(struct handoff_entry *entry)
{
    if (entry->sequence->is_held) {
        entry->sequence->is_held = false;
        LIST_REMOVE(entry, held_link);
    }
}

static void drop_handoff(struct handoff_entry *entry)
{
    kvf_handoff_free(entry->handoff);
    entry->handoff = NULL;
}

void handoff_begin(struct handoffs *handoffs, struct handoff_entry *entry,
                   struct sequence *sequence, kvf_prompt *prompt, bool declines)
{
    entry->sequence = sequence;
    entry->handoff = start(handoffs, &entry->asked, prompt);
    if (declines) {
        drop_handoff(entry);
    }
    if (entry->handoff) {
        hold(handoffs, entry);
    }
}

// KVF_MISS says that the taker needs no lease.
static void note_lease(struct handoffs *handoffs, struct handoff_entry *entry, kvf_status status,
                       const kvf_handoff_state *state)
{
    entry->has_lease = status == KVF_OK;
    handoffs->counts[entry->has_lease ? HANDOFF_GIVEN : HANDOFF_NOT_GIVEN]++;
    if (*state->node) {
        memcpy(handoffs->node, state->node, sizeof handoffs->node);
    }
    entry->is_met = status == KVF_OK || (status == KVF_MISS && *handoffs->node);
    if (status != KVF_OK && status != KVF_MISS && log_is_due(&handoffs->complained_ns)) {
        LOG_WARNING("prefilling without a lease, since %s; /metrics counts these",
                    kvf_last_error());
    }
}

// A sequence with gaps loads once, when all has come: what it needs depends on where that ends.
bool handoffs_poll(struct handoffs *handoffs)
{
    bool has_news = false;
    for (struct handoff_entry *entry = LIST_FIRST(&handoffs->held), *next; entry; entry = next) {
        next = LIST_NEXT(entry, held_link);
        kvf_handoff_state state = {.size = sizeof state};
        kvf_status status = kvf_handoff_poll(entry->handoff, &state);
        if (status == KVF_PENDING &&
            (state.tokens == entry->planned_tokens || sequence_has_gaps(entry->sequence))) {
            continue;
        }
        if (entry->asked.role == HANDOFF_GIVE) {
            note_lease(handoffs, entry, status, &state);
        }
        let_go(entry);
        has_news = true;
    }
    return has_news;
}

struct take_plan handoff_plan_restore(struct handoff_entry *entry)
{
    if (entry->asked.role != HANDOFF_TAKE) {
        return (struct take_plan){0};
    }
    kvf_handoff_state state = {.size = sizeof state};
    kvf_status status = entry->handoff ? kvf_handoff_poll(entry->handoff, &state) : KVF_MISS;
    entry->planned_tokens = state.tokens;
    return (struct take_plan){
        .is_taken = true,
        .is_local = status == KVF_OK || status == KVF_PENDING,
        .is_last = status != KVF_PENDING,
        .is_pulling = status == KVF_PENDING && strcmp(state.node, entry->asked.node) != 0,
        .peer_tokens = state.peer_tokens - MIN(state.peer_tokens, entry->sequence->cached.peer),
    };
}

static const char *explain_loss(struct handoff_entry *entry)
{
    if (!entry->handoff) {
        return "the request names no lease";
    }
    kvf_status status = kvf_handoff_poll(entry->handoff, NULL);
    return status == KVF_OK || status == KVF_PENDING ? "its KV did not load" : kvf_last_error();
}

void handoff_end_restore(struct handoffs *handoffs, struct handoff_entry *entry,
                         struct take_plan plan, bool has_failed, struct restored *restored)
{
    const struct sequence *sequence = entry->sequence;
    uint32_t end = MAX(restored->end_token, sequence->planned_count);
    uint32_t from_ram = end - sequence->planned_count - restored->peer_count - restored->disk_count;
    uint32_t unannounced = plan.is_pulling ? end - MIN(end, entry->planned_tokens) : 0;
    restored->peer_count += MIN(plan.peer_tokens + unannounced, from_ram);
    if (sequence->state == SEQUENCE_ENDED) {
        return;
    }
    restored->expects_more = !plan.is_last && !has_failed && end + 1 < sequence->token_count;
    if (restored->expects_more) {
        hold(handoffs, entry);
        return;
    }
    bool is_lost = sequence->token_count - end > sequence->shape->block_tokens;
    handoffs->counts[is_lost ? HANDOFF_LOST : HANDOFF_TAKEN]++;
    if (is_lost && log_is_due(&handoffs->complained_ns)) {
        LOG_WARNING("computing %u tokens of a hand-off, since %s; /metrics counts these",
                    sequence->token_count - end, explain_loss(entry));
    }
    drop_handoff(entry);
    entry->asked.role = HANDOFF_NONE;
}

void handoff_end(struct handoff_entry *entry)
{
    if (entry->handoff) {
        let_go(entry);
        if (!sequence_has_only_prompt(entry->sequence)) {
            kvf_handoff_finish(entry->handoff);
        }
        drop_handoff(entry);
    }
}

// Any prompt will do for a take that is given up at once.
void handoffs_decline(const struct handoffs *handoffs, const struct handoff *handoff)
{
    kvf_prompt *prompt = NULL;
    if (rank_pages_extend(handoffs->own, &prompt, NULL, &(uint32_t){0}, 1) == KVF_OK) {
        kvf_handoff_free(start(handoffs, handoff, prompt));
    }
    kvf_prompt_free(prompt);
}
