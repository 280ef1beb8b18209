// A cell moves one cache line at a time, which is also one stripe of XXH3: the line is read once,
// hashed in registers, and written with stores that bypass the cache. So the hashing hides behind
// the waits for memory, and what is hashed is exactly what is delivered.
//
// A coded cell passes through scratch memory, which stays in the cache.
#include "kernels/kv/cpu.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

// xxHash's streaming interface copies its input, and is slower here than its own steps.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/util.h"
#include "kernels/kv/cpu_codec.h"

enum {
    LINE_BYTES = XXH_STRIPE_LEN,
    SEGMENT_LINES = (XXH_SECRET_DEFAULT_SIZE - LINE_BYTES) / XXH_SECRET_CONSUME_RATE,
    PREFETCH_BYTES = 4096,
    HEAD_PREFETCH_BYTES = 2048, // for each head that is being packed
    MOST_ABREAST = 8,
    SECOND_LEVEL_CACHE = 2, // as __builtin_prefetch names it
};

// One part of one token.
struct row {
    uint8_t *address; // NULL for a token that is not to be written
    size_t size_bytes;
};

struct rows {
    struct row items[KVF_MAX_CHUNK_TOKENS * KVF_MAX_PARTS];
    size_t count;
};

struct line {
    _Alignas(LINE_BYTES) uint8_t bytes[LINE_BYTES];
};

// The stored side of a cell, and the hash of what has passed.
struct stream {
    _Alignas(LINE_BYTES) xxh_u64 accumulators[XXH_ACC_NB];
    uint8_t secret[XXH_SECRET_DEFAULT_SIZE];
    uint8_t partial[LINE_BYTES]; // of a pack: rows need not be whole lines
    size_t filled;
    uint8_t *stored;
    size_t next_line;
    size_t line_count;
};

INLINE void hash_line(struct stream *stream, const struct line *line)
{
    const uint8_t *last_keys = stream->secret + XXH_SECRET_DEFAULT_SIZE - LINE_BYTES;
    size_t in_segment = stream->next_line++ % SEGMENT_LINES;
    bool is_last = stream->next_line == stream->line_count;
    XXH3_accumulate_512(stream->accumulators, line->bytes,
                        is_last ? last_keys - XXH_SECRET_LASTACC_START
                                : stream->secret + in_segment * XXH_SECRET_CONSUME_RATE);
    if (in_segment == SEGMENT_LINES - 1 && !is_last) {
        XXH3_scrambleAcc(stream->accumulators, last_keys);
    }
}

INLINE struct line read_line(const uint8_t *source)
{
    struct line line;
#if defined(__AVX512F__)
    _mm512_store_si512(line.bytes, _mm512_loadu_si512(source));
#elif defined(__AVX2__)
    _mm256_store_si256((__m256i *)line.bytes, _mm256_loadu_si256((const __m256i *)source));
    _mm256_store_si256((__m256i *)line.bytes + 1, _mm256_loadu_si256((const __m256i *)source + 1));
#else
    memcpy(line.bytes, source, LINE_BYTES);
#endif
    return line;
}

INLINE void write_line(uint8_t *target, const struct line *line)
{
#if defined(__AVX512F__)
    if ((uintptr_t)target % LINE_BYTES == 0) {
        _mm512_stream_si512((__m512i *)target, _mm512_load_si512(line->bytes));
        return;
    }
#elif defined(__AVX2__)
    if ((uintptr_t)target % LINE_BYTES == 0) {
        _mm256_stream_si256((__m256i *)target, _mm256_load_si256((const __m256i *)line->bytes));
        _mm256_stream_si256((__m256i *)target + 1,
                            _mm256_load_si256((const __m256i *)line->bytes + 1));
        return;
    }
#endif
    memcpy(target, line->bytes, LINE_BYTES);
}

// Orders the streaming stores before whatever follows.
static void finish_streaming(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

INLINE void put_line(struct stream *stream, const uint8_t *source)
{
    struct line line = read_line(source);
    write_line(stream->stored + stream->next_line * LINE_BYTES, &line);
    hash_line(stream, &line);
}

INLINE struct line take_line(struct stream *stream)
{
    const uint8_t *source = stream->stored + stream->next_line * LINE_BYTES;
    __builtin_prefetch(source + PREFETCH_BYTES, 0, SECOND_LEVEL_CACHE);
    struct line line = read_line(source);
    hash_line(stream, &line);
    return line;
}

// The rows are scattered, so the processor cannot guess the `later` one.
INLINE void pack_row(struct stream *stream, struct row row, const uint8_t *later)
{
    for (size_t offset = 0; offset < row.size_bytes;) {
        __builtin_prefetch(later + offset, 0, SECOND_LEVEL_CACHE);
        if (stream->filled == 0 && row.size_bytes - offset >= LINE_BYTES) {
            put_line(stream, row.address + offset);
            offset += LINE_BYTES;
            continue;
        }
        size_t size = MIN(LINE_BYTES - stream->filled, row.size_bytes - offset);
        memcpy(stream->partial + stream->filled, row.address + offset, size);
        offset += size;
        stream->filled = (stream->filled + size) % LINE_BYTES;
        if (stream->filled == 0) {
            put_line(stream, stream->partial);
        }
    }
}

static void pack_padding(struct stream *stream)
{
    for (; stream->next_line < stream->line_count; stream->filled = 0) {
        memset(stream->partial + stream->filled, 0, LINE_BYTES - stream->filled);
        put_line(stream, stream->partial);
    }
}

INLINE void unpack_rows(struct stream *stream, const struct rows *rows)
{
    struct line partial = {{0}};
    size_t left = 0; // at the end of `partial`
    for (size_t i = 0; i < rows->count; i++) {
        struct row row = rows->items[i];
        for (size_t offset = 0; offset < row.size_bytes;) {
            if (left == 0 && row.size_bytes - offset >= LINE_BYTES && row.address) {
                struct line line = take_line(stream);
                write_line(row.address + offset, &line);
                offset += LINE_BYTES;
                continue;
            }
            if (left == 0) {
                partial = take_line(stream);
                left = LINE_BYTES;
            }
            size_t size = MIN(left, row.size_bytes - offset);
            if (row.address) {
                memcpy(row.address + offset, partial.bytes + LINE_BYTES - left, size);
            }
            offset += size;
            left -= size;
        }
    }
    while (stream->next_line < stream->line_count) {
        take_line(stream);
    }
}

static void list_rows(const struct kv_batch *batch, const struct kv_cell *cell, struct rows *rows)
{
    const struct kv_layer *layer = &batch->layers[cell->layer];
    struct row *next = rows->items;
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
    rows->count = (size_t)(next - rows->items);
}

INLINE void open_stream(struct stream *stream, const struct kv_batch *batch,
                        const struct kv_cell *cell)
{
    uint64_t raw_bytes = (uint64_t)cell->token_count * batch->layers[cell->layer].entry_bytes;
    *stream = (struct stream){.accumulators = XXH3_INIT_ACC,
                              .stored = batch->pool + cell->offset,
                              .line_count = round_up(raw_bytes, CELL_ALIGNMENT) / LINE_BYTES};
    XXH3_initCustomSecret(stream->secret, cell->seed);
}

INLINE uint64_t checksum_of(const struct stream *stream)
{
    return XXH3_mergeAccs(stream->accumulators, stream->secret + XXH_SECRET_MERGEACCS_START,
                          stream->line_count * LINE_BYTES * XXH_PRIME64_1);
}

// How many cells from `first` are successive heads of the same tokens and layer.
static uint32_t count_abreast(const struct kv_batch *batch, uint32_t first)
{
    const struct kv_cell *cells = &batch->cells[first];
    uint32_t count = 1;
    while (count < MIN(MOST_ABREAST, batch->cell_count - first) &&
           cells[count].layer == cells->layer && cells[count].first_slot == cells->first_slot &&
           cells[count].token_count == cells->token_count && cells[count].coded_bytes == 0 &&
           cells[count].head == cells->head + count) {
        count++;
    }
    return count;
}

// A token's heads often lie side by side, and memory is faster when it is read in order.
static void pack_abreast(const struct kv_batch *batch, uint32_t first, uint32_t count)
{
    const struct kv_layer *layer = &batch->layers[batch->cells[first].layer];
    struct rows rows;
    list_rows(batch, &batch->cells[first], &rows);
    struct stream streams[MOST_ABREAST];
    for (uint32_t head = 0; head < count; head++) {
        open_stream(&streams[head], batch, &batch->cells[first + head]);
    }
    size_t lead = divide_up(HEAD_PREFETCH_BYTES, layer->entry_bytes) * layer->part_count;
    for (size_t i = 0; i < rows.count; i++) {
        struct row row = rows.items[i];
        ASSERT(row.address != NULL); // a store has every block
        const uint8_t *later = rows.items[i + lead < rows.count ? i + lead : i].address;
        uint64_t stride = layer->parts[i % layer->part_count].head_stride;
        for (uint32_t head = 0; head < count; head++) {
            pack_row(&streams[head], (struct row){row.address + head * stride, row.size_bytes},
                     later + head * stride);
        }
    }
    for (uint32_t head = 0; head < count; head++) {
        pack_padding(&streams[head]);
        batch->results[first + head] = checksum_of(&streams[head]);
    }
}

static struct codec_layout layout_of(const struct kv_batch *batch, const struct kv_cell *cell)
{
    return codec_lay_out(batch->layers[cell->layer].entry_bytes, cell->token_count);
}

static struct codec_layout gather_in_scratch(const struct kv_batch *batch,
                                             const struct kv_cell *cell)
{
    const struct kv_layer *layer = &batch->layers[cell->layer];
    struct rows rows;
    list_rows(batch, cell, &rows);
    size_t lead = divide_up(PREFETCH_BYTES, layer->entry_bytes) * layer->part_count;
    uint8_t *next = (uint8_t *)batch->scratch;
    for (size_t i = 0; i < rows.count; i++) {
        struct row row = rows.items[i];
        ASSERT(row.address != NULL);
        const uint8_t *later = rows.items[i + lead < rows.count ? i + lead : i].address;
        for (size_t offset = 0; offset < row.size_bytes; offset += LINE_BYTES) {
            __builtin_prefetch(later + offset, 0, SECOND_LEVEL_CACHE);
        }
        next = mempcpy(next, row.address, row.size_bytes);
    }
    struct codec_layout layout = layout_of(batch, cell);
    uint16_t *end = batch->scratch + layout.segment_count * CODEC_SEGMENT_VALUES;
    memset(next, 0, (size_t)((uint8_t *)end - next));
    return layout;
}

static void measure_cell(const struct kv_batch *batch, uint32_t index)
{
    struct codec_layout layout = gather_in_scratch(batch, &batch->cells[index]);
    batch->results[index] = KV_CPU(measure)(&layout, batch->scratch);
}

static void pack_coded(const struct kv_batch *batch, uint32_t index)
{
    const struct kv_cell *cell = &batch->cells[index];
    struct codec_layout layout = gather_in_scratch(batch, cell);
    KV_CPU(encode)(&layout, batch->scratch, batch->pool + cell->offset, cell->coded_bytes);
    size_t raw_bytes = (size_t)cell->token_count * batch->layers[cell->layer].entry_bytes;
    batch->results[index] =
        XXH3_64bits_withSeed(batch->scratch, round_up(raw_bytes, CELL_ALIGNMENT), cell->seed);
}

static void clear_rows(const struct rows *rows)
{
    finish_streaming();
    for (const struct row *row = rows->items; row < rows->items + rows->count; row++) {
        if (row->address) {
            memset(row->address, 0, row->size_bytes);
        }
    }
}

static void unpack_cell(const struct kv_batch *batch, uint32_t index)
{
    const struct kv_cell *cell = &batch->cells[index];
    struct rows rows;
    list_rows(batch, cell, &rows);
    struct stream stream;
    open_stream(&stream, batch, cell);
    if (cell->coded_bytes > 0) {
        struct codec_layout layout = layout_of(batch, cell);
        KV_CPU(decode)(&layout, stream.stored, cell->coded_bytes, batch->scratch);
        stream.stored = (uint8_t *)batch->scratch;
    }
    unpack_rows(&stream, &rows);
    batch->results[index] = checksum_of(&stream);
    if (batch->results[index] != cell->checksum) {
        clear_rows(&rows);
    }
}

void KV_CPU(run)(const struct kv_batch *batch)
{
    for (uint32_t i = 0, count; i < batch->cell_count; i += count) {
        count = 1;
        if (batch->direction == KV_UNPACK) {
            unpack_cell(batch, i);
        } else if (batch->measures) {
            measure_cell(batch, i);
        } else if (batch->cells[i].coded_bytes > 0) {
            pack_coded(batch, i);
        } else {
            count = count_abreast(batch, i);
            pack_abreast(batch, i, count);
        }
    }
    finish_streaming();
}
