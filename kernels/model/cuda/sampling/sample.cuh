// The second half of sampling, with a block for each draw: it puts the slices' surveys together.
// The draws' settings lie in device memory, so the same two launches serve for any of them.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_SAMPLE_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_SAMPLE_CUH

#include "kernels/model/cuda/device.cuh"
#include "kernels/model/cuda/sampling/filter.cuh"
#include "kernels/model/cuda/sampling/survey.cuh"

namespace model
{

constexpr uint32_t DRAW_THREADS = MAX_BLOCK_THREADS;
static_assert(VOCABULARY_SLICES == WARP_THREADS, "each warp reads every survey, one to a lane");
static_assert(VOCABULARY_SLICES * MAX_TOP_LOGPROBS <= DRAW_THREADS);

struct DrawMemory {
    Tally tally;
    Selection selection;
    Rank candidates[VOCABULARY_SLICES * MAX_TOP_LOGPROBS];
};

// Turns the model's logits into log-probabilities.
struct Normaliser {
    float top;
    float log_mass;

    // The whole warp calls this, each lane with its slice.
    __device__ explicit Normaliser(const SliceSurvey &survey)
    {
        float own_top = score_of(survey.likeliest[0]);
        top = across_lanes<Largest>(own_top);
        log_mass = logf(across_lanes<Sum>(survey.mass * expf(below_top(own_top, top))));
    }

    __device__ float logprob(float logit) const
    {
        return below_top(logit, top) - log_mass;
    }
};

// A thread takes one of the slices' likeliest tokens, and its place is how many others beat it.
__device__ inline void list_likeliest(const SliceSurvey &survey, uint32_t top_count,
                                      const Normaliser &normaliser, Rank *candidates, drawn &result)
{
    Rank own = NO_RANK;
    if (warp_index() < top_count) {
        own = candidates[threadIdx.x] = survey.likeliest[warp_index()];
    }
    __syncthreads(); // the candidates are there
    if (own == NO_RANK) {
        return;
    }
    uint32_t place = 0;
    for (uint32_t i = 0; i < top_count * VOCABULARY_SLICES; i++) {
        place += candidates[i] > own;
    }
    if (place < top_count) {
        result.top_tokens[place] = token_of(own);
        result.top_logprobs[place] = normaliser.logprob(score_of(own));
    }
}

static __global__ __launch_bounds__(DRAW_THREADS) void finish_draws(const Sampling sampling)
{
    DrawMemory &memory = shared_memory<DrawMemory>();
    const draw wish = sampling.draws[blockIdx.x];
    const SliceSurvey &survey = sampling.surveys[blockIdx.x * VOCABULARY_SLICES + lane_index()];
    uint32_t count = sampling.vocabulary_size;
    size_t row = size_t{blockIdx.x} * count;
    Rank best = across_lanes<Largest>(survey.best);
    uint32_t token = token_of(best);
    if (sampling.has_filter(wish)) {
        const float *scores = sampling.scores + row;
        float floor = sampling.has_top_k(wish)
                          ? memory.selection.score_at(scores, count, wish.top_k)
                          : -INFINITY;
        token = Filter{wish, scores, count, score_of(best), memory.tally}.winner(floor);
    }

    drawn &result = sampling.results[blockIdx.x];
    float logprob = 0;
    if (wish.wants_logprob) {
        const Normaliser normaliser(survey);
        logprob = normaliser.logprob(tidy(sampling.logits[row + token]));
        list_likeliest(survey, wish.top_count, normaliser, memory.candidates, result);
    }
    if (threadIdx.x == 0) {
        result.token = token;
        result.logprob = logprob;
    }
}

inline kvf_status open_sampling(device *gpu)
{
    size_t draws = gpu->params.max_draws;
    STATUS_TRY(allocate(gpu, draws * gpu->params.vocabulary_size * sizeof(float), &gpu->scores));
    return allocate(gpu, draws * VOCABULARY_SLICES * sizeof(SliceSurvey), &gpu->surveys);
}

inline void sample(device *gpu, const float *logits, const draw *draws, uint32_t count,
                   const logit_change *changes, drawn *results)
{
    if (count > gpu->params.max_draws) {
        keep_failure(gpu, kv::refuse(KVF_INVALID, "more draws were asked for than max_draws"));
        return;
    }
    Sampling sampling = {
        logits, draws, changes, gpu->scores, gpu->surveys, results, gpu->params.vocabulary_size};
    launch(gpu, "survey_slices", survey_slices,
           {dim3(count, VOCABULARY_SLICES), SURVEY_THREADS, sizeof(Tally)}, sampling);
    launch(gpu, "finish_draws", finish_draws, {count, DRAW_THREADS, sizeof(DrawMemory)}, sampling);
}

} // namespace model

#endif
