// Each loop over a segment's columns is written for the compiler to vectorise.
#include "kernels/kv/cpu_codec.h"

#include <string.h>

#include "base/util.h"
#include "kernels/kv/cpu.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): `row` is being declared
#define FOR_EACH_ROW(row) _Pragma("GCC unroll 8") for (size_t row = 0; row < CODEC_ROWS; row++)

enum {
    SIGN = 0x8000,
    MANTISSA = 0x7f,
    PREFETCH_BYTES = 8 * CODEC_SEGMENT_BYTES,
};

// The tops over and over, so that a segment's are side by side whichever channel it begins with.
struct tops {
    _Alignas(64) uint8_t bytes[CODEC_MAX_CHANNELS + CODEC_SEGMENT_VALUES];
};

static void repeat_tops(const struct codec_layout *layout, struct tops *tops)
{
    for (uint32_t filled = layout->channel_count, end = filled + CODEC_SEGMENT_VALUES; filled < end;
         filled *= 2) {
        memcpy(tops->bytes + filled, tops->bytes, MIN(filled, end - filled));
    }
}

static const uint8_t *tops_of(const struct codec_layout *layout, const struct tops *tops,
                              uint32_t segment)
{
    return tops->bytes + segment * CODEC_SEGMENT_VALUES % layout->channel_count;
}

static void choose_tops(const struct codec_layout *layout, const uint16_t *values,
                        struct tops *tops)
{
    size_t channel_count = layout->channel_count;
    uint16_t largest[CODEC_MAX_CHANNELS];
    memset(largest, 0, channel_count * sizeof *largest);
    for (size_t token = (layout->token_count - 1) % CODEC_SAMPLE_STRIDE;
         token < layout->token_count; token += CODEC_SAMPLE_STRIDE) {
        for (size_t i = 0; i < channel_count; i++) {
            uint16_t magnitude = values[token * channel_count + i] & (SIGN - 1);
            largest[i] = MAX(largest[i], magnitude);
        }
    }
    for (size_t i = 0; i < channel_count; i++) {
        tops->bytes[i] = codec_top(largest[i]);
    }
    repeat_tops(layout, tops);
}

INLINE uint8_t drop_of(uint16_t value, uint8_t top)
{
    return (uint8_t)(top - (uint8_t)(value >> 7));
}

uint32_t KV_CPU(measure)(const struct codec_layout *layout, const uint16_t *values)
{
    struct tops tops;
    choose_tops(layout, values, &tops);
    uint32_t exception_count = 0;
    for (uint32_t segment = 0; segment < layout->segment_count; segment++) {
        const uint8_t *own_tops = tops_of(layout, &tops, segment);
        uint16_t count = 0;
        for (size_t i = 0; i < CODEC_SEGMENT_VALUES; i++) {
            count = (uint16_t)(count + (drop_of(values[i], own_tops[i]) >= 1 << CODEC_DROP_BITS));
        }
        exception_count += count;
        values += CODEC_SEGMENT_VALUES;
    }
    return codec_stored_bytes(layout, exception_count);
}

// `marks` gets a byte for each column, with a bit for each row that is an exception.
INLINE void encode_segment(const uint16_t *restrict values, const uint8_t *restrict tops,
                           uint8_t *restrict stored, uint8_t *restrict drops,
                           uint8_t *restrict marks)
{
    for (size_t i = 0; i < CODEC_SEGMENT_VALUES; i++) {
        stored[i] = (uint8_t)((values[i] & SIGN) >> 8 | (values[i] & MANTISSA));
        drops[i] = drop_of(values[i], tops[i]);
    }
    uint8_t *planes = stored + CODEC_SEGMENT_VALUES;
    for (size_t column = 0; column < CODEC_COLUMNS; column++) {
        uint8_t own[CODEC_ROWS];
        uint8_t mark = 0;
        FOR_EACH_ROW(row) {
            own[row] = drops[row * CODEC_COLUMNS + column];
            mark = (uint8_t)(mark | (own[row] >= 1 << CODEC_DROP_BITS ? 1 << row : 0));
        }
        marks[column] = mark;
#pragma GCC unroll 3
        for (size_t p = 0; p < CODEC_DROP_BITS; p++) {
            planes[p * CODEC_COLUMNS + column] =
                (uint8_t)CODEC_PLANE(1, p, own[2 * p], own[2 * p + 1], own[6], own[7]);
        }
    }
}

// Appends a segment's exceptions, column by column, and returns how many. `exceptions` must have
// room for a few more: listing some whether they are there or not spares most wrong branches.
INLINE uint32_t list_exceptions(const uint8_t *drops, const uint64_t *marks, uint32_t first_place,
                                uint16_t *exceptions)
{
    enum {
        BLIND = 2,
        WORD_COLUMNS = sizeof *marks
    };
    uint32_t count = 0;
    for (uint32_t word = 0; word < CODEC_COLUMNS / WORD_COLUMNS; word++) {
        uint64_t left = marks[word];
        do {
            for (int i = 0; i < BLIND; i++) {
                uint32_t bit = (uint32_t)__builtin_ctzll(left | (uint64_t)1 << 63);
                uint32_t place = bit % 8 * CODEC_COLUMNS + word * WORD_COLUMNS + bit / 8;
                exceptions[count] = codec_exception(first_place + place, drops[place]);
                count += left != 0;
                left &= left - 1;
            }
        } while (left != 0);
    }
    return count;
}

void KV_CPU(encode)(const struct codec_layout *layout, const uint16_t *values, uint8_t *stored,
                    uint32_t stored_bytes)
{
    struct tops tops;
    choose_tops(layout, values, &tops);
    memset(stored, 0, layout->segments);
    memcpy(stored, tops.bytes, layout->channel_count);
    uint16_t *exceptions = (uint16_t *)(stored + layout->exceptions);
    uint32_t capacity = (stored_bytes - layout->exceptions) / sizeof *exceptions;
    uint32_t count = 0;
    for (uint32_t segment = 0; segment < layout->segment_count; segment++) {
        _Alignas(64) uint8_t drops[CODEC_SEGMENT_VALUES];
        _Alignas(64) uint64_t marks[CODEC_COLUMNS / sizeof(uint64_t)];
        uint16_t listed[CODEC_SEGMENT_VALUES + 1];
        encode_segment(values + segment * CODEC_SEGMENT_VALUES, tops_of(layout, &tops, segment),
                       stored + layout->segments + segment * CODEC_SEGMENT_BYTES, drops,
                       (uint8_t *)marks);
        uint32_t listed_count = list_exceptions(
            drops, marks, segment % CODEC_SECTION_SEGMENTS * CODEC_SEGMENT_VALUES, listed);
        listed_count = MIN(listed_count, capacity - count);
        memcpy(exceptions + count, listed, listed_count * sizeof *listed);
        count += listed_count;
        ((uint32_t *)(stored + layout->ends))[segment / CODEC_SECTION_SEGMENTS] = count;
    }
    memset(exceptions + count, 0, (capacity - count) * sizeof *exceptions);
}

// `drops` has the high bits that the exceptions gave, and is left all zeros.
INLINE void decode_segment(const uint8_t *restrict stored, const uint8_t *restrict tops,
                           uint8_t *restrict drops, uint16_t *restrict values)
{
    const uint8_t *planes = stored + CODEC_SEGMENT_VALUES;
    for (size_t column = 0; column < CODEC_COLUMNS; column++) {
        FOR_EACH_ROW(row) {
            size_t i = row * CODEC_COLUMNS + column;
            uint8_t low =
                (uint8_t)CODEC_DROP(1, row, planes[column], planes[CODEC_COLUMNS + column],
                                    planes[2 * CODEC_COLUMNS + column]);
            uint8_t exponent = (uint8_t)(tops[i] - (drops[i] | low));
            drops[i] = 0;
            values[i] =
                (uint16_t)((stored[i] << 8 & SIGN) | exponent << 7 | (stored[i] & MANTISSA));
        }
    }
}

void KV_CPU(decode)(const struct codec_layout *layout, const uint8_t *stored, uint32_t stored_bytes,
                    uint16_t *values)
{
    struct tops tops;
    memcpy(tops.bytes, stored, layout->channel_count);
    repeat_tops(layout, &tops);
    const uint32_t *ends = (const uint32_t *)(stored + layout->ends);
    const uint16_t *exceptions = (const uint16_t *)(stored + layout->exceptions);
    uint32_t capacity = (stored_bytes - layout->exceptions) / sizeof *exceptions;
    _Alignas(64) uint8_t drops[CODEC_SECTION_VALUES] = {0};
    for (uint32_t segment = 0, next = 0; segment < layout->segment_count; segment++) {
        uint32_t in_section = segment % CODEC_SECTION_SEGMENTS;
        uint32_t end = in_section == 0 ? ends[segment / CODEC_SECTION_SEGMENTS] : 0;
        for (end = MIN(end, capacity); next < end; next++) {
            drops[codec_exception_place(exceptions[next])] = codec_exception_drop(exceptions[next]);
        }
        const uint8_t *own = stored + layout->segments + segment * CODEC_SEGMENT_BYTES;
        for (size_t line = 0; line < CODEC_SEGMENT_BYTES; line += 64) {
            __builtin_prefetch(own + PREFETCH_BYTES + line);
        }
        decode_segment(own, tops_of(layout, &tops, segment),
                       drops + in_section * CODEC_SEGMENT_VALUES,
                       values + segment * CODEC_SEGMENT_VALUES);
    }
}
