// The code for bfloat16, a value at a time, from its description in docs/formats.md.
#ifndef KVFERRY_TESTS_SUPPORT_CODEC_REFERENCE_H
#define KVFERRY_TESTS_SUPPORT_CODEC_REFERENCE_H

#include <stdint.h>

// Returns the size of the coded cell. `stored` needs room for twice the entries, and 8 KiB more.
uint32_t reference_encode(const uint8_t *entries, uint32_t channel_count, uint32_t token_count,
                          uint8_t *stored);

// Turns random bits into a value such as KV has: a channel's are mostly of one size, but one in
// fifty is anything at all.
uint16_t value_like_kv(uint64_t bits, uint64_t channel);

#endif
