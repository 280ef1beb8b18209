// Chooses the kernel for the experts' products, and its grid, from the count of choices alone.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_KERNELS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_KERNELS_CUH

#include "kernels/model/cuda/device.cuh"
#include "kernels/model/cuda/experts/plain.cuh"
#include "kernels/model/cuda/experts/tiled.cuh"

namespace model
{

struct ExpertKernel {
    void (*function)(ExpertProduct);
    uint32_t rows;
    uint32_t columns;
    uint32_t threads;
    uint32_t shared_bytes;

    template <typename Tiling> static ExpertKernel of(void (*function)(ExpertProduct))
    {
        return {function, Tiling::ROWS, Tiling::COLUMNS, Tiling::THREADS, Tiling::SHARED_BYTES};
    }
};

// Each fits the 99 KiB of shared memory that a block can have on every GPU from Ampere on.
using ShortExpertTiling = ExpertTiling<16, 64, 128, 4, 1, 4>;
using MiddleExpertTiling = ExpertTiling<64, 128, 64, 4, 1, 4>;
using TallExpertTiling = ExpertTiling<128, 128, 64, 3, 2, 2>;

// From the fewest rows to the most.
struct ExpertKernels {
    ExpertKernel by_rows[3];
    uint32_t count;
};

template <typename T, typename... Tilings> ExpertKernels tiled_expert_kernels()
{
    return {{ExpertKernel::of<Tilings>(multiply_experts<T, Tilings>)...}, sizeof...(Tilings)};
}

inline kvf_status prepare_expert_kernels(const device *gpu, ExpertKernels &kernels)
{
    with_type(gpu->params.dtype, [&](auto value) {
        using T = decltype(value);
        kernels = {{ExpertKernel::of<PlainExpertTiling>(multiply_experts_plainly<T>)}, 1};
        if constexpr (!std::is_same_v<T, float>) {
            if (gpu->has_matrix_kernels) {
                kernels = tiled_expert_kernels<T, ShortExpertTiling, MiddleExpertTiling,
                                               TallExpertTiling>();
            }
        }
    });
    for (uint32_t i = 0; i < kernels.count; i++) {
        if (kernels.by_rows[i].shared_bytes > 0) {
            STATUS_TRY(grant_shared_memory(kernels.by_rows[i]));
        }
    }
    return KVF_OK;
}

// The shortest tile that has room to spare for an average expert, so that most weights are read
// once.
inline const ExpertKernel &choose_kernel(const ExpertKernels &kernels, uint32_t choice_count,
                                         uint32_t expert_count)
{
    uint32_t wanted_rows = (choice_count + choice_count / 3) / expert_count;
    uint32_t index = 0;
    while (index + 1 < kernels.count && kernels.by_rows[index].rows < wanted_rows) {
        index++;
    }
    return kernels.by_rows[index];
}

inline void launch_product(device *gpu, const ExpertKernels &kernels, const ExpertProduct &product,
                           uint32_t choice_count)
{
    uint32_t expert_count = gpu->params.routing.expert_count;
    const ExpertKernel &kernel = choose_kernel(kernels, choice_count, expert_count);
    uint32_t blocks = most_runs(choice_count, expert_count, kernel.rows) *
                      divide_up(product.column_count, kernel.columns);
    launch(gpu, "multiply_experts", kernel.function, {blocks, kernel.threads, kernel.shared_bytes},
           product);
}

} // namespace model

#endif
