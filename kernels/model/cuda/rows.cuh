// Kernels that pass once over rows of activations: look-ups, the norm and the gate.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ROWS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ROWS_CUH

#include <algorithm>

#include "kernels/model/cuda/device.cuh"
#include "kernels/model/cuda/ptx.cuh"
#include "kernels/model/cuda/reduce.cuh"
#include "kernels/model/cuda/values.cuh"

namespace model
{

constexpr uint32_t ROW_THREADS = 256;

struct TokenRows {
    const batch_row *rows;
    const drawn *previous;

    __device__ uint32_t operator()(uint32_t index) const
    {
        int32_t token = rows[index].token;
        return token >= 0 ? token : previous[-1 - token].token;
    }
};

static __global__ void gather_rows(const uint32_t *rows, const uint4 *table, uint32_t row_pieces,
                                   uint4 *out)
{
    uint32_t piece = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (piece < row_pieces) {
        out[size_t{blockIdx.x} * row_pieces + piece] =
            table[size_t{rows[blockIdx.x]} * row_pieces + piece];
    }
}

// out[i] = table[rows[i]]
inline void gather(device *gpu, const uint32_t *rows, uint32_t count, const void *table,
                   uint32_t width, void *out)
{
    uint32_t row_pieces = width * dtype_bytes(gpu->params.dtype) / sizeof(uint4);
    Grid grid = {dim3(count, divide_up(row_pieces, ROW_THREADS)), ROW_THREADS};
    launch(gpu, "gather_rows", gather_rows, grid, rows, table, row_pieces, out);
}

template <typename T>
__global__ void embed_rows(TokenRows tokens, const T *table, uint32_t width, float scale, T *out)
{
    uint32_t column = (blockIdx.y * ROW_THREADS + threadIdx.x) * PACK;
    if (column < width) {
        Floats<PACK> values = load(table + size_t{tokens(blockIdx.x)} * width + column);
        store(out + size_t{blockIdx.x} * width + column, scaled(values, scale));
    }
}

inline void embed(device *gpu, const batch *step, const weight *table, const drawn *previous,
                  void *out)
{
    uint32_t width = table->column_count;
    float scale = gpu->params.embedding_scale != 0 ? gpu->params.embedding_scale : 1;
    Grid grid = {dim3(step->row_count, divide_up(width / PACK, ROW_THREADS)), ROW_THREADS};
    with_type(gpu->params.dtype, [&](auto type) {
        launch(gpu, "embed_rows", embed_rows<decltype(type)>, grid, TokenRows{step->rows, previous},
               table->values, width, scale, out);
    });
}

// Gives the residual as it is stored, which is rounded.
template <typename T> __device__ Floats<PACK> add_to(T *residual, const T *addend, size_t place)
{
    Floats<PACK> values = load(residual + place);
    if (!addend) {
        return values;
    }
    add_scaled(values, load(addend + place), 1);
    store(residual + place, values);
    return Pack<T>::of(values).floats();
}

// A block to a row. A thread keeps its first pack in registers, and only very wide rows have more.
template <typename T>
__global__ __launch_bounds__(MAX_BLOCK_THREADS) void add_norm_rows(T *residual, const T *addend,
                                                                   const T *gains, float offset,
                                                                   float epsilon, uint32_t width,
                                                                   T *out)
{
    size_t row = size_t{blockIdx.x} * width;
    uint32_t first = threadIdx.x * PACK;
    uint32_t stride = blockDim.x * PACK;
    Floats<PACK> values = {};
    Floats<PACK> first_gains = {};
    if (first < width) {
        first_gains = shifted(load(gains + first), offset);
        values = add_to(residual, addend, row + first);
    }
    float squares = dot(values, values);
    values = product(values, first_gains);
#pragma unroll 1
    for (uint32_t i = first + stride; i < width; i += stride) {
        Floats<PACK> more = add_to(residual, addend, row + i);
        squares += dot(more, more);
    }
    squares = shared_memory<BlockReduction<float>>().reduce(Sum(), squares, 0);
    float factor = rsqrtf(squares / width + epsilon);
    if (first < width) {
        store(out + row + first, scaled(values, factor));
    }
#pragma unroll 1
    for (uint32_t i = first + stride; i < width; i += stride) {
        Floats<PACK> more = product(load(residual + row + i), shifted(load(gains + i), offset));
        store(out + row + i, scaled(more, factor));
    }
}

inline void add_norm(device *gpu, void *residual, const void *addend, const weight *gains,
                     float epsilon, uint32_t row_count, void *out)
{
    uint32_t width = gains->row_count * gains->column_count;
    uint32_t threads = divide_up(width / PACK, WARP_THREADS) * WARP_THREADS;
    Grid grid = {row_count, std::min(threads, MAX_BLOCK_THREADS), sizeof(BlockReduction<float>)};
    with_type(gpu->params.dtype, [&](auto type) {
        launch(gpu, "add_norm_rows", add_norm_rows<decltype(type)>, grid, residual, addend,
               gains->values, gpu->params.norm_offset, epsilon, width, out);
    });
}

template <typename T>
__global__ void gate_rows(const T *gate_up, uint32_t width, uint32_t row_blocks, bool is_gelu,
                          T *out)
{
    size_t row = blockIdx.x / row_blocks;
    uint32_t column = (blockIdx.x % row_blocks * ROW_THREADS + threadIdx.x) * PACK;
    if (column >= width) {
        return;
    }
    Floats<PACK> gates = load(gate_up + 2 * row * width + column);
    Floats<PACK> ups = load(gate_up + (2 * row + 1) * width + column);
#pragma unroll
    for (float &value : gates.at) {
        float logit = is_gelu ? value * (GELU_LINEAR + GELU_CUBIC * value * value) : value;
        value = __fdividef(value, 1 + expf(-logit));
    }
    store(out + row * width + column, product(gates, ups));
}

inline void gate(device *gpu, const void *gate_up, uint32_t width, uint32_t row_count, void *out)
{
    uint32_t row_blocks = divide_up(width / PACK, ROW_THREADS);
    with_type(gpu->params.dtype, [&](auto type) {
        launch(gpu, "gate_rows", gate_rows<decltype(type)>, {row_count * row_blocks, ROW_THREADS},
               gate_up, width, row_blocks, gpu->params.has_gelu, out);
    });
}

} // namespace model

#endif
