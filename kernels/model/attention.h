// What attention works on: a step's rows and sequences, and the pages that hold their KV.
//
// A layer's pages are [block][kv head] *tiles*. A tile is [token][entry], and with fp8 keys and
// values then [token][key's scale, value's scale]. The kinds of entry:
//
//   plain         key, value      each `head_dim` values of the device's dtype
//   plain, fp8    key, value      each `head_dim` E4M3 values; the two scales are bfloat16
//   latent        latent, RoPE    `head_dim` values of the device's dtype in all
//   latent, fp8   `latent_dim` E4M3 values; a float32 scale for each FP8_GROUP of them, padded with
//                 zeros to 16 bytes; the RoPE part in float16 if that is the dtype, else bfloat16
//
// A scale is the largest size among its values, at least FP8_LEAST_SIZE, over FP8_LARGEST; one in
// bfloat16 is rounded up. A value is divided by its scale, and rounded to the nearest E4M3.
#ifndef KVFERRY_KERNELS_MODEL_ATTENTION_H
#define KVFERRY_KERNELS_MODEL_ATTENTION_H

#include <stdint.h>

#include "kernels/model/dtype.h"

#define FP8_LARGEST 448.0F
#define FP8_LEAST_SIZE 0x1p-20F

enum {
    MAX_HEAD_DIM = 256,
    MAX_LATENT_DIM = 512,
    MAX_LATENT_ROPE_DIM = 64,
    MAX_KEY_DIM = MAX_LATENT_DIM + MAX_LATENT_ROPE_DIM,
    FP8_GROUP = 128,
    FP8_SCALES_BYTES = 4, // of a plain entry
    TILE_ALIGNMENT = 16,
    TURN_KEY_MULTIPLE = 64,
    CARRY_EXTRA_FLOATS = 16,
    NO_SLOT = -1,
};

// A token to compute.
struct batch_row {
    int32_t token; // below 0: the token of draw number -1 - token of the step before
    uint32_t position;
    int32_t slot; // block * block_tokens + place in the block; NO_SLOT in padding
};

// Its rows are the last `row_count` of its `token_count` tokens. Padding has one row and no tokens.
struct batch_sequence {
    uint32_t first_row;
    uint32_t row_count;
    uint32_t token_count;

    // Where its table begins in the batch's `blocks`. That may be before their start, since only
    // the entries for tokens that one of its rows sees are read.
    int32_t first_block;
};

struct batch {
    const struct batch_row *rows;
    const struct batch_sequence *sequences; // in the order of their rows
    const int32_t *blocks;
    uint32_t row_count;
    uint32_t sequence_count;
    uint32_t single_count; // this many sequences come first and have one row each
    uint32_t most_rows;    // of any sequence
};

struct attention_shape {
    uint32_t head_count;
    uint32_t kv_head_count;
    uint32_t head_dim;      // of queries and keys
    uint32_t block_tokens;  // a power of two
    uint32_t window_tokens; // a token sees itself and window_tokens - 1 before; 0: all before
    float scale;            // of the scores

    // If not 0 there is one KV head and no window, and the value is this much of the key's front.
    // A row of queries then has no keys and values behind it.
    uint32_t latent_dim;
    bool is_fp8;
};

// One sequence's attention to a run of its keys, for when they are not all on the device at once.
// Its turns come in the order of their keys, with no gap and no window. All but the last end at a
// multiple of TURN_KEY_MULTIPLE and of the block size, and no later than `first_position`.
struct turn {
    uint32_t first_row;
    uint32_t row_count;
    uint32_t first_position; // of that row
    uint32_t first_key;
    uint32_t end_key;      // in the last turn, first_position + row_count
    const int32_t *blocks; // from that of `first_key` on

    // From one turn to the next: value_dim + CARRY_EXTRA_FLOATS for each head of each of its rows.
    // The first turn, which begins at key 0, takes it with any content.
    float *carry;
};

// What `latent_write` works on, in rows.
struct latent_rows {
    const void *latents; // [latent, RoPE], as projected
    const void *queries; // [head][`plain_dim` values, RoPE], likewise
    void *absorbed;      // [head][head_dim]: the queries for attention
    uint32_t plain_dim;
};

static inline uint32_t value_dim(const struct attention_shape *shape)
{
    return shape->latent_dim ? shape->latent_dim : shape->head_dim;
}

// Where the RoPE part of a latent fp8 entry begins.
static inline uint32_t fp8_rope_offset(uint32_t latent_dim)
{
    uint32_t scales_bytes = (latent_dim + FP8_GROUP - 1) / FP8_GROUP * (uint32_t)sizeof(float);
    return latent_dim + (scales_bytes + TILE_ALIGNMENT - 1) / TILE_ALIGNMENT * TILE_ALIGNMENT;
}

// From one token's entry to the next.
static inline uint32_t entry_stride_bytes(const struct attention_shape *shape, enum dtype dtype)
{
    if (shape->latent_dim && shape->is_fp8) {
        return fp8_rope_offset(shape->latent_dim) + 2 * (shape->head_dim - shape->latent_dim);
    }
    uint32_t value_bytes = shape->is_fp8 ? 1 : (uint32_t)dtype_bytes(dtype);
    return (shape->latent_dim ? 1 : 2) * shape->head_dim * value_bytes;
}

// Of a token's scales, where they lie apart from its entry.
static inline uint32_t scales_apart_bytes(const struct attention_shape *shape)
{
    return shape->is_fp8 && !shape->latent_dim ? FP8_SCALES_BYTES : 0;
}

static inline uint32_t tile_bytes(const struct attention_shape *shape, enum dtype dtype)
{
    uint32_t bytes =
        shape->block_tokens * (entry_stride_bytes(shape, dtype) + scales_apart_bytes(shape));
    return (bytes + TILE_ALIGNMENT - 1) / TILE_ALIGNMENT * TILE_ALIGNMENT;
}

#endif
