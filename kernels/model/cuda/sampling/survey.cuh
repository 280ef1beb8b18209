// The first half of sampling, with a block for each slice of each draw's vocabulary. It turns
// logits into *scores*, which are changed and divided by the temperature, and finds the slice's
// best.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_SURVEY_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_SURVEY_CUH

#include "kernels/model/cuda/ptx.cuh"
#include "kernels/model/cuda/sampling/ranks.cuh"
#include "kernels/model/cuda/values.cuh"

namespace model
{

constexpr uint32_t VOCABULARY_SLICES = 32;
constexpr uint32_t SURVEY_THREADS = 256;

struct SliceSurvey {
    Rank best; // with its noise, if the draw has a temperature and no filter

    // Of the model's own logits, if the draw wants the logprob.
    Rank likeliest[MAX_TOP_LOGPROBS]; // at least the first
    float mass;                       // relative to the first
};

struct Sampling {
    const float *logits;
    const draw *draws;
    const logit_change *changes;
    float *scores;
    SliceSurvey *surveys;
    drawn *results;
    uint32_t vocabulary_size;

    __device__ bool has_top_k(const draw &wish) const
    {
        return wish.top_k > 0 && wish.top_k < vocabulary_size;
    }

    __device__ bool has_filter(const draw &wish) const
    {
        return wish.temperature > 0 && (has_top_k(wish) || wish.top_p < 1 || wish.min_p > 0);
    }
};

struct Slice {
    const float *logits; // of the whole vocabulary, as are the scores
    float *scores;
    uint32_t begin;
    uint32_t end;
};

__device__ inline void survey_logits(const Slice &slice, uint32_t top_count, Tally &tally,
                                     SliceSurvey &survey)
{
    Rank last = ~NO_RANK;
    float top = 0;
    for (uint32_t place = 0; place < max(top_count, 1U); place++) {
        Rank best = NO_RANK;
        for_each_token(slice.logits, slice.begin, slice.end, [&](float logit, uint32_t token) {
            Rank rank = rank_of(tidy(logit), token);
            best = rank < last && rank > best ? rank : best;
        });
        last = tally.best(best);
        top = place == 0 ? score_of(last) : top;
        if (threadIdx.x == 0) {
            survey.likeliest[place] = last;
        }
    }
    float mass = 0;
    for_each_token(slice.logits, slice.begin, slice.end,
                   [&](float logit, uint32_t) { mass += expf(below_top(tidy(logit), top)); });
    mass = tally.sum(mass);
    if (threadIdx.x == 0) {
        survey.mass = mass;
    }
}

// Leaves the changed logits in the place of the scores.
__device__ inline void apply_changes(const Slice &slice, const logit_change *changes,
                                     uint32_t count)
{
    for_each_token(slice.logits, slice.begin, slice.end,
                   [&](float logit, uint32_t token) { slice.scores[token] = logit; });
    __syncthreads(); // a change replaces what another thread has copied
    for (uint32_t i = threadIdx.x; i < count; i += SURVEY_THREADS) {
        logit_change change = changes[i];
        if (change.token >= slice.begin && change.token < slice.end) {
            float logit = slice.logits[change.token];
            logit = logit > 0 ? logit / change.divisor : __fmul_rn(logit, change.divisor);
            slice.scores[change.token] = logit + change.bias;
        }
    }
    __syncthreads(); // and another thread reads it
}

// In its grid x is the draw and y the slice.
static __global__ __launch_bounds__(SURVEY_THREADS) void survey_slices(const Sampling sampling)
{
    Tally &tally = shared_memory<Tally>();
    const draw wish = sampling.draws[blockIdx.x];
    SliceSurvey &survey = sampling.surveys[blockIdx.x * VOCABULARY_SLICES + blockIdx.y];
    size_t row = size_t{blockIdx.x} * sampling.vocabulary_size;
    uint32_t slice_tokens = divide_up(sampling.vocabulary_size, VOCABULARY_SLICES);
    const Slice slice = {sampling.logits + row, sampling.scores + row, blockIdx.y * slice_tokens,
                         min((blockIdx.y + 1) * slice_tokens, sampling.vocabulary_size)};
    if (wish.wants_logprob) {
        survey_logits(slice, wish.top_count, tally, survey);
    }
    const float *changed = slice.logits;
    if (wish.change_count > 0) {
        apply_changes(slice, sampling.changes + wish.first_change, wish.change_count);
        changed = slice.scores;
    }

    Rank best = NO_RANK;
    auto for_each_changed = [&](auto rank_token) {
        for_each_token(changed, slice.begin, slice.end, [&](float logit, uint32_t token) {
            best = Largest()(best, rank_token(logit, token));
        });
    };
    if (sampling.has_filter(wish)) {
        for_each_changed([&](float logit, uint32_t token) {
            return rank_of(slice.scores[token] = tidy(logit / wish.temperature), token);
        });
    } else if (wish.temperature > 0) {
        for_each_changed([&](float logit, uint32_t token) {
            return noisy_rank_of(tidy(logit / wish.temperature), token, wish.seed);
        });
    } else {
        for_each_changed([&](float logit, uint32_t token) { return rank_of(tidy(logit), token); });
    }
    best = tally.best(best);
    if (threadIdx.x == 0) {
        survey.best = best;
    }
}

} // namespace model

#endif
