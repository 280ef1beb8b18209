// Attention to latent entries of the full size on the tensor cores, for decode and prefill alike.
//
// No warp has the registers for 512 columns of sums, so a *team* of four shares some queries and
// divides the columns: each has one fp8 group of them, and a quarter of the RoPE part. It keeps its
// part of the queries in registers. In a step
//
//   1. every warp scores the keys over its own columns;
//   2. one warp to each eight queries adds up the four parts and turns them into weights;
//   3. every warp adds its own columns of the values to its sums.
//
// What a lane hands from one of these to the next is wanted by the same lane of another warp.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_LATENT_CUH

#include "kernels/model/cuda/attention/latent_ring.cuh"
#include "kernels/model/cuda/attention/operands.cuh"

namespace model
{

static_assert(ATTENTION_WARPS * FP8_GROUP == MAX_LATENT_DIM);
static_assert(ATTENTION_WARPS * MATRIX_SIDE == MAX_LATENT_ROPE_DIM);

// A query's top is set this far above its best score, in powers of 2, so that few steps raise it.
constexpr float TOP_HEADROOM = 2;

// The narrow form is for few queries, where reading the pages is the limit. The wide one has as
// many as a multiprocessor's registers hold.
template <bool FP8, bool IS_WIDE> struct LatentForm {
    static constexpr bool IS_FP8 = FP8;
    static constexpr uint32_t TEAMS = IS_WIDE ? 2 : 1;
    static constexpr uint32_t BANDS = IS_WIDE ? 2 : 1;          // of a team
    static constexpr uint32_t RUNS = IS_WIDE || IS_FP8 ? 2 : 1; // of MATRIX_SIDE keys in a step
    static constexpr uint32_t STAGES = 3;
    static constexpr uint32_t RESIDENT_BLOCKS = IS_WIDE ? 1 : 3;

    static constexpr uint32_t THREADS = TEAMS * ATTENTION_THREADS;
    static constexpr uint32_t QUERIES = TEAMS * BANDS * MATRIX_SIDE;
    static constexpr uint32_t LANE_QUERIES = 2 * BANDS;
    static constexpr uint32_t KEY_COUNT = RUNS * MATRIX_SIDE;
};

template <typename Form> struct LatentMemory {
    // In fp8 each warp has weights of its own, which include its group's scales.
    static constexpr uint32_t WEIGHT_SETS = Form::IS_FP8 ? ATTENTION_WARPS : 1;

    template <typename Value> using OfQueries = Value[Form::LANE_QUERIES][WARP_THREADS];

    struct alignas(PIECE_BYTES) Team {
        OfQueries<float2> scores[ATTENTION_WARPS][2 * Form::RUNS]; // for each eight keys
        uint32_t weights[WEIGHT_SETS][Form::RUNS][Form::BANDS][4][WARP_THREADS]; // as operands
        OfQueries<float> factors; // for the sums so far
    };

    uint8_t ring[Form::STAGES][Form::KEY_COUNT][LatentPanel<Form::IS_FP8>::ROW_BYTES];
    Team teams[Form::TEAMS];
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
    const uint32_t member = warp_index() % ATTENTION_WARPS;
    const uint32_t team_index = warp_index() / ATTENTION_WARPS % Form::TEAMS;
    const uint32_t first_query = team_index * BANDS * MATRIX_SIDE;
    typename Memory::Team &team = shared_memory<Memory>().teams[team_index];

    uint32_t queries[STEPS + 1][BANDS][4];
    WarpSums<T, FP8_GROUP, IS_FP8, BANDS> sums;

    // Of the query that this lane weighs.
    const uint32_t position =
        tile.first_position +
        (tile.first_query + first_query + query_of(member)) / tile.launch.group;
    float top = -INFINITY; // scaled
    float total = 0;       // of this lane's keys only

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
            float scale = read_shared<float>(place) * FP8_SHRINK<T>;
#pragma unroll
            for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
                scores[own / 2][i / 2][own % 2 * 2 + i % 2] *= scale;
            }
        }
    }

    __device__ void hand_on_weights(const Floats<QUAD> &weights, Entries entries, uint32_t run)
    {
        Floats<ATTENTION_WARPS> scales[QUAD];
#pragma unroll
        for (uint32_t i = 0; IS_FP8 && i < QUAD; i++) {
            uint32_t place = scales_at(entries, run * QUAD + i);
            scales[i] = read_shared<Pack<float, ATTENTION_WARPS>>(place).floats();
        }
#pragma unroll
        for (uint32_t set = 0; set < Memory::WEIGHT_SETS; set++) {
            Floats<QUAD> own = weights;
#pragma unroll
            for (uint32_t i = 0; IS_FP8 && i < QUAD; i++) {
                own.at[i] = own.at[i] * FP8_SHRINK<T> * scales[i].at[set];
            }
            auto &operand = team.weights[set][run][member / 2];
            operand[member % 2][lane_index()] = round_pair<T>(own.at[0], own.at[1]);
            operand[member % 2 + 2][lane_index()] = round_pair<T>(own.at[2], own.at[3]);
        }
    }

    __device__ void scale_sums()
    {
        float factors[Form::LANE_QUERIES];
        bool has_effect = false;
#pragma unroll
        for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
            factors[own] = team.factors[own][lane_index()];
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
            uint32_t query = min(first_query + query_of(own), tile.query_count - 1);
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
                team.scores[member][2 * run + i % 2][own][lane_index()] = {pair[0], pair[1]};
            }
        }
    }

    __device__ void weigh(Entries entries, uint32_t first_key)
    {
        if (!is_weigher()) {
            return;
        }
        Floats<QUAD> scores[Form::RUNS];
        float best = -INFINITY;
#pragma unroll
        for (uint32_t run = 0; run < Form::RUNS; run++) {
#pragma unroll
            for (uint32_t warp = 0; warp < ATTENTION_WARPS; warp++) {
                float2 low = team.scores[warp][2 * run][member][lane_index()];
                float2 high = team.scores[warp][2 * run + 1][member][lane_index()];
                Floats<QUAD> part = {low.x, low.y, high.x, high.y};
                if (warp == 0) {
                    scores[run] = part;
                } else {
                    add_scaled(scores[run], part, 1);
                }
            }
#pragma unroll
            for (uint32_t i = 0; i < QUAD; i++) {
                if (first_key + key_of(run * QUAD + i) > position) {
                    scores[run].at[i] = -INFINITY;
                }
                best = fmaxf(best, scores[run].at[i]);
            }
        }
        best = across_lanes<Largest>(best, QUAD) * tile.launch.scale;
        float shrink = 1;
        if (best > top) {
            shrink = fast_exp2(top - (best + TOP_HEADROOM));
            top = best + TOP_HEADROOM;
        }
        team.factors[member][lane_index()] = shrink;
        total *= shrink;
#pragma unroll
        for (uint32_t run = 0; run < Form::RUNS; run++) {
#pragma unroll
            for (float &score : scores[run].at) {
                score = fast_exp2(score * tile.launch.scale - softmax_base(top));
                total += score;
            }
            hand_on_weights(scores[run], entries, run);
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
                const void *operand = team.weights[member % Memory::WEIGHT_SETS][run][band];
                load_matrices(weights[band], shared_address(operand) + lane_index() * PIECE_BYTES);
            }
            sums.add(weights, own_columns(entries), run * MATRIX_SIDE);
        }
    }

    // The whole block calls this after the last keys.
    __device__ void write_results()
    {
        float *levels = shared_memory<Memory>().levels;
        __syncthreads(); // every warp has read the last factors
        if (is_weigher()) {
            total = across_lanes<Sum>(total, QUAD);
            team.factors[member][lane_index()] = softmax_factor(total);
            if (key_of(0) == 0) {
                levels[first_query + query_of(member)] = top + log2f(total);
            }
        }
        __syncthreads(); // the factors and levels are there
        scale_sums();
#pragma unroll
        for (uint32_t own = 0; own < Form::LANE_QUERIES; own++) {
            uint32_t query = first_query + query_of(own);
            const auto result =
                Result<T>::of(tile, min(query, tile.query_count - 1), levels[query]);
            __syncthreads(); // the whole team has read the carried level
            if (query < tile.query_count) {
                sums.write(own, result, member * FP8_GROUP);
                if (member == 0 && key_of(0) == 0) {
                    result.write_level();
                }
            }
        }
    }
};

template <typename T, typename Form> __device__ void latent_tile(const Tile &tile)
{
    constexpr uint32_t ahead = Form::STAGES - 1;
    LatentRing<Form::IS_FP8, Form::KEY_COUNT, Form::TEAMS> ring(
        tile, shared_memory<LatentMemory<Form>>().ring);
#pragma unroll
    for (uint32_t stage = 0; stage < ahead; stage++) {
        ring.refill(stage, tile.split_begin + stage * Form::KEY_COUNT);
    }
    LatentWarp<T, Form> warp(tile);
    await_copies<ahead - 1>();
    __syncthreads(); // the first entries are here

    uint32_t stage = 0;
    for (uint32_t key = tile.split_begin; key < tile.split_end; key += Form::KEY_COUNT) {
        warp.score(ring.panel(stage));
        __syncthreads(); // the scores are there, and every warp is done with the last step
        ring.refill(stage == 0 ? ahead : stage - 1, key + ahead * Form::KEY_COUNT);
        warp.weigh(ring.panel(stage), key);
        await_copies<ahead - 1>();
        __syncthreads(); // the weights are there, and the next entries
        warp.accumulate(ring.panel(stage));
        stage = stage == ahead ? 0 : stage + 1;
    }
    warp.write_results();
}

// In its grid x is the tile. Later tiles see more keys, so they start first.
template <typename T, typename Form>
__global__ __launch_bounds__(Form::THREADS,
                             Form::RESIDENT_BLOCKS) void attend_latent(const Attention launch)
{
    if constexpr (HAS_MATRIX_INSTRUCTIONS) {
        with_tile<Form::QUERIES>(launch, 0, gridDim.x - 1 - blockIdx.x,
                                 [](const Tile &tile) { latent_tile<T, Form>(tile); });
    }
}

} // namespace model

#endif
