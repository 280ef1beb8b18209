// One warp's attention on the tensor cores, with a softmax that is kept up as keys arrive.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_WARP_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_WARP_CUH

#include "kernels/model/cuda/attention/half_range.cuh"
#include "kernels/model/cuda/attention/operands.cuh"

namespace model
{

// It has QUERIES queries, and takes KEY_COUNT keys at a time: `score`, perhaps `mask`, `weigh` and
// `accumulate`. The scales of fp8 entries are applied to the scores and the weights.
template <typename T, uint32_t DIM, bool IS_FP8, uint32_t QUERIES, uint32_t KEY_COUNT>
class WarpAttention
{
    static constexpr uint32_t BANDS = QUERIES / MATRIX_SIDE;
    static constexpr uint32_t LANE_KEYS = KEY_COUNT / QUAD;
    using Entries = EntryPanel<DIM, IS_FP8>;

  public:
    static constexpr uint32_t LANE_QUERIES = 2 * BANDS;
    using Sums = WarpSums<T, DIM, IS_FP8, BANDS>;

    Sums sums;

  private:
    float scores[KEY_COUNT / MATRIX_SIDE][BANDS][2][4];
    float tops[LANE_QUERIES];        // scaled
    float totals[LANE_QUERIES] = {}; // of this lane's keys only, until `finish`
    ValueUnit unit;                  // of the sums, in fp8

    __device__ float &score_at(uint32_t own, uint32_t index)
    {
        return scores[index / 4][own / 2][index / 2 % 2][own % 2 * 2 + index % 2];
    }

    __device__ static Floats<LANE_KEYS> scales_of(Entries entries, EntryPart part)
    {
        Floats<LANE_KEYS> scales;
#pragma unroll
        for (uint32_t i = 0; i < LANE_KEYS; i++) {
            uint32_t place = entries.at(key_of(0), 0, key_of(i) - key_of(0), DIM / PIECE_BYTES);
            scales.at[i] = widen<__nv_bfloat16>(shared_at<uint32_t>(place), part);
        }
        return scales;
    }

    __device__ void scale_keys(const Floats<LANE_KEYS> &factors)
    {
#pragma unroll
        for (uint32_t i = 0; i < LANE_KEYS; i++) {
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                score_at(own, i) *= factors.at[i];
            }
        }
    }

    __device__ void apply_value_scales(Entries values)
    {
        Floats<LANE_KEYS> scales = scales_of(values, VALUES);
        float shrink = unit.make_room(largest_size(scales));
        if (shrink != 1) {
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                sums.scale(own, shrink);
            }
        }
        scale_keys(scaled(scales, unit.inverse));
    }

  public:
    __device__ WarpAttention()
    {
#pragma unroll
        for (float &top : tops) {
            top = -INFINITY;
        }
    }

    __device__ void score(Panel<DIM> queries, Entries keys)
    {
        constexpr uint32_t steps = SPAN_STEPS<IS_FP8>;
        uint32_t lane = lane_index();
        memset(scores, 0, sizeof scores);
#pragma unroll
        for (uint32_t span = 0; span < DIM / MATRIX_SIDE / steps; span++) {
            uint32_t a[steps][BANDS][4];
#pragma unroll
            for (uint32_t i = 0; i < steps * BANDS; i++) {
                load_matrices(a[i / BANDS][i % BANDS],
                              queries.at(lane % MATRIX_SIDE, lane / MATRIX_SIDE,
                                         i % BANDS * MATRIX_SIDE, 2 * (span * steps + i / BANDS)));
            }
#pragma unroll
            for (uint32_t key = 0; key < KEY_COUNT; key += MATRIX_SIDE) {
                score_span<T, IS_FP8>(scores[key / MATRIX_SIDE], a,
                                      keys.at(key_row(), key_piece(), key, 2 * span));
            }
        }
        if constexpr (IS_FP8) {
            scale_keys(scales_of(keys, KEYS));
        }
    }

    // Hides the keys that a query does not see. Most steps have none.
    __device__ void mask(const Tile &tile, uint32_t first_query, uint32_t first_key)
    {
        if (tile.lead(first_query, first_key + KEY_COUNT - 1) < tile.reach() &&
            tile.lead(first_query + QUERIES - 1, first_key) < tile.reach()) {
            return;
        }
        uint32_t lead = tile.lead(first_query + query_of(0), first_key + key_of(0));
#pragma unroll
        for (uint32_t i = 0; i < LANE_KEYS; i++) {
            uint32_t key_lead = lead - (i / 2 * HALF_SIDE + i % 2) * tile.launch.group;
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                if (key_lead + own * HALF_SIDE >= tile.reach()) {
                    score_at(own, i) = -INFINITY;
                }
            }
        }
    }

    // Turns scores into weights. If a query gets a new top, the earlier sums shrink to match.
    // `scale` is above 0.
    __device__ void weigh(float scale)
    {
        float bests[LANE_QUERIES];
        bool has_risen = false;
#pragma unroll
        for (uint32_t own = 0; own < LANE_QUERIES; own++) {
            float top = score_at(own, 0);
#pragma unroll
            for (uint32_t i = 1; i < LANE_KEYS; i++) {
                top = fmaxf(top, score_at(own, i));
            }
            bests[own] = across_lanes<Largest>(top, QUAD) * scale;
            has_risen |= bests[own] > tops[own];
        }
        if (__any_sync(ALL_LANES, has_risen)) {
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                float top = bests[own] > tops[own] ? bests[own] + TOP_HEADROOM : tops[own];
                float shrink = fast_exp2(tops[own] - softmax_base(top));
                tops[own] = top;
                totals[own] *= shrink;
                sums.scale(own, shrink);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < LANE_KEYS; i++) {
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                score_at(own, i) = fast_exp2(score_at(own, i) * scale - softmax_base(tops[own]));
                totals[own] += score_at(own, i);
            }
        }
    }

    // Two results of one matrix instruction lie in the lanes just as the next wants its `a`.
    __device__ void accumulate(Entries values)
    {
        if constexpr (IS_FP8) {
            apply_value_scales(values);
        }
#pragma unroll
        for (uint32_t key = 0; key < KEY_COUNT; key += MATRIX_SIDE) {
            uint32_t a[BANDS][4];
#pragma unroll
            for (uint32_t i = 0; i < BANDS * 4; i++) {
                const float *pair = &scores[key / MATRIX_SIDE][i / 4][i % 4 / 2][i % 2 * 2];
                a[i / 4][i % 4] = round_pair<OperandType<T, IS_FP8>>(pair[0], pair[1]);
            }
            sums.add(a, values, key);
        }
    }

    // The whole warp calls this after the last keys.
    __device__ void finish()
    {
#pragma unroll
        for (uint32_t own = 0; own < LANE_QUERIES; own++) {
            totals[own] = across_lanes<Sum>(totals[own], QUAD);
            sums.scale(own, softmax_factor(totals[own]) * (IS_FP8 ? unit.size() : 1));
        }
    }

    __device__ float level(uint32_t own) const
    {
        return tops[own] + log2f(totals[own]);
    }
};

} // namespace model

#endif
