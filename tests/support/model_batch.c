#include "tests/support/model_batch.h"

#include "kernels/model/noise.h"

enum {
    SPARE_BLOCKS = 2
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
    size_t block_values = (size_t)shape.kv_head_count * shape.block_tokens * 2 * shape.head_dim;
    return (struct paging){shape, poisoned_values(rig.params.dtype, block_count * block_values),
                           first_blocks, blocks, upload(blocks, block_count * sizeof *blocks)};
}

static size_t block_of(const struct paging *paging, uint32_t sequence, uint32_t position)
{
    return paging->blocks[paging->first_blocks[sequence] + position / paging->shape.block_tokens];
}

size_t key_index(const struct paging *paging, uint32_t sequence, uint32_t position,
                 uint32_t kv_head)
{
    const struct attention_shape *shape = &paging->shape;
    size_t head = block_of(paging, sequence, position) * shape->kv_head_count + kv_head;
    return (head * shape->block_tokens + position % shape->block_tokens) * 2 * shape->head_dim;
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

struct test_batch make_batch(const struct paging *paging, const struct chunk *chunks,
                             uint32_t chunk_count)
{
    struct batch_sequence *sequences = host_memory(chunk_count * sizeof *sequences);
    struct batch host = {
        .sequences = sequences, .blocks = paging->blocks, .sequence_count = chunk_count};
    for (uint32_t i = 0; i < chunk_count; i++) {
        const struct chunk *chunk = &chunks[i];
        sequences[i] = (struct batch_sequence){host.row_count, chunk->row_count, chunk->token_count,
                                               paging->first_blocks[chunk->sequence]};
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
    struct batch device = host;
    device.rows = upload(host.rows, host.row_count * sizeof *rows);
    device.sequences = upload(sequences, chunk_count * sizeof *sequences);
    device.blocks = paging->device_blocks;
    return (struct test_batch){host, device};
}
