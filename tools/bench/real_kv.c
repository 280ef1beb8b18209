// The file of --kv is cells end to end: 256 tokens, each 128 keys and 128 values in bfloat16.
#include <stdlib.h>
#include <string.h>

#include "engine/checkpoint/json_file.h"
#include "tools/bench/rig.h"

enum {
    ROW_BYTES = 256,
    CELL_BYTES = KVF_MAX_CHUNK_TOKENS * 2 * ROW_BYTES,
};

// `image` is a layer's memory, on the host.
static void tile_layer(const struct rig *rig, const struct buffer *cells, uint32_t layer,
                       uint8_t *image)
{
    const struct rig_setup *setup = &rig->setup;
    for (uint64_t token = 0; token < setup->token_count; token++) {
        uint64_t chunk = token / KVF_MAX_CHUNK_TOKENS;
        uint8_t *keys = image +
                        (uint64_t)rig->stored_blocks[token / RIG_BLOCK_TOKENS] * rig->page_bytes +
                        token % RIG_BLOCK_TOKENS * setup->rank_heads * ROW_BYTES;
        for (uint64_t head = 0; head < setup->rank_heads; head++) {
            uint64_t cell = (chunk * setup->layer_count + layer) * setup->rank_heads + head;
            const uint8_t *entry = (const uint8_t *)cells->data +
                                   cell % (cells->size / CELL_BYTES) * CELL_BYTES +
                                   token % KVF_MAX_CHUNK_TOKENS * 2 * ROW_BYTES;
            memcpy(keys + head * ROW_BYTES, entry, ROW_BYTES);
            memcpy(keys + rig->layer_bytes / 2 + head * ROW_BYTES, entry + ROW_BYTES, ROW_BYTES);
        }
    }
}

static kvf_status tile(const struct rig *rig, const struct buffer *cells)
{
    if (cells->size == 0 || cells->size % CELL_BYTES != 0) {
        return FAIL(KVF_INVALID,
                    "%s is not what `python -m kvferry.bench_compression --save` writes",
                    rig->bench->kv_path);
    }
    uint8_t *copy = rig->setup.on_gpu ? calloc(1, rig->layer_bytes) : NULL;
    kvf_status status = rig->setup.on_gpu && !copy ? FAIL_NO_MEMORY() : KVF_OK;
    for (uint32_t layer = 0; layer < rig->setup.layer_count && status == KVF_OK; layer++) {
        uint8_t *memory = rig_page(rig, layer, 0, 0);
        tile_layer(rig, cells, layer, copy ? copy : memory);
        status =
            copy ? gpu_result(rig, rig->bench->gpu->copy(memory, copy, rig->layer_bytes)) : KVF_OK;
    }
    free(copy);
    return status;
}

kvf_status rig_fill_with_real_kv(const struct rig *rig)
{
    if (rig->setup.row_bytes != ROW_BYTES) {
        return KVF_OK; // a suite that measures no transfer
    }
    struct buffer cells = {0};
    kvf_status status = read_whole_file(rig->bench->kv_path, &cells);
    status = status == KVF_OK ? tile(rig, &cells) : status;
    buffer_free(&cells);
    return status;
}
