// One warp's attention on the tensor cores, with a softmax that is kept up as keys arrive.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_WARP_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_WARP_CUH

#include "kernels/model/cuda/attention/panel.cuh"

namespace model
{

// It has QUERIES queries, and takes KEY_COUNT keys at a time: `score`, perhaps `mask`, `weigh` and
// `accumulate`. A *quad* of four lanes shares a query, and each lane holds two columns in every
// eight.
template <typename T, uint32_t DIM, uint32_t QUERIES, uint32_t KEY_COUNT> class WarpAttention
{
    static constexpr uint32_t QUAD = 4;
    static constexpr uint32_t HALF_SIDE = MATRIX_SIDE / 2;
    static constexpr uint32_t BANDS = QUERIES / MATRIX_SIDE;

  public:
    static constexpr uint32_t LANE_QUERIES = 2 * BANDS;
    static constexpr uint32_t LANE_PAIRS = DIM / HALF_SIDE;

  private:
    float sums[BANDS][LANE_PAIRS][4] = {};
    float scores[BANDS][KEY_COUNT / HALF_SIDE][4];
    float tops[LANE_QUERIES];        // scaled
    float totals[LANE_QUERIES] = {}; // of this lane's keys only, until `finish`

    __device__ float &score_at(uint32_t own, uint32_t index)
    {
        return scores[own / 2][index / 2][own % 2 * 2 + index % 2];
    }

    __device__ void scale_sums(uint32_t own, float factor)
    {
#pragma unroll
        for (uint32_t pair = 0; pair < LANE_PAIRS; pair++) {
            sums[own / 2][pair][own % 2 * 2] *= factor;
            sums[own / 2][pair][own % 2 * 2 + 1] *= factor;
        }
    }

  public:
    __device__ WarpAttention()
    {
#pragma unroll
        for (float &top : tops) {
            top = -INFINITY;
        }
    }

    // Which of the warp's queries is this lane's number `own`.
    __device__ static uint32_t query_of(uint32_t own)
    {
        return own * HALF_SIDE + lane_index() / QUAD;
    }

    // The first of the two columns, or keys, that are this lane's number `pair`.
    __device__ static uint32_t column_of(uint32_t pair)
    {
        return pair * HALF_SIDE + lane_index() % QUAD * 2;
    }

    __device__ void score(Panel<DIM> queries, Panel<DIM> keys)
    {
        uint32_t lane = lane_index();
        uint32_t key_row = lane % HALF_SIDE + lane / MATRIX_SIDE * HALF_SIDE;
        memset(scores, 0, sizeof scores);
#pragma unroll
        for (uint32_t piece = 0; piece < DIM / PACK; piece += 2) {
            uint32_t a[BANDS][4];
#pragma unroll
            for (uint32_t band = 0; band < BANDS; band++) {
                load_matrices(a[band], queries.at(lane % MATRIX_SIDE, lane / MATRIX_SIDE,
                                                  band * MATRIX_SIDE, piece));
            }
#pragma unroll
            for (uint32_t key = 0; key < KEY_COUNT; key += MATRIX_SIDE) {
                uint32_t b[4];
                load_matrices(b, keys.at(key_row, lane / HALF_SIDE % 2, key, piece));
#pragma unroll
                for (uint32_t band = 0; band < BANDS; band++) {
                    multiply_add<T>(scores[band][key / HALF_SIDE], a[band], b[0], b[1]);
                    multiply_add<T>(scores[band][key / HALF_SIDE + 1], a[band], b[2], b[3]);
                }
            }
        }
    }

    // Hides the keys that a query does not see. Most steps have none.
    __device__ void mask(const Tile &tile, uint32_t first_query, uint32_t first_key)
    {
        if (tile.lead(first_query, first_key + KEY_COUNT - 1) < tile.reach() &&
            tile.lead(first_query + QUERIES - 1, first_key) < tile.reach()) {
            return;
        }
        uint32_t lead = tile.lead(first_query + query_of(0), first_key + column_of(0));
#pragma unroll
        for (uint32_t i = 0; i < KEY_COUNT / QUAD; i++) {
            uint32_t key_lead = lead - (i / 2 * HALF_SIDE + i % 2) * tile.launch.group;
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                if (key_lead + own * HALF_SIDE >= tile.reach()) {
                    score_at(own, i) = -INFINITY;
                }
            }
        }
    }

    // Turns scores into weights. If a query has a new top score, which gets rarer with every step,
    // the earlier sums shrink to match. `scale` is above 0.
    __device__ void weigh(float scale)
    {
        float new_tops[LANE_QUERIES];
        bool has_risen = false;
#pragma unroll
        for (uint32_t own = 0; own < LANE_QUERIES; own++) {
            float top = score_at(own, 0);
#pragma unroll
            for (uint32_t i = 1; i < KEY_COUNT / QUAD; i++) {
                top = fmaxf(top, score_at(own, i));
            }
            new_tops[own] = fmaxf(tops[own], across_lanes<Largest>(top, QUAD) * scale);
            has_risen |= new_tops[own] > tops[own];
        }
        if (__any_sync(ALL_LANES, has_risen)) {
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                float shrink = fast_exp2(tops[own] - softmax_base(new_tops[own]));
                tops[own] = new_tops[own];
                totals[own] *= shrink;
                scale_sums(own, shrink);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < KEY_COUNT / QUAD; i++) {
#pragma unroll
            for (uint32_t own = 0; own < LANE_QUERIES; own++) {
                score_at(own, i) = fast_exp2(score_at(own, i) * scale - softmax_base(tops[own]));
                totals[own] += score_at(own, i);
            }
        }
    }

    // Two results of one matrix instruction lie in the lanes just as the next wants its `a`.
    __device__ void accumulate(Panel<DIM> values)
    {
        uint32_t lane = lane_index();
#pragma unroll
        for (uint32_t key = 0; key < KEY_COUNT; key += MATRIX_SIDE) {
            uint32_t a[BANDS][4];
#pragma unroll
            for (uint32_t i = 0; i < BANDS * 4; i++) {
                const float *pair = &scores[i / 4][key / HALF_SIDE + i % 4 / 2][i % 2 * 2];
                a[i / 4][i % 4] = round_pair<T>(pair[0], pair[1]);
            }
#pragma unroll
            for (uint32_t piece = 0; piece < DIM / PACK; piece += 2) {
                uint32_t b[4];
                load_matrices_transposed(
                    b, values.at(lane % MATRIX_SIDE, lane / MATRIX_SIDE, key, piece));
#pragma unroll
                for (uint32_t band = 0; band < BANDS; band++) {
                    multiply_add<T>(sums[band][piece], a[band], b[0], b[1]);
                    multiply_add<T>(sums[band][piece + 1], a[band], b[2], b[3]);
                }
            }
        }
    }

    // The whole warp calls this after the last keys.
    __device__ void finish()
    {
#pragma unroll
        for (uint32_t own = 0; own < LANE_QUERIES; own++) {
            totals[own] = across_lanes<Sum>(totals[own], QUAD);
            scale_sums(own, softmax_factor(totals[own]));
        }
    }

    __device__ float level(uint32_t own) const
    {
        return tops[own] + log2f(totals[own]);
    }

    __device__ Floats<2> result(uint32_t own, uint32_t pair) const
    {
        const float *values = &sums[own / 2][pair][own % 2 * 2];
        return {values[0], values[1]};
    }
};

} // namespace model

#endif
