// Where entries lie in a layer's pages.
#ifndef KVFERRY_KERNELS_MODEL_CPU_PAGES_H
#define KVFERRY_KERNELS_MODEL_CPU_PAGES_H

#include "kernels/model/attention.h"

// Where a head's key lies in the pages, in values. Its value follows.
static inline size_t cpu_key_index(const struct attention_shape *shape, size_t block,
                                   uint32_t kv_head, uint32_t place)
{
    return ((block * shape->kv_head_count + kv_head) * shape->block_tokens + place) * 2 *
           shape->head_dim;
}

#endif
