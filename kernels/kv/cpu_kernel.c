// A cell passes through a tile that stays in the first-level cache: read once, hashed there, and
// written with stores that bypass the cache. So what is hashed is exactly what is delivered.
//
// The build compiles this file once for each instruction set, and names its entry KV_CPU_RUN.
#include "kernels/kv/cpu.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/util.h"
#include "kernels/kv/shard.h"

enum {
    LINE_BYTES = 64,
    TILE_BYTES = 2048
};

// One part of one token.
struct row {
    uint8_t *address; // NULL for a token that is not to be written
    size_t size_bytes;
};

// A place in a cell's rows.
struct cursor {
    const struct row *row;
    const struct row *end;
    size_t offset;
};

static inline void stream_line(uint8_t *target, const uint8_t *source)
{
#if defined(__AVX512F__)
    _mm512_stream_si512((__m512i *)target, _mm512_loadu_si512(source));
#elif defined(__AVX2__)
    for (size_t i = 0; i < LINE_BYTES; i += sizeof(__m256i)) {
        _mm256_stream_si256((__m256i *)(target + i),
                            _mm256_loadu_si256((const __m256i *)(source + i)));
    }
#else
    memcpy(target, source, LINE_BYTES);
#endif
}

static inline void stream_bytes(uint8_t *target, const uint8_t *source, size_t size)
{
    if (((uintptr_t)target | size) % LINE_BYTES != 0) {
        memcpy(target, source, size);
        return;
    }
    for (size_t i = 0; i < size; i += LINE_BYTES) {
        stream_line(target + i, source + i);
    }
}

static inline void copy_bytes(uint8_t *target, const uint8_t *source, size_t size)
{
    if (size % LINE_BYTES != 0) {
        memcpy(target, source, size);
        return;
    }
    for (size_t i = 0; i < size; i += LINE_BYTES) {
        memcpy(target + i, source + i, LINE_BYTES);
    }
}

static inline void prefetch_bytes(const uint8_t *address, size_t size)
{
    for (size_t i = 0; i < size; i += LINE_BYTES) {
        __builtin_prefetch(address + i, 0, 2);
    }
}

// Takes the next run of at most `most_bytes` that lies in one row. Its size is 0 at the end.
static inline struct row take_run(struct cursor *cursor, size_t most_bytes)
{
    if (cursor->row == cursor->end) {
        return (struct row){0};
    }
    const struct row *row = cursor->row;
    struct row run = {row->address ? row->address + cursor->offset : NULL,
                      MIN(most_bytes, row->size_bytes - cursor->offset)};
    cursor->offset += run.size_bytes;
    if (cursor->offset == row->size_bytes) {
        cursor->row++;
        cursor->offset = 0;
    }
    return run;
}

static struct cursor list_rows(const struct kv_batch *batch, const struct kv_cell *cell,
                               struct row *rows)
{
    const struct kv_layer *layer = &batch->layers[cell->layer];
    struct row *next = rows;
    for (uint32_t token = 0; token < cell->token_count; token++) {
        int32_t slot = batch->slots[cell->first_slot + token];
        uint32_t block = (uint32_t)slot / layer->block_tokens;
        uint32_t place = (uint32_t)slot % layer->block_tokens;
        for (const kvf_part *part = layer->parts; part < layer->parts + layer->part_count; part++) {
            next->address =
                slot == KV_NO_SLOT ? NULL : kv_part_address(part, block, place, cell->head);
            next->size_bytes = part->entry_bytes;
            next++;
        }
    }
    return (struct cursor){rows, next, 0};
}

// The rows are scattered, so the processor cannot guess them: `ahead` asks for the next tile's.
static void gather_tile(uint8_t *tile, size_t size, struct cursor *rows, struct cursor *ahead)
{
    size_t filled = 0;
    for (struct row run; filled < size && (run = take_run(rows, size - filled)).address;) {
        struct row later = take_run(ahead, run.size_bytes);
        prefetch_bytes(later.address, later.size_bytes);
        copy_bytes(tile + filled, run.address, run.size_bytes);
        filled += run.size_bytes;
    }
    memset(tile + filled, 0, size - filled);
}

static void scatter_tile(const uint8_t *tile, size_t size, struct cursor *rows)
{
    size_t taken = 0;
    for (struct row run; taken < size && (run = take_run(rows, size - taken)).size_bytes;) {
        if (run.address) {
            stream_bytes(run.address, tile + taken, run.size_bytes);
        }
        taken += run.size_bytes;
    }
}

static void pack_cell(uint8_t *stored, size_t stored_bytes, struct cursor rows, XXH3_state_t *hash)
{
    _Alignas(LINE_BYTES) uint8_t tile[TILE_BYTES];
    struct cursor ahead = rows;
    for (size_t skipped = 0; skipped < 2 * sizeof tile && ahead.row < ahead.end;) {
        struct row run = take_run(&ahead, sizeof tile);
        prefetch_bytes(run.address, run.size_bytes);
        skipped += run.size_bytes;
    }
    for (size_t offset = 0; offset < stored_bytes; offset += sizeof tile) {
        size_t size = MIN(sizeof tile, stored_bytes - offset);
        gather_tile(tile, size, &rows, &ahead);
        stream_bytes(stored + offset, tile, size);
        XXH3_64bits_update(hash, tile, size);
    }
}

static void unpack_cell(const uint8_t *stored, size_t stored_bytes, struct cursor rows,
                        XXH3_state_t *hash)
{
    _Alignas(LINE_BYTES) uint8_t tile[TILE_BYTES];
    for (size_t offset = 0; offset < stored_bytes; offset += sizeof tile) {
        size_t size = MIN(sizeof tile, stored_bytes - offset);
        size_t later = MIN(offset + 2 * sizeof tile, stored_bytes);
        prefetch_bytes(stored + later, MIN(size, stored_bytes - later));
        copy_bytes(tile, stored + offset, size);
        scatter_tile(tile, size, &rows);
        XXH3_64bits_update(hash, tile, size);
    }
}

// Orders the streaming stores before whatever follows.
static void finish_streaming(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

static void clear_rows(struct cursor rows)
{
    finish_streaming();
    for (; rows.row < rows.end; rows.row++) {
        if (rows.row->address) {
            memset(rows.row->address, 0, rows.row->size_bytes);
        }
    }
}

void KV_CPU_RUN(const struct kv_batch *batch)
{
    struct row storage[KVF_MAX_CHUNK_TOKENS * KVF_MAX_PARTS];
    XXH3_state_t hash = {0};
    for (uint32_t i = 0; i < batch->cell_count; i++) {
        const struct kv_cell *cell = &batch->cells[i];
        uint64_t raw_bytes = (uint64_t)cell->token_count * batch->layers[cell->layer].entry_bytes;
        size_t stored_bytes = round_up(raw_bytes, CELL_ALIGNMENT);
        struct cursor rows = list_rows(batch, cell, storage);
        XXH3_64bits_reset_withSeed(&hash, cell->seed);
        if (batch->direction == KV_PACK) {
            pack_cell(batch->pool + cell->offset, stored_bytes, rows, &hash);
        } else {
            unpack_cell(batch->pool + cell->offset, stored_bytes, rows, &hash);
        }
        batch->checksums[i] = XXH3_64bits_digest(&hash);
        if (batch->direction == KV_UNPACK && batch->checksums[i] != cell->checksum) {
            clear_rows(rows);
        }
    }
    finish_streaming();
}
