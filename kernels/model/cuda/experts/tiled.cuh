// The experts' product on the tensor cores.
//
// The depth is cut into slices, which pass through a ring of stages in shared memory. A stage has a
// *line* for each of the tile's rows, and then one for each column. A line is made of *pieces* of
// 16 bytes, shuffled by the line's number so that eight lines are read without a bank conflict.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_TILED_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_TILED_CUH

#include "kernels/model/cuda/experts/product.cuh"
#include "kernels/model/cuda/ptx.cuh"

namespace model
{

template <uint32_t TILE_ROWS, uint32_t TILE_COLUMNS, uint32_t SLICE_DEPTH, uint32_t STAGE_COUNT,
          uint32_t WARPS_DOWN, uint32_t WARPS_ACROSS>
struct ExpertTiling {
    static constexpr uint32_t SIDE = 16; // of what one load of matrices brings
    static constexpr uint32_t PIECE_BYTES = sizeof(uint4);
    static constexpr uint32_t SHUFFLED_LINES = 8;

    static constexpr uint32_t ROWS = TILE_ROWS;
    static constexpr uint32_t COLUMNS = TILE_COLUMNS;
    static constexpr uint32_t DEPTH = SLICE_DEPTH;
    static constexpr uint32_t STAGES = STAGE_COUNT;
    static constexpr uint32_t THREADS = WARPS_DOWN * WARPS_ACROSS * WARP_THREADS;
    static constexpr uint32_t WARP_ROWS = ROWS / WARPS_DOWN;
    static constexpr uint32_t WARP_COLUMNS = COLUMNS / WARPS_ACROSS;
    static constexpr uint32_t STEPS = DEPTH / SIDE;

    static constexpr uint32_t LINE_PIECES = DEPTH / PACK;
    static constexpr uint32_t LINE_BYTES = LINE_PIECES * PIECE_BYTES;
    static constexpr uint32_t STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES;
    static constexpr uint32_t SHARED_BYTES = STAGES * STAGE_BYTES;

    static_assert(LINE_PIECES % SHUFFLED_LINES == 0 && STAGES >= 2);

    __device__ static uint32_t offset_of(uint32_t line, uint32_t piece)
    {
        return line * LINE_BYTES + (piece ^ line % SHUFFLED_LINES) * PIECE_BYTES;
    }

    __device__ static uint32_t first_warp_row()
    {
        return warp_index() / WARPS_ACROSS * WARP_ROWS;
    }

    __device__ static uint32_t first_warp_column()
    {
        return warp_index() % WARPS_ACROSS * WARP_COLUMNS;
    }

    // Of every eight lines, each lane of a quad gets the sums of two. Columns are dealt to the
    // lines so that all of a lane's are neighbours.
    __device__ static uint32_t column_of(uint32_t line)
    {
        uint32_t within = line % WARP_COLUMNS;
        return line - within + within % 8 / 2 * (WARP_COLUMNS / 4) + within / 8 * 2 + within % 2;
    }
};

// A thread copies the same piece of several lines.
template <typename Tiling> class SliceCopier
{
    static constexpr uint32_t PASS_LINES = Tiling::THREADS / Tiling::LINE_PIECES;
    static constexpr uint32_t ROW_PASSES = Tiling::ROWS / PASS_LINES;
    static constexpr uint32_t PASSES = ROW_PASSES + Tiling::COLUMNS / PASS_LINES;

    static_assert(Tiling::ROWS % PASS_LINES == 0 && Tiling::COLUMNS % PASS_LINES == 0);
    static_assert(PASS_LINES % Tiling::SHUFFLED_LINES == 0);

    const uint4 *in;
    const uint4 *matrix;
    uint32_t starts[PASSES]; // of the lines' sources, in pieces
    uint32_t depth_pieces;
    uint32_t row_count;

    __device__ static uint32_t line_in(uint32_t pass)
    {
        return threadIdx.x / Tiling::LINE_PIECES + pass * PASS_LINES;
    }

  public:
    __device__ SliceCopier(const ExpertProduct &product, const ExpertTile &tile)
        : in(static_cast<const uint4 *>(product.in)),
          matrix(static_cast<const uint4 *>(tile.matrix)), depth_pieces(product.depth / PACK),
          row_count(tile.choice_count)
    {
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; pass++) {
            uint32_t line = line_in(pass);
            uint32_t row = pass < ROW_PASSES
                               ? tile.choices[min(line, row_count - 1)] / product.choices_per_row
                               : product.matrix_row(tile.first_column +
                                                    Tiling::column_of(line - Tiling::ROWS));
            starts[pass] = row * depth_pieces;
        }
    }

    // One of `part_count` shares of the slice. What lies past the rows or the depth becomes zeros.
    __device__ void copy(uint32_t slice, uint32_t stage, uint32_t part, uint32_t part_count) const
    {
        uint32_t piece = threadIdx.x % Tiling::LINE_PIECES;
        uint32_t source = slice * Tiling::LINE_PIECES + piece;
        bool is_inside = source < depth_pieces;
        source = is_inside ? source : 0;
        uint32_t first_target = stage + Tiling::offset_of(line_in(0), piece);
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; pass++) {
            if (pass * part_count / PASSES == part) {
                bool is_row = pass < ROW_PASSES;
                copy_async(first_target + pass * PASS_LINES * Tiling::LINE_BYTES,
                           (is_row ? in : matrix) + (starts[pass] + source),
                           is_inside && (!is_row || line_in(pass) < row_count));
            }
        }
    }
};

// A warp's operands for one step through the depth.
template <typename Tiling> struct ExpertOperands {
    static constexpr uint32_t DOWN = Tiling::WARP_ROWS / Tiling::SIDE;
    static constexpr uint32_t ACROSS = Tiling::WARP_COLUMNS / Tiling::SIDE;

    using Sums = float[DOWN][2 * ACROSS][4];

    uint32_t rows[DOWN][4];
    uint32_t columns[ACROSS][4];

    __device__ void read(uint32_t stage, uint32_t step)
    {
        constexpr uint32_t STRIDE_BYTES = Tiling::SIDE * Tiling::LINE_BYTES;
        uint32_t lane = lane_index();
        uint32_t row =
            Tiling::offset_of(Tiling::first_warp_row() + lane % 16, 2 * step + lane / 16);
        uint32_t column =
            Tiling::offset_of(Tiling::ROWS + Tiling::first_warp_column() + lane / 16 * 8 + lane % 8,
                              2 * step + lane / 8 % 2);
#pragma unroll
        for (uint32_t i = 0; i < DOWN; i++) {
            load_matrices(rows[i], stage + row + i * STRIDE_BYTES);
        }
#pragma unroll
        for (uint32_t i = 0; i < ACROSS; i++) {
            load_matrices(columns[i], stage + column + i * STRIDE_BYTES);
        }
    }

    template <typename T> __device__ void add_to(Sums &sums) const
    {
#pragma unroll
        for (uint32_t i = 0; i < DOWN; i++) {
#pragma unroll
            for (uint32_t j = 0; j < ACROSS; j++) {
                multiply_add<T>(sums[i][2 * j], rows[i], columns[j][0], columns[j][1]);
                multiply_add<T>(sums[i][2 * j + 1], rows[i], columns[j][2], columns[j][3]);
            }
        }
    }
};

// Operands are read a step ahead. So the barrier before a slice's last step both shows the next
// slice and frees this one's stage, which is filled again bit by bit during the steps that follow.
template <typename T, typename Tiling>
__device__ void sum_tile(const ExpertProduct &product, const ExpertTile &tile,
                         typename ExpertOperands<Tiling>::Sums &sums)
{
    constexpr uint32_t AHEAD = Tiling::STAGES - 1;
    constexpr uint32_t LAST_STEP = Tiling::STEPS - 1;
    SliceCopier<Tiling> copier(product, tile);
    const uint32_t first_stage = shared_address(&shared_memory<uint4>());
    const uint32_t last_stage = first_stage + AHEAD * Tiling::STAGE_BYTES;
#pragma unroll
    for (uint32_t slice = 0; slice < AHEAD; slice++) {
        copier.copy(slice, first_stage + slice * Tiling::STAGE_BYTES, 0, 1);
        commit_copies();
    }
    await_copies<AHEAD - 1>();
    __syncthreads();
    uint32_t stage = first_stage;
    uint32_t free_stage = last_stage;
    ExpertOperands<Tiling> operands[2];
    operands[0].read(stage, 0);
#pragma unroll 1
    for (uint32_t slice = 0; slice * Tiling::DEPTH < product.depth; slice++) {
#pragma unroll
        for (uint32_t step = 0; step < LAST_STEP; step++) {
            operands[(step + 1) % 2].read(stage, step + 1);
            copier.copy(slice + AHEAD, free_stage, step, LAST_STEP);
            operands[step % 2].template add_to<T>(sums);
        }
        commit_copies();
        await_copies<AHEAD - 1>();
        __syncthreads();
        free_stage = stage;
        stage = stage == last_stage ? first_stage : stage + Tiling::STAGE_BYTES;
        operands[0].read(stage, 0);
        operands[1].template add_to<T>(sums);
    }
    await_copies<0>();
}

// Those of COUNT neighbouring values that lie before `width`, which is a multiple of PACK.
template <typename T, uint32_t COUNT>
__device__ void store_within(T *row, uint32_t first, uint32_t width, const float (&values)[COUNT])
{
    constexpr uint32_t AT_ONCE = COUNT < PACK ? COUNT : PACK;
#pragma unroll
    for (uint32_t done = 0; done < COUNT; done += AT_ONCE) {
        Floats<AT_ONCE> some;
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            some.at[i] = values[done + i];
        }
        if (first + done < width) {
            store(row + first + done, some);
        }
    }
}

// `half` tells which of a lane's two rows in these sums it is.
template <typename T, uint32_t PAIRS>
__device__ void store_sums(const ExpertProduct &product, size_t choice, uint32_t column,
                           const float (&sums)[PAIRS][4], uint32_t half)
{
    T *out = static_cast<T *>(product.out);
    if (product.is_gated) {
        uint32_t width = product.column_count / 2;
        float values[PAIRS];
#pragma unroll
        for (uint32_t i = 0; i < PAIRS; i++) {
            values[i] = gated(sums[i][2 * half], sums[i][2 * half + 1]);
        }
        store_within(out + choice * width, column / 2, width, values);
    } else {
        float values[2 * PAIRS];
#pragma unroll
        for (uint32_t i = 0; i < 2 * PAIRS; i++) {
            values[i] = sums[i / 2][2 * half + i % 2];
        }
        store_within(out + choice * product.column_count, column, product.column_count, values);
    }
}

template <typename T, typename Tiling>
__global__ __launch_bounds__(Tiling::THREADS) void multiply_experts(const ExpertProduct product)
{
#if HAS_MATRIX_INSTRUCTIONS
    ExpertTile tile = find_tile<Tiling::ROWS, Tiling::COLUMNS>(product);
    if (tile.choice_count == 0) {
        return;
    }
    typename ExpertOperands<Tiling>::Sums sums = {};
    sum_tile<T, Tiling>(product, tile, sums);
    uint32_t column = tile.first_column + Tiling::first_warp_column() +
                      lane_index() % 4 * (Tiling::WARP_COLUMNS / 4);
    constexpr uint32_t LANE_ROWS = Tiling::WARP_ROWS / 8;
    uint32_t first_row = Tiling::first_warp_row() + lane_index() / 4;
    uint32_t choices[LANE_ROWS]; // all read before the first store, which they could not pass
#pragma unroll
    for (uint32_t i = 0; i < LANE_ROWS; i++) {
        choices[i] = tile.choices[min(first_row + 8 * i, tile.choice_count - 1)];
    }
#pragma unroll
    for (uint32_t i = 0; i < LANE_ROWS; i++) {
        if (first_row + 8 * i < tile.choice_count) {
            store_sums<T>(product, choices[i], column, sums[i / 2], i % 2);
        }
    }
#endif
}

} // namespace model

#endif
