#include "tests/support/codec_reference.h"

#include <string.h>

#include "base/util.h"

static uint32_t value_at(const uint8_t *entries, uint32_t index, uint32_t value_count)
{
    return index < value_count ? entries[2 * index] | (uint32_t)entries[2 * index + 1] << 8 : 0;
}

static void put_drop(uint8_t *planes, uint32_t row, uint32_t column, uint32_t drop)
{
    for (uint32_t bit = 0; bit < 3; bit++) {
        uint32_t plane = row < 6 ? row / 2 : bit;
        uint32_t shift = row < 6 ? row % 2 * 3 + bit : row;
        planes[plane * 64 + column] |= (uint8_t)((drop >> bit & 1) << shift);
    }
}

uint32_t reference_encode(const uint8_t *entries, uint32_t channel_count, uint32_t token_count,
                          uint8_t *stored)
{
    uint32_t value_count = channel_count * token_count;
    uint32_t segment_count = (uint32_t)divide_up(value_count, 512);
    uint8_t *ends = stored + round_up(channel_count, 64);
    uint8_t *segments = ends + round_up(4 * divide_up(segment_count, 4), 64);
    uint8_t *exceptions = segments + segment_count * 704;
    memset(stored, 0, (size_t)(exceptions - stored));
    for (uint32_t channel = 0; channel < channel_count; channel++) {
        uint32_t largest = 0;
        for (int64_t token = token_count - 1; token >= 0; token -= 8) {
            uint32_t value =
                value_at(entries, (uint32_t)token * channel_count + channel, value_count);
            largest = MAX(largest, value & 0x7fff);
        }
        stored[channel] = (uint8_t)((largest + 32) >> 7);
    }
    uint32_t count = 0;
    for (uint32_t i = 0; i < segment_count * 512; i++) {
        uint32_t segment = i / 512;
        uint32_t column = i % 512 / 8;
        uint32_t row = i % 8;
        uint32_t index = segment * 512 + row * 64 + column;
        uint32_t value = value_at(entries, index, value_count);
        uint32_t drop = (stored[index % channel_count] - (value >> 7)) & 255;
        segments[segment * 704 + index % 512] = (uint8_t)(value >> 15 << 7 | (value & 127));
        put_drop(segments + segment * 704 + 512, row, column, drop);
        if (drop > 7) {
            uint16_t exception = (uint16_t)(index % 2048 + 2048 * (drop / 8));
            memcpy(exceptions + 2 * count++, &exception, sizeof exception);
        }
        memcpy(ends + segment / 4 * 4, &count, sizeof count);
    }
    size_t used_bytes = (size_t)(exceptions - stored) + 2 * count;
    memset(stored + used_bytes, 0, round_up(used_bytes, 256) - used_bytes);
    return (uint32_t)round_up(used_bytes, 256);
}

uint16_t value_like_kv(uint64_t bits, uint64_t channel)
{
    uint64_t exponent = 100 + channel * 7 % 40 - (bits >> 16) % 5;
    return (uint16_t)((bits >> 24) % 50 == 0 ? bits & 0x9fff : (bits & 0x807f) | exponent << 7);
}
