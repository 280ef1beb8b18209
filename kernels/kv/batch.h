// The work that the pack and unpack kernels take, the same for the CPU and for CUDA.
#ifndef KVFERRY_KERNELS_KV_BATCH_H
#define KVFERRY_KERNELS_KV_BATCH_H

#include "kvferry.h"

// A token that an unpack checks but does not write.
enum {
    KV_NO_SLOT = -1
};

enum kv_direction {
    KV_PACK,   // pages to pool
    KV_UNPACK, // pool to pages
    KV_DIRECTIONS,
};

struct kv_layer {
    kvf_part parts[KVF_MAX_PARTS];
    uint32_t part_count;
    uint32_t block_tokens;
    uint32_t entry_bytes; // of all the parts
    uint32_t alignment;   // the power of two, up to 16, that divides every address and size
};

// One head of one layer of one chunk.
struct kv_cell {
    uint64_t offset; // in the pool
    uint64_t seed;
    uint64_t checksum;    // an unpack that computes another one zeroes what it wrote
    uint32_t coded_bytes; // its size under the code of codec.h, or 0 if it is raw
    uint32_t first_slot;  // where this cell's tokens begin in the batch's slots
    uint32_t span;        // CUDA: which of the batch's spans holds it
    uint16_t layer;       // index in the batch's layers
    uint16_t head;        // counted from the first that the pages hold
    uint16_t token_count;
};

// A run of the pool that one DMA may copy whole.
struct kv_span {
    uint64_t offset;
    uint64_t size_bytes;
};

struct kv_batch {
    enum kv_direction direction;
    uint8_t *pool;
    const struct kv_layer *layers;
    uint32_t layer_count;
    const struct kv_cell *cells;
    uint32_t cell_count;
    const int32_t *slots; // for each token, block * block_tokens + its place in the block
    uint32_t slot_count;
    const struct kv_span *spans; // CUDA only
    uint32_t span_count;
    uint64_t *results; // out: the checksum of each cell's entries, or its coded size
    uint16_t *scratch; // CPU: CODEC_MAX_CELL_BYTES, if anything is measured or coded
    bool measures; // a pack that writes nothing, and finds what the code would make of each cell
    bool pinned;   // CUDA: every span is pinned
    bool awaited;  // CUDA: nothing follows, so spin for the end
};

#ifdef __CUDACC__
#define KV_ANYWHERE __host__ __device__
#else
#define KV_ANYWHERE
#endif

KV_ANYWHERE static inline uint8_t *kv_part_address(const kvf_part *part, uint32_t block,
                                                   uint32_t token, uint32_t head)
{
    return (uint8_t *)part->base + block * part->block_stride + token * part->token_stride +
           head * part->head_stride;
}

#endif
