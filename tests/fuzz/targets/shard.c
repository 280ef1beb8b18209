// Shards and the codec. An input is an identity's numbers, and then a shard. Its bytes also serve
// as values to encode.
#include <stdlib.h>
#include <string.h>

#include "kernels/kv/cpu.h"
#include "tests/fuzz/fuzz.h"

struct heading {
    uint8_t first_layer;
    uint8_t layer_count;
    uint8_t last_token;
    uint8_t entry_units; // of 16 bytes, less one
};

// One head's entries, token after token.
struct page {
    uint8_t *entries;
    uint32_t entry_bytes;
    uint16_t token_count;
};

static uint16_t scratch[CODEC_MAX_CELL_BYTES / sizeof(uint16_t)];

static struct shard_identity identity_of(struct heading heading)
{
    return (struct shard_identity){.first_layer = heading.first_layer,
                                   .layer_count = heading.layer_count,
                                   .token_count = heading.last_token + 1};
}

static uint64_t run_kernel(size_t kernel, struct kv_batch batch, struct page page,
                           struct kv_cell cell)
{
    int32_t slots[KVF_MAX_CHUNK_TOKENS];
    for (int32_t i = 0; i < page.token_count; i++) {
        slots[i] = i;
    }
    struct kv_layer layer = {
        {{.base = page.entries, .entry_bytes = page.entry_bytes, .token_stride = page.entry_bytes}},
        .part_count = 1,
        .block_tokens = page.token_count,
        .entry_bytes = page.entry_bytes,
        .alignment = 1};
    uint64_t result = 0;
    cell.token_count = page.token_count;
    batch.layers = &layer;
    batch.cells = &cell;
    batch.layer_count = batch.cell_count = 1;
    batch.slots = slots;
    batch.slot_count = page.token_count;
    batch.results = &result;
    batch.scratch = scratch;
    kv_cpu_kernel(kernel)->run(&batch);
    return result;
}

// Every kernel must give the same: the entries that the checksum vouches for, or zeros.
static bool unpack(uint8_t *shard, const struct shard_cell *found, uint64_t seed,
                   uint16_t token_count, const uint8_t *expected)
{
    struct kv_cell cell = {found->offset, seed, found->checksum,
                           .coded_bytes = found->codec == CODEC_RAW ? 0 : found->stored_bytes};
    size_t padded_bytes = round_up(found->raw_bytes, CELL_ALIGNMENT);
    struct page page = {calloc(1, padded_bytes), found->raw_bytes / token_count, token_count};
    ASSERT(page.entries);
    uint64_t first_sum = 0;
    for (size_t kernel = 0; kv_cpu_kernel(kernel); kernel++) {
        memset(page.entries, 0xa5, found->raw_bytes);
        uint64_t sum = run_kernel(kernel, (struct kv_batch){KV_UNPACK, .pool = shard}, page, cell);
        first_sum = kernel == 0 ? sum : first_sum;
        ASSERT(sum == first_sum);
        ASSERT(sum == found->checksum ||
               (page.entries[0] == 0 &&
                memcmp(page.entries, page.entries + 1, found->raw_bytes - 1) == 0));
        ASSERT(!expected || memcmp(page.entries, expected, found->raw_bytes) == 0);
    }
    free(page.entries);
    return first_sum == found->checksum;
}

// Appends the cell to `shard`, coded if that is shorter.
static struct shard_cell pack(size_t kernel, struct page page, uint64_t seed, uint8_t *shard,
                              uint32_t offset)
{
    uint32_t raw_bytes = page.entry_bytes * page.token_count;
    uint32_t padded_bytes = (uint32_t)round_up(raw_bytes, CELL_ALIGNMENT);
    struct kv_cell cell = {offset, seed, .coded_bytes = 0};
    uint64_t coded_bytes =
        run_kernel(kernel, (struct kv_batch){KV_PACK, shard, .measures = true}, page, cell);
    cell.coded_bytes = coded_bytes < padded_bytes ? (uint32_t)coded_bytes : 0;
    uint64_t sum = run_kernel(kernel, (struct kv_batch){KV_PACK, .pool = shard}, page, cell);
    return (struct shard_cell){sum, offset, cell.coded_bytes ? cell.coded_bytes : padded_bytes,
                               raw_bytes, cell.coded_bytes ? CODEC_EXPONENTS : CODEC_RAW};
}

static void check_round_trip(struct heading heading, struct input values)
{
    struct page page = {.entry_bytes = 16 * (heading.entry_units + 1)};
    page.token_count = (uint16_t)MIN(heading.last_token + 1U, values.size / page.entry_bytes);
    size_t raw_bytes = (size_t)page.token_count * page.entry_bytes;
    if (raw_bytes == 0) {
        return;
    }
    page.entries = (uint8_t *)text_of((struct input){values.bytes, raw_bytes});
    uint8_t *stored = aligned_alloc(CELL_ALIGNMENT, round_up(raw_bytes, CELL_ALIGNMENT));
    ASSERT(stored);
    for (size_t kernel = 0; kv_cpu_kernel(kernel); kernel++) {
        struct shard_cell cell = pack(kernel, page, 1, stored, 0);
        ASSERT(unpack(stored, &cell, 1, page.token_count, page.entries));
    }
    free(stored);
    free(page.entries);
}

static bool run(struct input input)
{
    struct heading heading;
    take_bytes(&input, &heading, sizeof heading);
    check_round_trip(heading, input);
    struct shard_identity identity = identity_of(heading);
    size_t size = round_up(MAX(input.size, 1), CELL_ALIGNMENT);
    uint8_t *shard = aligned_alloc(CELL_ALIGNMENT, size);
    ASSERT(shard);
    take_bytes(&input, shard, size);
    bool is_whole = shard_verify(shard, size, &identity) == KVF_OK;
    shard_saved_bytes(shard, size, identity.layer_count);
    for (uint32_t i = 0; i < identity.layer_count; i++) {
        uint32_t layer = identity.first_layer + i;
        struct shard_cell cell;
        bool is_found = shard_find_cell(shard, size, &identity, layer, &cell);
        ASSERT(is_found || !is_whole);
        if (is_found && cell.raw_bytes % identity.token_count == 0) {
            uint64_t seed = cell_seed(&identity, layer);
            ASSERT(unpack(shard, &cell, seed, identity.token_count, NULL) || !is_whole);
        }
    }
    free(shard);
    return is_whole;
}

// One value in `rarity` has any exponent.
static void sow_shard(struct heading heading, int rarity)
{
    static _Alignas(CELL_ALIGNMENT) uint8_t shard[64 * KIB];
    uint16_t values[4096];
    struct shard_cell cells[4];
    struct shard_identity identity = identity_of(heading);
    struct page page = {(uint8_t *)values, 16 * (heading.entry_units + 1), identity.token_count};
    uint32_t end = shard_directory_bytes(identity.layer_count);
    unsigned random = 1;
    for (uint32_t i = 0; i < identity.layer_count; i++) {
        for (size_t j = 0; j < COUNT_OF(values); j++) {
            int bits = rand_r(&random);
            values[j] = (uint16_t)(rand_r(&random) % rarity == 0 ? bits : (bits & 0x81ff) | 0x7c00);
        }
        cells[i] = pack(0, page, cell_seed(&identity, identity.first_layer + i), shard, end);
        end += cells[i].stored_bytes;
    }
    shard_seal(shard, &identity, cells);
    struct buffer seed = {0};
    BUFFER_PUSH(&seed, heading);
    buffer_append(&seed, shard, end);
    seed_buffer(ACCEPTED, &seed);
}

static void sow(void)
{
    sow_shard((struct heading){0, 1, 0, 0}, 1);
    sow_shard((struct heading){3, 2, 4, 2}, 1);
    sow_shard((struct heading){0, 2, 15, 7}, 100);
    sow_shard((struct heading){1, 1, 255, 1}, 30);
    sow_shard((struct heading){0, 1, 36, 8}, 20);
    sow_shard((struct heading){0, 1, 7, 63}, 1000);
}

const struct fuzz_target shard_target = {"shard", run, sow, .takes_json = false};
