// Every CPU kernel, or the CUDA one, against a byte-by-byte gather, a plain encoder and libxxhash.
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "kernels/kv/cpu.h"
#include "kernels/kv/cuda_module.h"
#include "kernels/kv/shard.h"
#include "tests/support/codec_reference.h"
#include "tests/support/oracle.h"

enum {
    HEADS = 2,
    BLOCK_TOKENS = 5,
    POISON = 0xff,
    GAP_BYTES = 8192
};

struct shape {
    uint32_t part_bytes[KVF_MAX_PARTS];
    uint16_t token_count;
    uint32_t misalignment_bytes;
};

enum content {
    RAW,
    CODED_LIKE_KV,
    CODED_PATTERNS, // each of the 65,536 in turn, so that nearly all are exceptions
    CODED_ZEROS,
    CONTENTS
};

// A cell for each head, with a gap between them in the pool.
struct trial {
    struct kv_layer layer;
    int32_t slots[KVF_MAX_CHUNK_TOKENS];
    struct kv_cell cells[HEADS];
    struct kv_span spans[HEADS];
    uint64_t results[HEADS];
    size_t pages_bytes;
    size_t pool_bytes;
    uint8_t *pages; // what the kernels work on: on the GPU, if that is being tested
    uint8_t *original;
    uint8_t *entries; // of each cell, padded
    size_t entries_bytes;
    uint8_t *expected_pool;
    uint8_t *pool;
    uint8_t *scratch[2];
};

static const struct kv_cuda *cuda;
static struct kv_cuda_mover *mover;

static void copy_pages(const struct trial *trial, void *target, const void *source)
{
    if (gpu) {
        assert_ok(gpu->copy(target, source, trial->pages_bytes));
    } else {
        memcpy(target, source, trial->pages_bytes);
    }
}

// Copies a cell's entries from pages to a row of them, or back.
static void reference_move(const struct trial *trial, const struct kv_cell *cell, uint8_t *pages,
                           uint8_t *stored, bool packs)
{
    for (uint32_t token = 0; token < cell->token_count; token++) {
        uint64_t slot = (uint64_t)trial->slots[token];
        for (const kvf_part *part = trial->layer.parts;
             part < trial->layer.parts + trial->layer.part_count; part++) {
            if (trial->slots[token] != KV_NO_SLOT) {
                uint8_t *row = pages + ((uint8_t *)part->base - trial->pages) +
                               slot / BLOCK_TOKENS * part->block_stride +
                               slot % BLOCK_TOKENS * part->token_stride +
                               cell->head * part->head_stride;
                memcpy(packs ? stored : row, packs ? row : stored, part->entry_bytes);
            }
            stored += part->entry_bytes;
        }
    }
}

static void lay_out_pages(struct trial *trial, struct shape shape)
{
    uint64_t slot_count = round_up(shape.token_count, BLOCK_TOKENS);
    uint64_t bits = 16 | shape.misalignment_bytes;
    trial->layer = (struct kv_layer){.block_tokens = BLOCK_TOKENS};
    trial->pages_bytes = shape.misalignment_bytes;
    uint64_t offsets[KVF_MAX_PARTS] = {0};
    for (uint32_t i = 0; i < KVF_MAX_PARTS && shape.part_bytes[i] > 0;
         i++, trial->layer.part_count++) {
        uint64_t row = shape.part_bytes[i];
        trial->layer.parts[i] =
            (kvf_part){NULL, 0, row * HEADS * BLOCK_TOKENS, row * HEADS, row, row};
        trial->layer.entry_bytes += (uint32_t)row;
        offsets[i] = trial->pages_bytes;
        trial->pages_bytes += slot_count * HEADS * row + 64;
        bits |= row;
    }
    trial->layer.alignment = 1U << __builtin_ctzll(bits);
    if (gpu) {
        assert_ok(gpu->allocate(trial->pages_bytes, false, (void **)&trial->pages));
    } else {
        trial->pages = aligned_alloc(64, round_up(trial->pages_bytes, 64));
    }
    for (uint32_t i = 0; i < trial->layer.part_count; i++) {
        trial->layer.parts[i].base = trial->pages + offsets[i];
    }
    for (uint32_t token = 0; token < shape.token_count; token++) {
        uint64_t other = mix_bits(token) % (token + 1);
        trial->slots[token] = trial->slots[other];
        trial->slots[other] = (int32_t)token;
    }
}

static void fill_entries(const struct trial *trial, const struct kv_cell *cell,
                         enum content content, uint8_t *entries)
{
    size_t entry_bytes = trial->layer.entry_bytes;
    for (size_t i = 0; i < cell->token_count * entry_bytes; i++) {
        uint64_t bits = mix_bits(i / 2 + ((uint64_t)cell->head << 32));
        uint64_t values[CONTENTS] = {bits, value_like_kv(bits, i % entry_bytes / 2),
                                     i / 2 * 40503 + cell->head, 0};
        entries[i] = (uint8_t)(values[content] >> i % 2 * 8);
    }
}

static void add_cell(struct trial *trial, struct shape shape, enum content content, uint16_t head)
{
    struct kv_cell *cell = &trial->cells[head];
    *cell = (struct kv_cell){.offset = head * trial->pool_bytes / HEADS,
                             .seed = head * mix_bits(trial->pool_bytes),
                             .span = head,
                             .head = head,
                             .token_count = shape.token_count};
    uint8_t *entries = trial->entries + head * trial->entries_bytes;
    fill_entries(trial, cell, content, entries);
    reference_move(trial, cell, trial->original, entries, false);
    cell->checksum = XXH3_64bits_withSeed(entries, trial->entries_bytes, cell->seed);
    uint8_t *stored = trial->expected_pool + cell->offset;
    if (content == RAW) {
        memcpy(stored, entries, trial->entries_bytes);
    } else {
        cell->coded_bytes =
            reference_encode(entries, trial->layer.entry_bytes / 2, cell->token_count, stored);
    }
    trial->spans[head] =
        (struct kv_span){cell->offset, content == RAW ? trial->entries_bytes : cell->coded_bytes};
}

static void open_trial(struct trial *trial, struct shape shape, enum content content)
{
    *trial = (struct trial){0};
    lay_out_pages(trial, shape);
    trial->entries_bytes =
        round_up((uint64_t)shape.token_count * trial->layer.entry_bytes, CELL_ALIGNMENT);
    trial->pool_bytes = HEADS * ((content == RAW ? 1 : 2) * trial->entries_bytes + GAP_BYTES);
    trial->pool = aligned_alloc(CELL_ALIGNMENT, trial->pool_bytes);
    trial->expected_pool = malloc(trial->pool_bytes);
    trial->entries = calloc(HEADS, trial->entries_bytes);
    trial->original = malloc(trial->pages_bytes);
    trial->scratch[0] = malloc(trial->pages_bytes);
    trial->scratch[1] = malloc(trial->pages_bytes);
    memset(trial->original, POISON, trial->pages_bytes);
    memset(trial->expected_pool, POISON, trial->pool_bytes);
    for (int head = 0; head < HEADS; head++) {
        add_cell(trial, shape, content, (uint16_t)head);
    }
}

static void close_trial(struct trial *trial)
{
    gpu ? gpu->release(trial->pages, false) : free(trial->pages);
    free(trial->pool);
    free(trial->expected_pool);
    free(trial->entries);
    free(trial->original);
    free(trial->scratch[0]);
    free(trial->scratch[1]);
}

static void run(struct trial *trial, const struct kv_cpu_kernel *kernel,
                enum kv_direction direction, bool measures)
{
    static uint16_t scratch[CODEC_MAX_CELL_BYTES / 2];
    struct kv_batch batch = {
        .direction = direction,
        .pool = trial->pool,
        .layers = &trial->layer,
        .layer_count = 1,
        .cells = trial->cells,
        .cell_count = HEADS,
        .slots = trial->slots,
        .slot_count = trial->cells[0].token_count,
        .spans = trial->spans,
        .span_count = measures ? 0 : HEADS,
        .results = trial->results,
        .scratch = scratch,
        .measures = measures,
    };
    if (gpu) {
        assert_ok(cuda->run(mover, 0, &batch));
    } else {
        kernel->run(&batch);
    }
}

static void check_pack(struct trial *trial, const struct kv_cpu_kernel *kernel)
{
    copy_pages(trial, trial->pages, trial->original);
    memset(trial->pool, POISON, trial->pool_bytes);
    if (trial->cells[0].coded_bytes > 0) {
        run(trial, kernel, KV_PACK, true);
        assert_int_equal(trial->results[0], trial->cells[0].coded_bytes);
        assert_int_equal(trial->results[1], trial->cells[1].coded_bytes);
    }
    run(trial, kernel, KV_PACK, false);
    assert_memory_equal(trial->pool, trial->expected_pool, trial->pool_bytes);
    for (size_t head = 0; head < HEADS; head++) {
        assert_int_equal(trial->results[head], trial->cells[head].checksum);
    }
}

// The second cell in the pool is damaged, and must come out as zeros. Some tokens are not wanted.
static void check_unpack(struct trial *trial, const struct kv_cpu_kernel *kernel)
{
    uint8_t *expected = trial->scratch[0];
    uint8_t *zeros = calloc(1, trial->entries_bytes);
    int32_t kept_slot = trial->slots[1];
    trial->slots[1] = KV_NO_SLOT;
    memset(expected, POISON, trial->pages_bytes);
    copy_pages(trial, trial->pages, expected);
    reference_move(trial, &trial->cells[0], expected, trial->entries, false);
    reference_move(trial, &trial->cells[1], expected, zeros, false);
    free(zeros);

    run(trial, kernel, KV_UNPACK, false);
    copy_pages(trial, trial->scratch[1], trial->pages);
    assert_true(memcmp(trial->scratch[1], expected, trial->pages_bytes) == 0);
    assert_int_equal(trial->results[0], trial->cells[0].checksum);
    assert_int_not_equal(trial->results[1], trial->cells[1].checksum);
    trial->slots[1] = kept_slot;
}

// Anywhere in a raw cell, and in a coded one's tops.
static void flip_a_bit(struct trial *trial)
{
    const struct kv_cell *cell = &trial->cells[1];
    uint64_t range = cell->coded_bytes > 0 ? trial->layer.entry_bytes / 2 : trial->entries_bytes;
    trial->pool[cell->offset + mix_bits(trial->pool_bytes) % range] ^= 4;
}

static bool has_kernel(size_t index)
{
    return kv_cpu_kernel(index) && (!gpu || index == 0);
}

static void check_shape(struct shape shape)
{
    bool has_code = true;
    for (enum content content = RAW; content < CONTENTS && has_code; content++) {
        struct trial trial;
        open_trial(&trial, shape, content);
        for (size_t i = 0; has_kernel(i); i++) {
            check_pack(&trial, kv_cpu_kernel(i));
            flip_a_bit(&trial);
            check_unpack(&trial, kv_cpu_kernel(i));
        }
        has_code = codec_takes(trial.layer.entry_bytes);
        close_trial(&trial);
    }
}

static void entries_of_real_models_match_the_reference(void **state)
{
    static const struct shape shapes[] = {
        {{256, 256}, 256, 0},       // 128 values of 16 bits
        {{512, 512}, 256, 0},       // of float32
        {{128, 128}, 255, 0},       // of fp8
        {{160, 160}, 100, 0},       // 80 values
        {{1152}, 256, 0},           // MLA
        {{512, 16, 128}, 256, 0},   // MLA in fp8
        {{656}, 77, 0},             // the same, as one part
        {{128, 128, 4, 4}, 256, 0}, // a scale for each token
        {{72, 72}, 33, 0},          // 72 values of fp8
        {{24576, 1 << 20}, 1, 0},   // state
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        check_shape(shapes[i]);
    }
}

static void odd_sizes_and_addresses_match_the_reference(void **state)
{
    static const struct shape shapes[] = {
        {{1}, 1, 0},         {{1}, 256, 0},     {{3, 5, 7, 1}, 200, 0}, {{256, 256}, 64, 2},
        {{256, 256}, 64, 4}, {{65535}, 256, 0}, {{65536}, 3, 0},        {{16}, 1, 0},
        {{16}, 256, 0},      {{5, 43}, 99, 1},  {{4096}, 256, 0},       {{4080}, 9, 0},
        {{70001}, 1, 1}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        check_shape(shapes[i]);
    }
}

// XXH3 treats its last stripe and its last kibibyte apart, and CUDA works in rounds of 32 KiB.
static void every_length_of_cell_matches_the_reference(void **state)
{
    for (uint32_t tokens = 1; tokens <= KVF_MAX_CHUNK_TOKENS;
         tokens += tokens < 10 || (tokens > 123 && tokens < 134) ? 1 : 19) {
        check_shape((struct shape){{128, 128}, (uint16_t)tokens, 0});
    }
}

static void garbage_in_any_part_of_a_coded_cell_stays_in_bounds(void **state)
{
    struct trial trial;
    open_trial(&trial, (struct shape){{128, 128}, 200, 0}, CODED_LIKE_KV);
    const struct kv_cell *cell = &trial.cells[1];
    struct codec_layout layout = codec_lay_out(trial.layer.entry_bytes, cell->token_count);
    const uint32_t parts[] = {0, layout.ends, layout.segments, layout.exceptions,
                              cell->coded_bytes};
    for (size_t i = 0; has_kernel(i); i++) {
        for (size_t round = 0; round < 4 * (COUNT_OF(parts) - 1); round++) {
            memcpy(trial.pool, trial.expected_pool, trial.pool_bytes);
            for (uint32_t at = parts[round / 4]; at < parts[round / 4 + 1]; at++) {
                uint64_t bytes[] = {0, 0xff, mix_bits(at), at % 4 < 2 ? mix_bits(at) & 7 : 0};
                trial.pool[cell->offset + at] = (uint8_t)bytes[round % 4];
            }
            check_unpack(&trial, kv_cpu_kernel(i));
        }
    }
    close_trial(&trial);
}

static void pages_that_change_once_measured_spoil_only_their_cell(void **state)
{
    struct trial trial;
    open_trial(&trial, (struct shape){{128, 128}, 200, 0}, CODED_LIKE_KV);
    struct kv_cell *cell = &trial.cells[1];
    cell->coded_bytes -= 2 * CELL_ALIGNMENT;
    trial.spans[1].size_bytes = cell->coded_bytes;
    for (size_t i = 0; has_kernel(i); i++) {
        copy_pages(&trial, trial.pages, trial.original);
        memset(trial.pool, POISON, trial.pool_bytes);
        run(&trial, kv_cpu_kernel(i), KV_PACK, false);
        for (size_t at = cell->offset + cell->coded_bytes; at < trial.pool_bytes; at++) {
            assert_int_equal(trial.pool[at], POISON);
        }
        check_unpack(&trial, kv_cpu_kernel(i));
    }
    close_trial(&trial);
}

static void a_shard_verifies_only_under_its_own_identity(void **state)
{
    _Alignas(8) uint8_t shard[SHARD_ALIGNMENT] = {0};
    struct shard_identity identity = {{{7}}, 1, 2, 3, 1, 5};
    struct shard_cell cell = {0, shard_directory_bytes(1), CELL_ALIGNMENT, 100, CODEC_RAW};
    cell.checksum =
        XXH3_64bits_withSeed(shard + cell.offset, cell.stored_bytes, cell_seed(&identity, 3));
    shard_seal(shard, &identity, &cell);
    assert_ok(shard_verify(shard, sizeof shard, &identity));

    // Even with a header that agrees, the checksum does not.
    const struct shard_identity others[] = {{{{8}}, 1, 2, 3, 1, 5},
                                            {{{7}}, 0, 2, 3, 1, 5},
                                            {{{7}}, 1, 0, 3, 1, 5},
                                            {{{7}}, 1, 2, 0, 1, 5},
                                            {{{7}}, 1, 2, 3, 1, 6}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        shard_seal(shard, &others[i], &cell);
        assert_int_equal(shard_verify(shard, sizeof shard, &others[i]), KVF_CORRUPT);
    }
    struct shard_cell astray = cell;
    astray.offset = SHARD_ALIGNMENT - CELL_ALIGNMENT;
    shard_seal(shard, &identity, &astray);
    assert_false(shard_find_cell(shard, sizeof shard - 1, &identity, 3, &cell));
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    if (gpu && (module_load("cuda", (const void **)&cuda) != KVF_OK ||
                cuda->open(0, MIB, &mover) != KVF_OK)) {
        return EXIT_FAILURE;
    }
    const struct CMUnitTest tests[] = {
        TEST(entries_of_real_models_match_the_reference),
        TEST(odd_sizes_and_addresses_match_the_reference),
        TEST(every_length_of_cell_matches_the_reference),
        TEST(garbage_in_any_part_of_a_coded_cell_stays_in_bounds),
        TEST(pages_that_change_once_measured_spoil_only_their_cell),
        TEST(a_shard_verifies_only_under_its_own_identity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
