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
                         const uint32_t *eos, uint32_t eos_count, const struct cache_shape *shape)
{
    uint32_t most_count = params->token_count + params->max_tokens;
    size_t most_blocks = divide_up(most_count, shape->block_tokens);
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
        .shape = shape,
        .table_entries = (uint32_t)most_blocks,
        .priority = params->priority,
        .is_handed_over = params->handoff.role == HANDOFF_TAKE,
        .tokens = copy_with_room(params->tokens, params->token_count, params->max_tokens,
                                 sizeof *params->tokens),
        .token_count = params->token_count,
        .awaited_draw = NO_DRAW,
        .gap_token = NO_GAP,
        .blocks = malloc(shape->table_count * most_blocks * sizeof *sequence->blocks),
        .keys = malloc((most_blocks + 1) * sizeof *sequence->keys),
        .key_count = 1,
        .save_counts =
            calloc(divide_up(most_count, shape->chunk_tokens), sizeof *sequence->save_counts),
    };
    if (!sequence->biases || !sequence->stop_tokens || !sequence->tokens || !sequence->blocks ||
        !sequence->keys || !sequence->save_counts) {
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

void sequence_set_era(struct sequence *sequence, uint64_t era)
{
    ASSERT(sequence->key_count == 1);
    struct hasher hasher = hasher_start_plain();
    hasher_add(&hasher, &sequence->keys[0], sizeof(kvf_digest));
    hasher_add(&hasher, &era, sizeof era);
    sequence->keys[0] = hasher_finish(&hasher);
}

void sequence_free(struct sequence *sequence)
{
    free(sequence->biases);
    free(sequence->stop_tokens);
    free(sequence->tokens);
    free(sequence->blocks);
    free(sequence->keys);
    free(sequence->save_counts);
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

uint32_t sequence_first_saving(const struct sequence *sequence)
{
    uint32_t chunk_tokens = sequence->shape->chunk_tokens;
    for (uint32_t token = 0; sequence->transfer_count > 0 && token < sequence->token_count;
         token += chunk_tokens) {
        if (sequence->save_counts[token / chunk_tokens] > 0) {
            return token;
        }
    }
    return UINT32_MAX;
}
