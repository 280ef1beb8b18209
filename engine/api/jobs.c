#include "engine/api/jobs.h"

#include <event2/util.h>

#include "engine/api/handoff_json.h"
#include "kernels/model/noise.h"

void jobs_prepare(struct request *request)
{
    if (!request->has_seed) {
        evutil_secure_rng_get_bytes(&request->sampling.seed, sizeof request->sampling.seed);
    }
    if (request->handoff.role == HANDOFF_GIVE && request->handoff.id == 0) {
        request->handoff.id = handoff_new_id();
    }
}

// All answers to a prompt take it, and the first gives it. The later prompts of a batch would wait
// for the room that the first holds, which nobody can take before they have ended.
static struct handoff handoff_of(const struct request *request, uint32_t choice)
{
    struct handoff handoff = request->handoff;
    handoff.id += handoff.id != 0 ? choice / request->n : 0;
    handoff.cannot_wait = choice >= request->n;
    return handoff.role == HANDOFF_GIVE && choice % request->n != 0 ? (struct handoff){0} : handoff;
}

struct job_params job_for_choice(const struct request *request, uint32_t choice)
{
    const struct prompt *prompt = &request->prompts[choice / request->n];
    struct job_params params = {
        .tokens = prompt->tokens.data,
        .token_count = (uint32_t)BUFFER_COUNT(prompt->tokens, uint32_t),
        .max_tokens = prompt->max_tokens,
        .min_tokens = request->min_tokens,
        .sampling = request->sampling,
        .biases = request->biases.data,
        .bias_count = (uint32_t)BUFFER_COUNT(request->biases, struct token_bias),
        .stop_tokens = request->stop_tokens.data,
        .stop_token_count = (uint32_t)BUFFER_COUNT(request->stop_tokens, uint32_t),
        .ignores_eos = request->ignores_eos,
        .priority = request->priority,
        .cache_salt = request->cache_salt,
        .handoff = handoff_of(request, choice),
    };
    params.sampling.seed = noise_bits(request->sampling.seed, choice);
    return params;
}

void jobs_decline(struct engine *engine, const struct request *request)
{
    struct handoff handoff = request->handoff;
    if (handoff.role == HANDOFF_TAKE && handoff.id != 0) {
        for (size_t i = 0; i < request->handoff_count; i++, handoff.id++) {
            engine_decline(engine, &handoff);
        }
    }
}
