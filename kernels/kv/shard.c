#include "kernels/kv/shard.h"

#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/util.h"
#include "kernels/kv/cpu.h"

enum {
    SHARD_VERSION = 1
};

struct shard_header {
    char magic[4];
    uint16_t version;
    struct shard_identity identity;
};

_Static_assert(sizeof(struct shard_header) == 48, "the header is part of the format");
_Static_assert(sizeof(struct shard_cell) == 24, "the directory is part of the format");

static struct shard_header header_of(const struct shard_identity *identity)
{
    return (struct shard_header){{'K', 'V', 'F', 'S'}, SHARD_VERSION, *identity};
}

uint32_t shard_directory_bytes(uint32_t layer_count)
{
    uint64_t bytes = sizeof(struct shard_header) + layer_count * sizeof(struct shard_cell);
    return (uint32_t)round_up(bytes, CELL_ALIGNMENT);
}

uint64_t cell_seed(const struct shard_identity *identity, uint32_t layer)
{
    struct {
        kvf_digest key;
        uint16_t place[4];
    } input = {identity->key,
               {identity->group, identity->head, (uint16_t)layer, identity->token_count}};
    return XXH3_64bits(&input, sizeof input);
}

void shard_seal(uint8_t *shard, const struct shard_identity *identity,
                const struct shard_cell *cells)
{
    struct shard_header header = header_of(identity);
    memset(shard, 0, shard_directory_bytes(identity->layer_count));
    memcpy(shard, &header, sizeof header);
    memcpy(shard + sizeof header, cells, identity->layer_count * sizeof *cells);

    const struct shard_cell *last = &cells[identity->layer_count - 1];
    uint64_t end = (uint64_t)last->offset + last->stored_bytes;
    memset(shard + end, 0, round_up(end, SHARD_ALIGNMENT) - end);
}

static bool has_sound_size(const struct shard_cell *cell, uint32_t token_count)
{
    uint64_t padded_bytes = round_up(cell->raw_bytes, CELL_ALIGNMENT);
    if (cell->codec == CODEC_RAW) {
        return cell->stored_bytes == padded_bytes;
    }
    return cell->codec == CODEC_EXPONENTS && token_count > 0 &&
           token_count <= KVF_MAX_CHUNK_TOKENS && cell->raw_bytes % token_count == 0 &&
           codec_takes(cell->raw_bytes / token_count) && cell->stored_bytes % CELL_ALIGNMENT == 0 &&
           cell->stored_bytes < padded_bytes &&
           cell->stored_bytes >=
               codec_lay_out(cell->raw_bytes / token_count, token_count).exceptions;
}

bool shard_find_cell(const uint8_t *shard, uint64_t shard_bytes,
                     const struct shard_identity *identity, uint32_t layer, struct shard_cell *cell)
{
    struct shard_header header = header_of(identity);
    uint32_t directory_bytes = shard_directory_bytes(identity->layer_count);
    uint32_t index = layer - identity->first_layer;
    if (index >= identity->layer_count || shard_bytes < directory_bytes ||
        memcmp(shard, &header, sizeof header) != 0) {
        return false;
    }
    memcpy(cell, shard + sizeof header + index * sizeof *cell, sizeof *cell);
    return cell->raw_bytes > 0 && has_sound_size(cell, identity->token_count) &&
           cell->offset >= directory_bytes && cell->offset % CELL_ALIGNMENT == 0 &&
           (uint64_t)cell->offset + cell->stored_bytes <= shard_bytes;
}

uint64_t shard_saved_bytes(const uint8_t *shard, uint64_t shard_bytes, uint32_t layer_count)
{
    if (shard_bytes < shard_directory_bytes(layer_count)) {
        return 0;
    }
    uint64_t saved = 0;
    for (size_t i = 0; i < layer_count; i++) {
        struct shard_cell cell;
        memcpy(&cell, shard + sizeof(struct shard_header) + i * sizeof cell, sizeof cell);
        saved +=
            MAX(round_up(cell.raw_bytes, CELL_ALIGNMENT), cell.stored_bytes) - cell.stored_bytes;
    }
    return saved;
}

static bool is_whole(const uint8_t *shard, uint64_t shard_bytes,
                     const struct shard_identity *identity, uint16_t *scratch)
{
    for (uint32_t i = 0; i < identity->layer_count; i++) {
        uint32_t layer = identity->first_layer + i;
        struct shard_cell cell;
        if (!shard_find_cell(shard, shard_bytes, identity, layer, &cell)) {
            return false;
        }
        const void *entries = shard + cell.offset;
        if (cell.codec == CODEC_EXPONENTS) {
            struct codec_layout layout =
                codec_lay_out(cell.raw_bytes / identity->token_count, identity->token_count);
            kv_cpu_kernel(0)->decode(&layout, entries, cell.stored_bytes, scratch);
            entries = scratch;
        }
        if (cell.checksum != XXH3_64bits_withSeed(entries, round_up(cell.raw_bytes, CELL_ALIGNMENT),
                                                  cell_seed(identity, layer))) {
            return false;
        }
    }
    return true;
}

kvf_status shard_verify(const uint8_t *shard, uint64_t shard_bytes,
                        const struct shard_identity *identity)
{
    uint16_t *scratch = malloc(CODEC_MAX_CELL_BYTES);
    if (!scratch) {
        return KVF_NO_MEMORY;
    }
    kvf_status status = is_whole(shard, shard_bytes, identity, scratch) ? KVF_OK : KVF_CORRUPT;
    free(scratch);
    return status;
}
