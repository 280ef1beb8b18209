// Reads any kind of entry from the pages, a pack of columns at a time.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_ENTRY_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_ATTENTION_ENTRY_CUH

#include "kernels/model/cuda/attention/tile.cuh"
#include "kernels/model/cuda/fp8.cuh"

namespace model
{

template <typename T, bool IS_FP8> struct Entry {
    const uint8_t *bytes;
    uint32_t scales; // of a plain fp8 entry

    __device__ static Entry at(const Attention &launch, uint32_t block, uint32_t kv_head,
                               uint32_t token)
    {
        const PageLayout &layout = launch.layout;
        Entry entry = {launch.pages + layout.entry(block, kv_head, token), 0};
        if (IS_FP8 && layout.latent_dim == 0) {
            const uint8_t *place = launch.pages + layout.scales(block, kv_head, token);
            entry.scales = *reinterpret_cast<const uint32_t *>(place);
        }
        return entry;
    }

    __device__ Floats<PACK> read(const Attention &launch, EntryPart part, uint32_t column) const
    {
        uint32_t latent_dim = launch.layout.latent_dim;
        uint32_t index = latent_dim > 0 ? column : part * launch.head_dim + column;
        if constexpr (!IS_FP8) {
            return load(reinterpret_cast<const T *>(bytes) + index);
        } else if (latent_dim == 0) {
            return load_fp8(bytes + index, widen<__nv_bfloat16>(scales, part));
        } else if (part == VALUES || column < latent_dim) {
            const float *group_scales = reinterpret_cast<const float *>(bytes + latent_dim);
            return load_fp8(bytes + index, group_scales[column / FP8_GROUP]);
        } else {
            const auto *rope =
                reinterpret_cast<const Fp8Rope<T> *>(bytes + launch.layout.rope_offset);
            auto low = load<FP8_ROPE_PACK>(rope + column - latent_dim);
            auto high = load<FP8_ROPE_PACK>(rope + column - latent_dim + FP8_ROPE_PACK);
            return {low.at[0],  low.at[1],  low.at[2],  low.at[3],
                    high.at[0], high.at[1], high.at[2], high.at[3]};
        }
    }
};

} // namespace model

#endif
