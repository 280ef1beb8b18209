// One warp's share of attention to latent entries.
//
// No warp has the registers for 512 columns of sums, so a block's four share its queries and divide
// the columns: each has one fp8 group of them, and a quarter of the RoPE part. It keeps its part of
// the queries in registers. In a step
//
//   1. every warp scores the keys over its own columns;
//   2. one warp to each eight queries adds up the four parts and turns them into weights;
//   3. every warp adds its own columns of the values to its sums.
//
// What a lane hands from one of these to the next is wanted by the same lane of another warp.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_WARP_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_WARP_CUH

#include "kernels/model/cuda/attention/half_range.cuh"
#include "kernels/model/cuda/attention/latent_ring.cuh"
#include "kernels/model/cuda/attention/operands.cuh"

namespace model
{

static_assert(ATTENTION_WARPS * FP8_GROUP == MAX_LATENT_DIM);
static_assert(ATTENTION_WARPS * MATRIX_SIDE == MAX_LATENT_ROPE_DIM);

template <typename Form> struct LatentMemory {
    // In fp8 each warp has weights of its own, which include its group's scales.
    static constexpr uint32_t WEIGHT_SETS = Form::IS_FP8 ? ATTENTION_WARPS : 1;

    template <typename Value> using OfQueries = Value[Form::LANE_QUERIES][WARP_THREADS];

    uint8_t ring[Form::STAGES][Form::KEY_COUNT][LatentPanel<Form::IS_FP8>::ROW_BYTES];
    OfQueries<float2> scores[ATTENTION_WARPS][2 * Form::RUNS];               // for each eight keys
    uint32_t weights[WEIGHT_SETS][Form::RUNS][Form::BANDS][4][WARP_THREADS]; // as operands
    OfQueries<float> factors;                                                // for the sums so far
    float levels[Form::QUERIES];
};

template <typename T, typename Form> class LatentWarp
{
    static constexpr bool IS_FP8 = Form::IS_FP8;
    static constexpr uint32_t BANDS = Form::BANDS;
    static constexpr uint32_t STEPS = FP8_GROUP / MATRIX_SIDE; // and then one for RoPE
    static constexpr uint32_t GROUP_BYTES = FP8_GROUP * (IS_FP8 ? 1 : sizeof(T));
    using Entries = LatentPanel<IS_FP8>;
    using Memory = LatentMemory<Form>;

    const Tile &tile;
    Memory &memory = shared_memory<Memory>();
    const uint32_t member = uniform_warp_index();

    uint32_t queries[STEPS + 1][BANDS][4];
    float query_unit = 1; // in fp8
    WarpSums<T, FP8_GROUP, IS_FP8, BANDS> sums;

    // Of the query that this lane weighs.
    const uint32_t position =
        tile.first_position + (tile.first_query + query_of(member)) / tile.launch.group;
    float top = -INFINITY; // scaled
    float total = 0;       // of this lane's keys only
    ValueUnit unit;        // of the sums, in fp8

    __device__ bool is_weigher() const
    {
        return member < Form::LANE_QUERIES;
    }

    __device__ Entries own_columns(Entries entries) const
    {
        return {entries.address + member * GROUP_BYTES};
    }

    __device__ static uint32_t scales_at(Entries entries, uint32_t own_key)
    {
        return entries.at(key_of(own_key), 0, 0, LATENT_SCALES_PIECE);
    }

    __device__ void apply_scales(float (&scores)[BANDS][2][4], Entries entries, uint32_t run) const
    {
#pragma unroll
        for (uint32_t i = 0; i < QUAD; i++) {
            uint32_t place = scales_at(entries, run * QUAD + i) + member * sizeof(float);
            float scale = shared_at<float>(place) * query_unit;
#pragma unroll
            for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
                scores[own / 2][i / 2][own % 2 * 2 + i % 2] *= scale;
            }
        }
    }

    __device__ static Floats<ATTENTION_WARPS> group_scales(Entries entries, uint32_t own_key)
    {
        auto pack = shared_at<Pack<float, ATTENTION_WARPS>>(scales_at(entries, own_key));
        return pack.floats();
    }

    // What the sums shrink by, so that this step's scales fit the unit.
    __device__ float make_room(Entries entries)
    {
        uint32_t place = entries.at(lane_index() % Form::KEY_COUNT, 0, 0, LATENT_SCALES_PIECE);
        auto pack = shared_at<Pack<float, ATTENTION_WARPS>>(place);
        return unit.make_room(largest_size(pack.floats()));
    }

    // For two neighbouring keys.
    __device__ void hand_on_weights(float first, float second, Entries entries, uint32_t pair)
    {
        uint32_t word = member % 2 + pair % 2 * 2;
        auto place = [&](uint32_t set) -> uint32_t & {
            return memory.weights[set][pair / 2][member / 2][word][lane_index()];
        };
        if constexpr (IS_FP8) {
            auto firsts = scaled(group_scales(entries, 2 * pair), first * unit.inverse);
            auto seconds = scaled(group_scales(entries, 2 * pair + 1), second * unit.inverse);
#pragma unroll
            for (uint32_t set = 0; set < ATTENTION_WARPS; set++) {
                place(set) = round_pair<__half>(firsts.at[set], seconds.at[set]);
            }
        } else {
            place(0) = round_pair<T>(first, second);
        }
    }

    __device__ void recast_queries()
    {
        auto word = [&](uint32_t i) -> uint32_t & {
            return queries[i / 4 / BANDS][i / 4 % BANDS][i % 4];
        };
        float largest = 0;
#pragma unroll
        for (uint32_t i = 0; i < STEPS * BANDS * 4; i++) {
            largest = fmaxf(largest, largest_in_pair<T>(word(i)));
        }
        float factor = query_factor<T>(across_lanes<Largest>(largest));
#pragma unroll
        for (uint32_t i = 0; i < STEPS * BANDS * 4; i++) {
            word(i) = recast_pair<T>(word(i), factor);
        }
        query_unit = FP8_SHRINK / factor;
    }

    __device__ void scale_sums()
    {
        float factors[Form::LANE_QUERIES];
        bool has_effect = false;
#pragma unroll
        for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
            factors[own] = memory.factors[own][lane_index()];
            has_effect |= factors[own] != 1;
        }
        if (__any_sync(ALL_LANES, has_effect)) {
#pragma unroll
            for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
                sums.scale(own, factors[own]);
            }
        }
    }

  public:
    // Past the tile's queries it repeats the last. For their order in fp8, see key_operand.
    __device__ explicit LatentWarp(const Tile &tile) : tile(tile)
    {
        uint32_t lane = lane_index() % QUAD;
#pragma unroll
        for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
            uint32_t query = min(query_of(own), tile.query_count - 1);
            const T *row = static_cast<const T *>(tile.launch.qkv) +
                           tile.launch.query_offset(tile.row_of(query), tile.head_of(query));
#pragma unroll
            for (uint32_t step = 0; step <= STEPS; step++) {
                const T *from = step < STEPS ? row + member * FP8_GROUP + step * MATRIX_SIDE
                                             : row + MAX_LATENT_DIM + member * MATRIX_SIDE;
                const auto *words = reinterpret_cast<const uint32_t *>(from);
                uint2 pairs = IS_FP8 && step < STEPS ? reinterpret_cast<const uint2 *>(from)[lane]
                                                     : uint2{words[lane], words[QUAD + lane]};
                queries[step][own / 2][own % 2] = pairs.x;
                queries[step][own / 2][own % 2 + 2] = pairs.y;
            }
        }
        if constexpr (IS_FP8) {
            recast_queries();
        }
    }

    __device__ void score(Entries entries)
    {
        constexpr uint32_t span_steps = SPAN_STEPS<IS_FP8>;
#pragma unroll
        for (uint32_t run = 0; run < Form::RUNS; run++) {
            uint32_t key = run * MATRIX_SIDE;
            float scores[BANDS][2][4] = {};
#pragma unroll
            for (uint32_t span = 0; span < STEPS / span_steps; span++) {
                score_span<T, IS_FP8>(
                    scores, &queries[span * span_steps],
                    own_columns(entries).at(key_row(), key_piece(), key, 2 * span));
            }
            if constexpr (IS_FP8) {
                apply_scales(scores, entries, run);
            }
            score_span<T, false>(
                scores, &queries[STEPS],
                entries.at(key_row(), 2 * member + key_piece(), key, LATENT_ROPE_PIECE<IS_FP8>));
#pragma unroll
            for (uint32_t i = 0; i < 2 * Form::LANE_QUERIES; i++) {
                uint32_t own = i / 2;
                const float *pair = &scores[own / 2][i % 2][own % 2 * 2];
                memory.scores[member][2 * run + i % 2][own][lane_index()] = {pair[0], pair[1]};
            }
        }
    }

    __device__ void weigh(Entries entries, uint32_t first_key)
    {
        if (!is_weigher()) {
            return;
        }
        Floats<QUAD> scores[Form::RUNS];
#pragma unroll
        for (uint32_t run = 0; run < Form::RUNS; run++) {
#pragma unroll
            for (uint32_t warp = 0; warp < ATTENTION_WARPS; warp++) {
                float2 low = memory.scores[warp][2 * run][member][lane_index()];
                float2 high = memory.scores[warp][2 * run + 1][member][lane_index()];
                Floats<QUAD> part = {low.x, low.y, high.x, high.y};
                if (warp == 0) {
                    scores[run] = part;
                } else {
                    add_scaled(scores[run], part, 1);
                }
            }
        }
        if (first_key + Form::KEY_COUNT - 1 > position) {
#pragma unroll
            for (uint32_t i = 0; i < Form::RUNS * QUAD; i++) {
                if (first_key + key_of(i) > position) {
                    scores[i / QUAD].at[i % QUAD] = -INFINITY;
                }
            }
        }
        float best = scores[0].at[0];
#pragma unroll
        for (uint32_t i = 1; i < Form::RUNS * QUAD; i++) {
            best = fmaxf(best, scores[i / QUAD].at[i % QUAD]);
        }
        best = across_lanes<Largest>(best, QUAD) * tile.launch.scale;
        float shrink = 1;
        if (best > top) {
            shrink = fast_exp2(top - (best + TOP_HEADROOM));
            top = best + TOP_HEADROOM;
        }
        memory.factors[member][lane_index()] = IS_FP8 ? shrink * make_room(entries) : shrink;
        total *= shrink;
#pragma unroll
        for (uint32_t run = 0; run < Form::RUNS; run++) {
#pragma unroll
            for (float &score : scores[run].at) {
                score = fast_exp2(score * tile.launch.scale - softmax_base(top));
                total += score;
            }
            hand_on_weights(scores[run].at[0], scores[run].at[1], entries, 2 * run);
            hand_on_weights(scores[run].at[2], scores[run].at[3], entries, 2 * run + 1);
        }
    }

    __device__ void accumulate(Entries entries)
    {
        scale_sums();
#pragma unroll
        for (uint32_t run = 0; run < Form::RUNS; run++) {
            uint32_t weights[BANDS][4];
#pragma unroll
            for (uint32_t band = 0; band < BANDS; band++) {
                const void *operand = memory.weights[member % Memory::WEIGHT_SETS][run][band];
                load_matrices(weights[band], shared_address(operand) + lane_index() * PIECE_BYTES);
            }
            sums.add(weights, own_columns(entries), run * MATRIX_SIDE);
        }
    }

    // The whole block calls this after the last keys.
    __device__ void write_results()
    {
        __syncthreads(); // every warp has read the last factors
        if (is_weigher()) {
            total = across_lanes<Sum>(total, QUAD);
            memory.factors[member][lane_index()] =
                softmax_factor(total) * (IS_FP8 ? unit.size() : 1);
            if (key_of(0) == 0) {
                memory.levels[query_of(member)] = top + log2f(total);
            }
        }
        __syncthreads(); // the factors and levels are there
        scale_sums();
#pragma unroll
        for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
            uint32_t query = query_of(own);
            const auto result =
                Result<T>::of(tile, min(query, tile.query_count - 1), memory.levels[query]);
            __syncthreads(); // every warp has read the carried level
            if (query < tile.query_count) {
                sums.write(own, result, member * FP8_GROUP);
                if (member == 0 && key_of(0) == 0) {
                    result.write_level();
                }
            }
        }
    }
};

} // namespace model

#endif
