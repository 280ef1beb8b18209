#include "engine/model/draws.h"

#include "kernels/model/noise.h"

static struct logit_change *change_of(struct change_list *list, uint32_t token,
                                      struct logit_change *spare)
{
    if (list->places[token] == 0) {
        struct logit_change change = {token, 1, 0};
        BUFFER_PUSH(&list->changes, change);
        if (list->changes.failed) {
            return spare;
        }
        list->places[token] = (uint32_t)BUFFER_COUNT(list->changes, change);
    }
    return (struct logit_change *)list->changes.data + list->places[token] - 1;
}

static void add_changes(const struct sequence *sequence, uint32_t position,
                        struct change_list *list)
{
    const struct sampling *sampling = &sequence->sampling;
    struct logit_change spare = {0};
    for (uint32_t i = sequence->prompt_count; i < position && sequence_has_penalties(sequence);
         i++) {
        bool is_new = list->places[sequence->tokens[i]] == 0;
        struct logit_change *change = change_of(list, sequence->tokens[i], &spare);
        change->divisor = sampling->repetition_penalty;
        change->bias -= sampling->frequency_penalty + (is_new ? sampling->presence_penalty : 0);
    }
    for (uint32_t i = 0; i < sequence->prompt_count && sampling->repetition_penalty != 1; i++) {
        change_of(list, sequence->tokens[i], &spare)->divisor = sampling->repetition_penalty;
    }
    for (uint32_t i = 0; i < sequence->bias_count; i++) {
        change_of(list, sequence->biases[i].token, &spare)->bias += sequence->biases[i].bias;
    }
    for (uint32_t i = 0; i < sequence->stop_token_count && position < sequence->least_count; i++) {
        change_of(list, sequence->stop_tokens[i], &spare)->bias = -INFINITY;
    }
}

struct draw draw_for(const struct sequence *sequence, uint32_t position, struct change_list *list)
{
    uint32_t first = (uint32_t)BUFFER_COUNT(list->changes, struct logit_change);
    add_changes(sequence, position, list);
    uint32_t end = (uint32_t)BUFFER_COUNT(list->changes, struct logit_change);
    const struct logit_change *changes = list->changes.data;
    for (uint32_t i = first; i < end; i++) {
        list->places[changes[i].token] = 0;
    }
    const struct sampling *sampling = &sequence->sampling;
    return (struct draw){
        .seed = noise_bits(sampling->seed, position - sequence->prompt_count),
        .temperature = sampling->temperature,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .top_k = sampling->top_k,
        .first_change = first,
        .change_count = end - first,
        .wants_logprob = sampling->wants_logprobs,
        .top_count = sampling->wants_logprobs ? sampling->top_count : 0,
    };
}
