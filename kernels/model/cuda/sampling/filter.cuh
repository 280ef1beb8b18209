// Finds the winner among the tokens that top_k, top_p and min_p keep, without sorting.
//
// Each filter keeps the scores from some floor upwards. That of top_k is found digit by digit. That
// of top_p is never needed: if the winner so far has too much mass above it, it and all below it
// are out, and the winner among those above is tried next. That halves the mass, on average.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_FILTER_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_SAMPLING_FILTER_CUH

#include "kernels/model/cuda/sampling/ranks.cuh"

namespace model
{

// Lives in shared memory.
class Selection
{
    static constexpr uint32_t DIGIT_BITS = 8;
    static constexpr uint32_t DIGITS = 1 << DIGIT_BITS;

    uint32_t counts[DIGITS];
    uint32_t chosen_digit;
    uint32_t chosen_place; // among the scores that have that digit

    __device__ void choose_digit(uint32_t digit, uint32_t place)
    {
        uint32_t above = 0;
        for (uint32_t other = digit + 1; other < DIGITS; other++) {
            above += counts[other];
        }
        if (above < place && place <= above + counts[digit]) {
            chosen_digit = digit;
            chosen_place = place - above;
        }
    }

  public:
    // A whole block of at least DIGITS threads calls this. The largest score has place 1.
    __device__ float score_at(const float *scores, uint32_t count, uint32_t place)
    {
        uint32_t known = 0;
        uint32_t known_mask = 0;
#pragma unroll 1
        for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
            if (threadIdx.x < DIGITS) {
                counts[threadIdx.x] = 0;
            }
            __syncthreads(); // the counts are cleared
            for_each_token(scores, 0, count, [&](float score, uint32_t) {
                uint32_t bits = ordered_bits(score);
                if ((bits & known_mask) == known) {
                    atomicAdd(&counts[(bits >> shift) % DIGITS], 1U);
                }
            });
            __syncthreads(); // they are complete
            if (threadIdx.x < DIGITS) {
                choose_digit(threadIdx.x, place);
            }
            __syncthreads(); // the digit is chosen
            known |= chosen_digit << shift;
            known_mask |= (DIGITS - 1) << shift;
            place = chosen_place;
        }
        return from_ordered_bits(known);
    }
};

// The whole block calls its functions.
struct Filter {
    const draw &wish;
    const float *scores;
    uint32_t count;
    float top;
    Tally &tally;

    struct Contest {
        Rank winner; // of those that min_p keeps
        float mass;  // of all
    };

    // Among the scores whose ordered bits are at least `floor`.
    __device__ Contest contest(uint32_t floor) const
    {
        Contest own = {NO_RANK, 0};
        for_each_token(scores, 0, count, [&](float score, uint32_t token) {
            if (ordered_bits(score) < floor) {
                return;
            }
            float gap = below_top(score, top);
            float mass = expf(gap);
            own.mass += mass;
            if (gap >= -NOISE_GUMBEL_SPAN && (mass >= wish.min_p || gap == 0)) {
                own.winner = Largest()(own.winner, noisy_rank_of(score, token, wish.seed));
            }
        });
        return {tally.best(own.winner), tally.sum(own.mass)};
    }

    // `floor` is that of top_k.
    __device__ uint32_t winner(float floor) const
    {
        Contest kept = contest(ordered_bits(floor));
        uint32_t token = token_of(kept.winner);
        while (wish.top_p < 1 && scores[token] < top) {
            Contest above = contest(ordered_bits(scores[token]) + 1);
            if (above.mass < wish.top_p * kept.mass) {
                break;
            }
            token = token_of(above.winner);
        }
        return token;
    }
};

} // namespace model

#endif
