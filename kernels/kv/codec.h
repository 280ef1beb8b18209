// The lossless code for cells of bfloat16. docs/formats.md draws it.
//
// Within a *channel*, which is one place in every token's entry, nearly all exponents lie among the
// eight below a *top*. So a value keeps its sign and mantissa, and the low three bits of its *drop*
// from that top. The few drops that have higher bits are listed as *exceptions*. All else has a
// fixed width, so every thread and vector lane knows where its bits are.
#ifndef KVFERRY_KERNELS_KV_CODEC_H
#define KVFERRY_KERNELS_KV_CODEC_H

#include "kernels/kv/batch.h"
#include "kernels/kv/shard.h"

enum {
    CODEC_MAX_ENTRY_BYTES = 4096,
    CODEC_MAX_CHANNELS = CODEC_MAX_ENTRY_BYTES / 2,
    CODEC_MAX_CELL_BYTES = CODEC_MAX_ENTRY_BYTES * KVF_MAX_CHUNK_TOKENS,

    // A segment is a kibibyte of values, as in XXH3, seen as rows and columns.
    CODEC_ROWS = 8,
    CODEC_COLUMNS = 64,
    CODEC_SEGMENT_VALUES = CODEC_ROWS * CODEC_COLUMNS,
    CODEC_DROP_BITS = 3, // and so as many planes, with a byte for each column
    CODEC_SEGMENT_BYTES = CODEC_SEGMENT_VALUES + CODEC_DROP_BITS * CODEC_COLUMNS,

    // An exception is a place in its section, and above that the drop's other five bits.
    CODEC_PLACE_BITS = 11,
    CODEC_SECTION_VALUES = 1 << CODEC_PLACE_BITS,
    CODEC_SECTION_SEGMENTS = CODEC_SECTION_VALUES / CODEC_SEGMENT_VALUES,

    // A writer takes the tops from every eighth token, counting back from the last, and rounds up
    // where the largest value is in the last quarter of its exponent.
    CODEC_SAMPLE_STRIDE = 8,
    CODEC_TOP_HEADROOM = 32,
};

// The parts of a coded cell. It begins with the tops; the other offsets are in bytes.
struct codec_layout {
    uint32_t channel_count;
    uint32_t token_count;
    uint32_t segment_count;
    uint32_t section_count;
    uint32_t ends; // for each section, how many exceptions there are up to its end
    uint32_t segments;
    uint32_t exceptions;
};

KV_ANYWHERE static inline bool codec_takes(uint32_t entry_bytes)
{
    return entry_bytes % 16 == 0 && entry_bytes <= CODEC_MAX_ENTRY_BYTES;
}

KV_ANYWHERE static inline uint32_t codec_padded(uint32_t size, uint32_t multiple)
{
    return (size + multiple - 1) / multiple * multiple;
}

KV_ANYWHERE static inline struct codec_layout codec_lay_out(uint32_t entry_bytes,
                                                            uint32_t token_count)
{
    struct codec_layout layout;
    layout.channel_count = entry_bytes / 2;
    layout.token_count = token_count;
    uint32_t value_count = layout.channel_count * token_count;
    layout.segment_count = codec_padded(value_count, CODEC_SEGMENT_VALUES) / CODEC_SEGMENT_VALUES;
    layout.section_count = codec_padded(value_count, CODEC_SECTION_VALUES) / CODEC_SECTION_VALUES;
    layout.ends = codec_padded(layout.channel_count, CODEC_COLUMNS);
    layout.segments = layout.ends + codec_padded(layout.section_count * 4, CODEC_COLUMNS);
    layout.exceptions = layout.segments + layout.segment_count * CODEC_SEGMENT_BYTES;
    return layout;
}

KV_ANYWHERE static inline uint32_t codec_stored_bytes(const struct codec_layout *layout,
                                                      uint32_t exception_count)
{
    return codec_padded(layout->exceptions + 2 * exception_count, CELL_ALIGNMENT);
}

// `largest` is the bits of the largest sampled value, without its sign.
KV_ANYWHERE static inline uint8_t codec_top(uint32_t largest)
{
    return (uint8_t)((largest + CODEC_TOP_HEADROOM) >> 7);
}

KV_ANYWHERE static inline uint16_t codec_exception(uint32_t place, uint32_t drop)
{
    return (uint16_t)(drop >> CODEC_DROP_BITS << CODEC_PLACE_BITS | place);
}

KV_ANYWHERE static inline uint32_t codec_exception_place(uint32_t exception)
{
    return exception % CODEC_SECTION_VALUES;
}

KV_ANYWHERE static inline uint8_t codec_exception_drop(uint32_t exception)
{
    return (uint8_t)(exception >> CODEC_PLACE_BITS << CODEC_DROP_BITS);
}

// These two work on each byte of an unsigned type, of which ONES has the lowest bits. A column's
// byte in plane p holds the drops of rows 2p and 2p + 1, and bit p of those of rows 6 and 7.
#define CODEC_PLANE(ONES, p, even, odd, row_6, row_7)                                              \
    (((even) & (ONES)*7) | ((odd) & (ONES)*7) << 3 | ((row_6) >> (p) & (ONES)) << 6 |              \
     ((row_7) >> (p) & (ONES)) << 7)

#define CODEC_DROP(ONES, row, plane_0, plane_1, plane_2)                                           \
    ((row) < 6 ? ((row) < 2   ? (plane_0)                                                          \
                  : (row) < 4 ? (plane_1)                                                          \
                              : (plane_2)) >>                                                      \
                         (row) % 2 * 3 &                                                           \
                     (ONES)*7                                                                      \
               : ((plane_0) >> (row) & (ONES)) | ((plane_1) >> (row) & (ONES)) << 1 |              \
                     ((plane_2) >> (row) & (ONES)) << 2)

#endif
