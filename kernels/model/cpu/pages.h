// Where entries lie in a layer's pages, and how their values are stored there.
#ifndef KVFERRY_KERNELS_MODEL_CPU_PAGES_H
#define KVFERRY_KERNELS_MODEL_CPU_PAGES_H

#include "kernels/model/attention.h"
#include "kernels/model/cpu/loops.h"

struct page_layout {
    const struct attention_shape *shape;
    enum dtype dtype;
    size_t entry_bytes;
    size_t tile_bytes;
};

// In bytes from the start of the pages. Only plain fp8 entries have scales there.
struct entry_place {
    size_t entry;
    size_t scales;
};

static inline struct page_layout cpu_page_layout(const struct attention_shape *shape,
                                                 enum dtype dtype)
{
    return (struct page_layout){shape, dtype, entry_stride_bytes(shape, dtype),
                                tile_bytes(shape, dtype)};
}

static inline struct entry_place cpu_entry_place(const struct page_layout *layout, size_t block,
                                                 uint32_t kv_head, size_t place)
{
    size_t tile = (block * layout->shape->kv_head_count + kv_head) * layout->tile_bytes;
    size_t scales = tile + layout->shape->block_tokens * layout->entry_bytes;
    return (struct entry_place){tile + place * layout->entry_bytes,
                                scales + place * FP8_SCALES_BYTES};
}

void cpu_store_plain(const struct page_layout *layout, char *pages, uint32_t slot, uint32_t kv_head,
                     const float *key, const float *value);

// `values` are the latent and then the RoPE part, here and below.
void cpu_store_latent(const struct page_layout *layout, char *pages, uint32_t slot,
                      const float *values);
void cpu_load_fp8_latent(const struct page_layout *layout, const struct cpu_loops *loops,
                         const char *entry, float *values);

#endif
