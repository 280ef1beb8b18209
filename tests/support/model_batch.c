#include "tests/support/model_batch.h"

#include "kernels/model/noise.h"

enum {
    SPARE_BLOCKS = 2,
    GARBAGE_BLOCK = 0x3badb10c,
};

struct paging make_paging(struct attention_shape shape, const uint32_t *token_counts,
                          uint32_t sequence_count)
{
    uint32_t *first_blocks = host_memory(sequence_count * sizeof *first_blocks);
    uint32_t block_count = 0;
    for (uint32_t i = 0; i < sequence_count; i++) {
        first_blocks[i] = block_count;
        block_count += (uint32_t)divide_up(token_counts[i], shape.block_tokens);
    }
    block_count += SPARE_BLOCKS;
    int32_t *blocks = host_memory(block_count * sizeof *blocks);
    for (uint32_t i = 0; i < block_count; i++) {
        size_t other = noise_bits(block_count, i) % (i + 1);
        blocks[i] = blocks[other];
        blocks[other] = (int32_t)i;
    }
    enum dtype dtype = rig.params.dtype;
    size_t size_bytes = (size_t)block_count * shape.kv_head_count * tile_bytes(&shape, dtype);
    return (struct paging){
        .shape = shape,
        .pages = poisoned_values(dtype, size_bytes / dtype_bytes(dtype)),
        .first_blocks = first_blocks,
        .blocks = blocks,
        .device_blocks = upload(blocks, block_count * sizeof *blocks),
        .block_count = block_count,
    };
}

static size_t block_of(const struct paging *paging, uint32_t sequence, uint32_t position)
{
    return paging->blocks[paging->first_blocks[sequence] + position / paging->shape.block_tokens];
}

size_t entry_number(const struct paging *paging, uint32_t sequence, uint32_t position,
                    uint32_t kv_head)
{
    const struct attention_shape *shape = &paging->shape;
    size_t head = block_of(paging, sequence, position) * shape->kv_head_count + kv_head;
    return head * shape->block_tokens + position % shape->block_tokens;
}

static struct batch_row make_row(const struct paging *paging, uint32_t sequence, uint32_t position)
{
    uint32_t block_tokens = paging->shape.block_tokens;
    return (struct batch_row){
        .token = (int32_t)(noise_bits(sequence, position) % rig.params.vocabulary_size),
        .position = position,
        .slot = (int32_t)(block_of(paging, sequence, position) * block_tokens +
                          position % block_tokens),
    };
}

uint32_t first_kept_token(const struct attention_shape *shape, struct chunk chunk)
{
    uint32_t first_end = chunk.token_count + 1 - chunk.row_count;
    uint32_t seen = shape->window_tokens ? MIN(shape->window_tokens, first_end) : first_end;
    return (uint32_t)round_down(first_end - seen, shape->block_tokens);
}

static void make_window_tables(const struct paging *paging, const struct chunk *chunks,
                               struct batch_sequence *sequences, struct test_batch *batch)
{
    uint32_t block_tokens = paging->shape.block_tokens;
    int32_t *blocks = host_memory(paging->block_count * sizeof *blocks);
    uint32_t size = 0;
    for (uint32_t i = 0; i < batch->host.sequence_count; i++) {
        uint32_t kept = first_kept_token(&paging->shape, chunks[i]) / block_tokens;
        uint32_t first = i % 2 == 0 ? kept : 0;
        sequences[i].first_block = (int32_t)size - (int32_t)first;
        for (uint32_t block = first; block * block_tokens < chunks[i].token_count; block++) {
            size_t own = block_of(paging, chunks[i].sequence, block * block_tokens);
            blocks[size++] = block < kept ? GARBAGE_BLOCK : (int32_t)own;
        }
    }
    batch->host.blocks = blocks;
    batch->device.blocks = upload(blocks, size * sizeof *blocks);
    batch->table_size = size;
}

struct test_batch make_batch(const struct paging *paging, const struct chunk *chunks,
                             uint32_t chunk_count)
{
    struct batch_sequence *sequences = host_memory(chunk_count * sizeof *sequences);
    struct batch host = {
        .sequences = sequences, .blocks = paging->blocks, .sequence_count = chunk_count};
    for (uint32_t i = 0; i < chunk_count; i++) {
        const struct chunk *chunk = &chunks[i];
        sequences[i] = (struct batch_sequence){host.row_count, chunk->row_count, chunk->token_count,
                                               (int32_t)paging->first_blocks[chunk->sequence]};
        host.single_count += host.single_count == i && chunk->row_count == 1;
        host.most_rows = MAX(host.most_rows, chunk->row_count);
        host.row_count += chunk->row_count;
    }
    struct batch_row *rows = host_memory(host.row_count * sizeof *rows);
    host.rows = rows;
    for (const struct chunk *chunk = chunks; chunk < chunks + chunk_count; chunk++) {
        for (uint32_t left = chunk->row_count; left > 0; left--) {
            *rows++ = chunk->token_count == 0
                          ? (struct batch_row){.slot = NO_SLOT}
                          : make_row(paging, chunk->sequence, chunk->token_count - left);
        }
    }
    struct test_batch batch = {host, host, paging->block_count};
    batch.device.blocks = paging->device_blocks;
    if (paging->shape.window_tokens > 0) {
        make_window_tables(paging, chunks, sequences, &batch);
    }
    batch.device.rows = upload(host.rows, host.row_count * sizeof *rows);
    batch.device.sequences = upload(sequences, chunk_count * sizeof *sequences);
    return batch;
}
