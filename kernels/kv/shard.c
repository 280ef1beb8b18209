#include "kernels/kv/shard.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/util.h"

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
    return cell->codec == CODEC_RAW && cell->raw_bytes > 0 &&
           cell->stored_bytes == round_up(cell->raw_bytes, CELL_ALIGNMENT) &&
           cell->offset >= directory_bytes && cell->offset % CELL_ALIGNMENT == 0 &&
           (uint64_t)cell->offset + cell->stored_bytes <= shard_bytes;
}

bool shard_verify(const uint8_t *shard, uint64_t shard_bytes, const struct shard_identity *identity)
{
    for (uint32_t i = 0; i < identity->layer_count; i++) {
        uint32_t layer = identity->first_layer + i;
        struct shard_cell cell;
        if (!shard_find_cell(shard, shard_bytes, identity, layer, &cell) ||
            cell.checksum != XXH3_64bits_withSeed(shard + cell.offset, cell.stored_bytes,
                                                  cell_seed(identity, layer))) {
            return false;
        }
    }
    return true;
}
