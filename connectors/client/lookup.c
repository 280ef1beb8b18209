// A lookup takes one round trip for the full chunks, and a second if tails could lengthen the hit.
#include <string.h>

#include "base/clock.h"
#include "base/params.h"
#include "base/status.h"
#include "connectors/client/client.h"
#include "connectors/client/match.h"
#include "connectors/identity/prompt.h"

struct answer {
    struct buffer body;
    struct lookup_reply counts;
    const struct tail_place *tails;
    const struct chunk_state *states;
};

struct lookup {
    kvf_client *client;
    kvf_prompt *prompt;
    uint64_t deadline_ns;
    bool is_local;
    struct matcher matcher;
    struct buffer request;
    struct answer chain;
    uint32_t matched_chunks; // complete in every group with full attention
    struct buffer tail_ends;
    struct answer tails;
    bool saw_shards;
};

static kvf_status ask(struct lookup *lookup, struct answer *answer)
{
    TRY(client_call(lookup->client, MESSAGE_LOOKUP, &lookup->request, lookup->deadline_ns,
                    &answer->body));
    struct message reply = {.rest = answer->body.data, .rest_bytes = answer->body.size};
    const struct lookup_reply *counts = MESSAGE_TAKE(&reply, struct lookup_reply, 1);
    if (counts) {
        answer->counts = *counts;
        answer->tails = MESSAGE_TAKE(&reply, struct tail_place, counts->tail_count);
        answer->states = MESSAGE_TAKE(&reply, struct chunk_state, counts->state_count);
    }
    const struct lookup_request *request = lookup->request.data;
    if (!answer->tails || !answer->states || answer->counts.state_count > request->key_count) {
        return FAIL(KVF_IO_ERROR, "the store's reply is malformed");
    }
    for (uint32_t i = 0; i < answer->counts.state_count; i++) {
        lookup->saw_shards |= answer->states[i].has_shards != 0;
    }
    return KVF_OK;
}

static void add_anchor(struct lookup *lookup, uint32_t end_token)
{
    uint16_t anchor = prompt_anchor(lookup->prompt, end_token);
    BUFFER_PUSH(&lookup->request, anchor);
}

static kvf_status match_full_chunks(struct lookup *lookup)
{
    const kvf_namespace *space = lookup->prompt->space;
    uint32_t chunk_tokens = space->shape.chunk_tokens;
    uint32_t count = (uint32_t)MIN(kvf_prompt_length(lookup->prompt) / chunk_tokens,
                                   divide_up(lookup->matcher.most_tokens, chunk_tokens));
    const kvf_digest *keys = prompt_chain(lookup->prompt, count);
    if (!keys) {
        return FAIL_NO_MEMORY();
    }
    // With other kinds of layer, the best place to stop may lie before the last full chunk.
    uint16_t full_groups = space->groups_with[KVF_ATTENTION_FULL];
    bool is_all_full = full_groups == (1U << space->shape.group_count) - 1;
    struct lookup_request request = {count + 1, full_groups,
                                     is_all_full ? TAILS_OF_LAST : TAILS_OF_ALL, lookup->is_local};
    BUFFER_PUSH(&lookup->request, request);
    buffer_append(&lookup->request, keys, request.key_count * sizeof *keys);
    for (uint32_t i = 0; i <= count; i++) {
        add_anchor(lookup, i * chunk_tokens);
    }
    TRY(ask(lookup, &lookup->chain));

    const struct chunk_state *chain = lookup->chain.states + 1; // past the root
    while (lookup->matched_chunks + 1 < lookup->chain.counts.state_count &&
           (chain[lookup->matched_chunks].covered & full_groups) == full_groups) {
        lookup->matched_chunks++;
    }
    lookup->matcher.chain = chain;
    for (uint32_t end = lookup->matched_chunks; end > 0 && lookup->matcher.best.tokens == 0;
         end--) {
        matcher_offer(&lookup->matcher, end * chunk_tokens, chain[end - 1]);
    }
    return KVF_OK;
}

static kvf_status list_tail_keys(struct lookup *lookup)
{
    uint32_t chunk_tokens = lookup->prompt->space->shape.chunk_tokens;
    for (uint32_t i = 0; i < lookup->chain.counts.tail_count; i++) {
        struct tail_place place = lookup->chain.tails[i];
        uint32_t end_token = place.parent * chunk_tokens + place.token_count;
        if (place.parent <= lookup->matched_chunks && place.token_count < chunk_tokens &&
            place.token_count > 0 && end_token <= kvf_prompt_length(lookup->prompt) &&
            matcher_reach(&lookup->matcher, end_token) > lookup->matcher.best.tokens) {
            kvf_digest key;
            TRY(kvf_prompt_key(lookup->prompt, end_token, &key));
            BUFFER_PUSH(&lookup->request, key);
            BUFFER_PUSH(&lookup->tail_ends, end_token);
        }
    }
    return lookup->request.failed || lookup->tail_ends.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status match_tails(struct lookup *lookup)
{
    lookup->request.size = sizeof(struct lookup_request);
    TRY(list_tail_keys(lookup));
    const uint32_t *ends = lookup->tail_ends.data;
    if (!ends) {
        return KVF_OK;
    }
    struct lookup_request request = {(uint32_t)BUFFER_COUNT(lookup->tail_ends, uint32_t), 0,
                                     TAILS_NONE, lookup->is_local};
    memcpy(lookup->request.data, &request, sizeof request);
    for (uint32_t i = 0; i < request.key_count; i++) {
        add_anchor(lookup, ends[i]);
    }
    TRY(ask(lookup, &lookup->tails));
    for (uint32_t i = 0; i < lookup->tails.counts.state_count; i++) {
        matcher_offer(&lookup->matcher, ends[i], lookup->tails.states[i]);
    }
    return KVF_OK;
}

static kvf_status run_lookup(struct lookup *lookup)
{
    TRY(match_full_chunks(lookup));
    // A prompt of keys has no tails, though prompts of tokens may have left some under its root.
    TRY(lookup->prompt->is_foreign ? KVF_OK : match_tails(lookup));
    kvf_match *best = &lookup->matcher.best;
    best->fetch_ms = matcher_fetch_ms(&lookup->matcher, &lookup->chain.counts);
    bool could_be_longer =
        lookup->matcher.most_tokens - best->tokens >= lookup->matcher.token_multiple;
    best->peers_unasked = could_be_longer && (lookup->chain.counts.peers_unasked ||
                                              lookup->tails.counts.peers_unasked);
    struct lookup_outcome outcome = {lookup->matcher.most_tokens, best->tokens, lookup->saw_shards};
    if (!best->peers_unasked) { // or the lookup that follows is the one to count
        client_tell(lookup->client, MESSAGE_OUTCOME, &outcome, sizeof outcome);
    }
    prompt_note_end(lookup->prompt, best->stored_tokens);
    return best->tokens > 0 ? KVF_OK : FAIL(KVF_MISS, "the store holds no prefix of the prompt");
}

static uint32_t least_common_multiple(uint32_t multiple, uint32_t block_tokens)
{
    uint64_t common = multiple;
    while (common % block_tokens != 0) {
        common += multiple;
    }
    return (uint32_t)MIN(common, UINT32_MAX);
}

kvf_status kvf_lookup(kvf_client *client, kvf_prompt *prompt, const kvf_lookup_params *params,
                      kvf_match *match)
{
    TRY(params_clear(match, "match"));
    kvf_lookup_params own = {0};
    TRY(params ? PARAMS_READ(&own, params) : KVF_OK);
    if (!client || !prompt) {
        return FAIL(KVF_INVALID, "the %s is NULL", client ? "prompt" : "client");
    }
    TRY(params_check_flags(own.flags, KVF_LOOKUP_LOCAL));
    uint32_t length = kvf_prompt_length(prompt);
    struct lookup lookup = {
        .client = client,
        .prompt = prompt,
        .deadline_ns =
            deadline_after_ms(own.timeout_ms ? own.timeout_ms : DEFAULT_LOOKUP_TIMEOUT_MS),
        .is_local = own.flags & KVF_LOOKUP_LOCAL,
        .matcher.space = prompt->space,
        .matcher.most_tokens = length - MIN(length, own.spare_tokens),
        .matcher.token_multiple = least_common_multiple(MAX(own.token_multiple, 1),
                                                        MAX(prompt->space->opaque_block_tokens, 1)),
    };
    kvf_status status = run_lookup(&lookup);
    if (status == KVF_OK || status == KVF_MISS) {
        params_write(match, &lookup.matcher.best, sizeof lookup.matcher.best);
    }
    buffer_free(&lookup.request);
    buffer_free(&lookup.chain.body);
    buffer_free(&lookup.tail_ends);
    buffer_free(&lookup.tails.body);
    return status;
}
