#include "engine/scheduler/sequence.h"

#include <stdlib.h>

#include "base/digest.h"
#include "base/status.h"

// A draft follows an earlier place that ends in the same tokens as the sequence does.
enum {
    SHORTEST_MATCH = 2,
    LONGEST_MATCH = 4,
};

static void *copy_with_room(const void *items, size_t count, size_t room, size_t item_bytes)
{
    void *copy = malloc((count + room + 1) * item_bytes);
    return copy && count > 0 ? memcpy(copy, items, count * item_bytes) : copy;
}

kvf_status sequence_init(struct sequence *sequence, const struct job_params *params,
                         const uint32_t *eos, uint32_t eos_count, uint32_t block_tokens)
{
    uint32_t most_count = params->token_count + params->max_tokens;
    size_t most_blocks = divide_up(most_count, block_tokens);
    *sequence = (struct sequence){
        .sampling = params->sampling,
        .biases = copy_with_room(params->biases, params->bias_count, 0, sizeof *params->biases),
        .bias_count = params->bias_count,
        .stop_tokens =
            copy_with_room(params->stop_tokens, params->stop_token_count, eos_count, sizeof *eos),
        .stop_token_count = params->stop_token_count,
        .prompt_count = params->token_count,
        .least_count = params->token_count + MIN(params->min_tokens, params->max_tokens),
        .most_count = most_count,
        .block_tokens = block_tokens,
        .priority = params->priority,
        .is_handed_over = params->handoff.role == HANDOFF_TAKE,
        .tokens = copy_with_room(params->tokens, params->token_count, params->max_tokens,
                                 sizeof *params->tokens),
        .token_count = params->token_count,
        .awaited_draw = NO_DRAW,
        .gap_token = NO_GAP,
        .blocks = malloc(most_blocks * sizeof *sequence->blocks),
        .keys = malloc((most_blocks + 1) * sizeof *sequence->keys),
        .key_count = 1,
    };
    if (!sequence->biases || !sequence->stop_tokens || !sequence->tokens || !sequence->blocks ||
        !sequence->keys) {
        return FAIL_NO_MEMORY();
    }
    for (uint32_t i = 0; i < eos_count && !params->ignores_eos; i++) {
        sequence->stop_tokens[sequence->stop_token_count++] = eos[i];
    }
    struct hasher hasher = hasher_start("kvferry blocks");
    hasher_add_text(&hasher, params->cache_salt);
    sequence->keys[0] = hasher_finish(&hasher);
    return KVF_OK;
}

void sequence_free(struct sequence *sequence)
{
    free(sequence->biases);
    free(sequence->stop_tokens);
    free(sequence->tokens);
    free(sequence->blocks);
    free(sequence->keys);
}

bool sequence_has_penalties(const struct sequence *sequence)
{
    const struct sampling *sampling = &sequence->sampling;
    return sampling->presence_penalty != 0 || sampling->frequency_penalty != 0 ||
           sampling->repetition_penalty != 1;
}

enum finish sequence_append(struct sequence *sequence, uint32_t token)
{
    sequence->tokens[sequence->token_count++] = token;
    for (uint32_t i = 0; i < sequence->stop_token_count; i++) {
        if (token == sequence->stop_tokens[i]) {
            return FINISH_STOP;
        }
    }
    return sequence->token_count == sequence->most_count ? FINISH_LENGTH : FINISH_NONE;
}

uint32_t sequence_draft(struct sequence *sequence, uint32_t most)
{
    uint32_t *tokens = sequence->tokens;
    uint32_t count = sequence->token_count;
    uint32_t best_end = 0;
    uint32_t best_length = SHORTEST_MATCH - 1;
    for (uint32_t end = count - 1; end > best_length && best_length < LONGEST_MATCH; end--) {
        uint32_t length = 0;
        while (length < MIN(end, LONGEST_MATCH) &&
               tokens[end - 1 - length] == tokens[count - 1 - length]) {
            length++;
        }
        if (length > best_length) {
            best_length = length;
            best_end = end;
        }
    }
    // The last token of an answer is drawn and never computed, so a guess at it gains nothing.
    uint32_t draft_count = best_end > 0 ? MIN(most, sequence->most_count - count - 1) : 0;
    for (uint32_t i = 0; i < draft_count; i++) {
        tokens[count + i] = tokens[best_end + i];
    }
    return draft_count;
}

static const kvf_digest *block_key(struct sequence *sequence, uint32_t index)
{
    for (; sequence->key_count <= index + 1; sequence->key_count++) {
        uint32_t block = sequence->key_count - 1;
        struct hasher hasher = hasher_start_plain();
        hasher_add(&hasher, &sequence->keys[block], sizeof(kvf_digest));
        hasher_add(&hasher, sequence->tokens + block * sequence->block_tokens,
                   sequence->block_tokens * sizeof *sequence->tokens);
        sequence->keys[block + 1] = hasher_finish(&hasher);
    }
    return &sequence->keys[index + 1];
}

// The last token is always computed, for its logits.
static bool may_share(const struct sequence *sequence, uint32_t index)
{
    return (index + 1) * sequence->block_tokens < sequence->token_count;
}

static int32_t find_shared(struct sequence *sequence, const struct block_pool *pool, uint32_t index)
{
    return may_share(sequence, index) ? blocks_find(pool, block_key(sequence, index))
                                      : KVF_NO_BLOCK;
}

bool sequences_go_on_alike(struct sequence *sequence, struct sequence *other)
{
    uint32_t index = sequence->planned_count / sequence->block_tokens;
    return other->planned_count == sequence->planned_count && may_share(sequence, index) &&
           may_share(other, index) &&
           digest_equal(block_key(sequence, index), block_key(other, index));
}

uint32_t sequence_blocks_wanted(struct sequence *sequence, const struct block_pool *pool)
{
    uint32_t wanted = (uint32_t)divide_up(sequence->token_count, sequence->block_tokens);
    int32_t block = KVF_NO_BLOCK;
    for (uint32_t i = 0; (block = find_shared(sequence, pool, i)) != KVF_NO_BLOCK; i++) {
        wanted -= pool->blocks[block].user_count > 0;
    }
    return wanted;
}

bool sequence_is_in_pool(struct sequence *sequence, const struct block_pool *pool)
{
    uint32_t count = 0;
    while (find_shared(sequence, pool, count) != KVF_NO_BLOCK) {
        count++;
    }
    return count > 0 && !may_share(sequence, count);
}

void sequence_share_prefix(struct sequence *sequence, struct block_pool *pool)
{
    bool is_touched = sequence->step_count > 0 || sequence->transfer_count > 0;
    if (is_touched && sequence->planned_count % sequence->block_tokens != 0) {
        return; // a step is writing to the block that would be given up, or a save reading it
    }
    if (sequence->coming.stage != COMING_NONE) {
        return;
    }
    uint32_t first = sequence->planned_count;
    int32_t block = KVF_NO_BLOCK;
    for (uint32_t i = first / sequence->block_tokens;
         (block = find_shared(sequence, pool, i)) != KVF_NO_BLOCK; i++) {
        blocks_share(pool, block);
        if (i < sequence->block_count) {
            blocks_release(pool, sequence->blocks[i]);
        } else {
            sequence->block_count++;
        }
        sequence->blocks[i] = block;
        sequence->planned_count = (i + 1) * sequence->block_tokens;
    }
    if (sequence->token_count == sequence->prompt_count) {
        sequence->cached.device += sequence->planned_count - first;
    }
}

uint32_t sequence_grow(struct sequence *sequence, struct block_pool *pool, uint32_t token_count)
{
    while (sequence->block_count * sequence->block_tokens < token_count && pool->free_count > 0) {
        sequence->blocks[sequence->block_count++] = blocks_take(pool);
    }
    return MIN(token_count, sequence->block_count * sequence->block_tokens);
}

void sequence_publish(struct sequence *sequence, struct block_pool *pool)
{
    uint32_t full = MIN(sequence->planned_count, sequence->token_count) / sequence->block_tokens;
    for (; sequence->published_count < full; sequence->published_count++) {
        uint32_t index = sequence->published_count;
        blocks_publish(pool, sequence->blocks[index], block_key(sequence, index));
    }
}

// From the end, so that a block outlives those that follow it.
void sequence_release(struct sequence *sequence, struct block_pool *pool)
{
    while (sequence->block_count > 0) {
        blocks_release(pool, sequence->blocks[--sequence->block_count]);
    }
    sequence->published_count = 0;
    sequence->planned_count = 0;
    sequence->computed_count = 0;
    sequence->saved_count = 0;
    sequence->coming.stage = COMING_NONE;
}
