// Where a query's result goes: to the partial results if its keys are split, or else, joined with
// that of the earlier turns, to the output or to the carry.
//
// A result's values are already divided by its softmax's denominator. Its *level* is log2 of that
// denominator, and -INFINITY if it had no keys.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_RESULT_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_RESULT_CUH

#include "kernels/model/cuda/attention/tile.cuh"

namespace model
{

// Making one reads the carried level, so all threads with a share of the query make theirs before
// one of them calls `write_level`.
template <typename T> struct Result {
    float level;
    T *out = nullptr;
    float *kept_values = nullptr; // in place of `out`
    float *kept_level = nullptr;
    const float *carried = nullptr;
    float own_share = 1;
    float carried_share = 0;

    // Over all of the launch's keys.
    __device__ static Result whole(const Attention &launch, size_t index, float level)
    {
        Result result = {level};
        size_t carry_offset = index * (launch.value_dim + CARRY_EXTRA_FLOATS);
        if (launch.first_key > 0) {
            result.carried = launch.carry + carry_offset;
            result.join(result.carried[launch.value_dim]);
        }
        if (launch.out) {
            index += size_t{launch.first_row} * launch.head_count;
            result.out = static_cast<T *>(launch.out) + index * launch.value_dim;
        } else {
            result.kept_values = launch.carry + carry_offset;
            result.kept_level = result.kept_values + launch.value_dim;
        }
        return result;
    }

    // Over this block's keys.
    __device__ static Result of(const Tile &tile, uint32_t query, float level)
    {
        const Attention &launch = tile.launch;
        size_t index = launch.result_index(tile.row_of(query), tile.head_of(query));
        if (launch.split_count == 1) {
            return whole(launch, index, level);
        }
        index = index * launch.split_count + blockIdx.z;
        return {level, nullptr, launch.partial_values + index * launch.value_dim,
                launch.partial_levels + index};
    }

    __device__ void join(float carried_level)
    {
        float top = fmaxf(level, carried_level);
        own_share = exp2f(level - softmax_base(top));
        carried_share = exp2f(carried_level - softmax_base(top));
        float total = own_share + carried_share;
        own_share *= softmax_factor(total);
        carried_share *= softmax_factor(total);
        level = top + log2f(total);
    }

    __device__ void write_level() const
    {
        if (kept_level) {
            *kept_level = level;
        }
    }

    // All the loads come before the first store, so that they are in flight together.
    template <uint32_t RUNS, uint32_t COUNT, typename ColumnOf>
    __device__ void write_runs(Floats<COUNT> (&runs)[RUNS], ColumnOf column_of) const
    {
        if (carried) {
#pragma unroll
            for (uint32_t i = 0; i < RUNS; i++) {
                runs[i] = scaled(runs[i], own_share);
                add_scaled(runs[i], load<COUNT>(carried + column_of(i)), carried_share);
            }
        }
        auto store_runs = [&](auto *to) {
#pragma unroll
            for (uint32_t i = 0; i < RUNS; i++) {
                store(to + column_of(i), runs[i]);
            }
        };
        if (out) {
            store_runs(out);
        } else {
            store_runs(kept_values);
        }
    }

    template <uint32_t COUNT> __device__ void write(uint32_t column, Floats<COUNT> values) const
    {
        Floats<COUNT> runs[] = {values};
        write_runs(runs, [=](uint32_t) { return column; });
    }
};

} // namespace model

#endif
