// The code of codec.h on a processor. `values` is a cell's entries, then zeros to a whole segment.
#ifndef KVFERRY_KERNELS_KV_CPU_CODEC_H
#define KVFERRY_KERNELS_KV_CPU_CODEC_H

#include "kernels/kv/codec.h"

// The build compiles the CPU's kernels once for each instruction set, which it names KV_CPU_SET.
#define KV_CPU_PASTE(name, set) kv_cpu_##name##_##set
#define KV_CPU_EXPAND(name, set) KV_CPU_PASTE(name, set)
#define KV_CPU(name) KV_CPU_EXPAND(name, KV_CPU_SET)

#define INLINE static inline __attribute__((always_inline))

// How many bytes the coded cell takes.
uint32_t KV_CPU(measure)(const struct codec_layout *layout, const uint16_t *values);

// Writes just `stored_bytes`. If the values have changed since they were measured, the cell may be
// cut short, and then fails its checksum.
void KV_CPU(encode)(const struct codec_layout *layout, const uint16_t *values, uint8_t *stored,
                    uint32_t stored_bytes);

#endif
