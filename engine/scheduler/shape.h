// The shape of a cache, as far as blocks are concerned.
//
// A model's layers are dealt into *tables* of equally many, all full or all with one window. A
// block holds `block_tokens` tokens of one table's layers, and all tables draw on one pool.
#ifndef KVFERRY_ENGINE_SCHEDULER_SHAPE_H
#define KVFERRY_ENGINE_SCHEDULER_SHAPE_H

#include <stdbool.h>
#include <stdint.h>

enum {
    MAX_BLOCK_TABLES = 64
};

struct cache_shape {
    uint32_t block_tokens;
    uint32_t chunk_tokens; // the store's unit, and a multiple of the block
    uint32_t table_count;
    uint32_t window_tokens[MAX_BLOCK_TABLES]; // 0 for full attention
};

bool shape_has_windows(const struct cache_shape *shape);
bool shape_has_full_tables(const struct cache_shape *shape);

// The first block that a table keeps when `token` is the next to be computed. That is the start of
// the chunk in which its window begins, since the store takes and gives only whole chunks.
uint32_t shape_first_kept(const struct cache_shape *shape, uint32_t table, uint32_t token);

// The most blocks that any sliding table needs for one more token. With none, those of a chunk.
uint32_t shape_span_blocks(const struct cache_shape *shape);

// The longest sequence that so many blocks can hold. UINT32_MAX if there is no limit.
uint32_t shape_resident_tokens(const struct cache_shape *shape, uint32_t block_count);

// The fewest blocks with which a sequence of any length can go on, if its older KV is streamed.
uint32_t shape_least_blocks(const struct cache_shape *shape);

#endif
