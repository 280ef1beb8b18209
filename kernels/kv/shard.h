// The stored form of KV, the same in RAM and on disk. docs/formats.md draws it.
//
// A shard is one head of one chunk over a run of layers: a header, a directory, and a *cell* for
// each layer. A cell is that layer's entries, token after token, padded with zeros; or those in
// the code of codec.h, if that is shorter.
#ifndef KVFERRY_KERNELS_KV_SHARD_H
#define KVFERRY_KERNELS_KV_SHARD_H

#include "kvferry.h"

enum {
    SHARD_ALIGNMENT = 4096, // what O_DIRECT asks for
    CELL_ALIGNMENT = 256,   // above 240, so that XXH3 always takes the one path that CUDA has
    CODEC_RAW = 0,
    CODEC_EXPONENTS = 1,
};

// What a reader asks for. It seeds the checksums, so bytes from anywhere else fail them.
struct shard_identity {
    kvf_digest key;
    uint16_t group;
    uint16_t head;
    uint16_t first_layer; // counted within the group
    uint16_t layer_count;
    uint16_t token_count;
};

struct shard_cell {
    uint64_t checksum;     // XXH3-64 of the padded entries, seeded by cell_seed
    uint32_t offset;       // from the start of the shard
    uint32_t stored_bytes; // with the padding
    uint32_t raw_bytes;    // of the entries themselves
    uint32_t codec;
};

// Where the first cell begins.
uint32_t shard_directory_bytes(uint32_t layer_count);

// `layer` is counted within the group.
uint64_t cell_seed(const struct shard_identity *identity, uint32_t layer);

// Writes the header and the directory, and zeroes what lies before the first cell and behind the
// last. The cells lie end to end.
void shard_seal(uint8_t *shard, const struct shard_identity *identity,
                const struct shard_cell *cells);

// Reads the directory's entry for `layer`. False unless the shard is the one asked for and the
// cell lies inside it: the bytes may be anything.
bool shard_find_cell(const uint8_t *shard, uint64_t shard_bytes,
                     const struct shard_identity *identity, uint32_t layer,
                     struct shard_cell *cell);

// How much longer the cells would be if none were coded, by a directory that is not checked.
uint64_t shard_saved_bytes(const uint8_t *shard, uint64_t shard_bytes, uint32_t layer_count);

// Checks every cell, with no knowledge of the model. KVF_OK, KVF_CORRUPT or KVF_NO_MEMORY.
kvf_status shard_verify(const uint8_t *shard, uint64_t shard_bytes,
                        const struct shard_identity *identity);

#endif
