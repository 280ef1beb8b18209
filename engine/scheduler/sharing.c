// Prefixes that sequences share on the device. A long sequence takes no part.
#include "base/digest.h"
#include "engine/scheduler/placement.h"

static kvf_digest block_key(struct sequence *sequence, uint32_t table, uint32_t index)
{
    uint32_t block_tokens = sequence->shape->block_tokens;
    for (; sequence->key_count <= index + 1; sequence->key_count++) {
        uint32_t block = sequence->key_count - 1;
        struct hasher hasher = hasher_start_plain();
        hasher_add(&hasher, &sequence->keys[block], sizeof(kvf_digest));
        hasher_add(&hasher, sequence->tokens + block * block_tokens,
                   block_tokens * sizeof *sequence->tokens);
        sequence->keys[block + 1] = hasher_finish(&hasher);
    }
    kvf_digest key = sequence->keys[index + 1];
    key.bytes[0] ^= (uint8_t)table;
    return key;
}

// The last token is always computed, for its logits.
static uint32_t count_shareable(const struct sequence *sequence)
{
    return sequence->is_long ? 0 : (sequence->token_count - 1) / sequence->shape->block_tokens;
}

static int32_t find_shared(struct sequence *sequence, const struct block_pool *pool, uint32_t table,
                           uint32_t index)
{
    kvf_digest key = block_key(sequence, table, index);
    return blocks_find(pool, &key);
}

static uint32_t first_kept(const struct sequence *sequence, uint32_t table, uint32_t prefix_blocks)
{
    return shape_first_kept(sequence->shape, table, prefix_blocks * sequence->shape->block_tokens);
}

// A full table ends the prefix at its first miss. A sliding one is searched from the end, and each
// miss moves its window back, which may take another table's into a gap.
uint32_t sequence_find_prefix(struct sequence *sequence, const struct block_pool *pool)
{
    const struct cache_shape *shape = sequence->shape;
    uint32_t own = sequence->planned_count / shape->block_tokens;
    uint32_t end = MAX(count_shareable(sequence), own);
    for (uint32_t table = 0; table < shape->table_count; table++) {
        for (uint32_t i = own; shape->window_tokens[table] == 0 && i < end; i++) {
            end = find_shared(sequence, pool, table, i) == KVF_NO_BLOCK ? i : end;
        }
    }
    for (uint32_t table = 0, agreed = 0; agreed < shape->table_count; agreed++) {
        for (uint32_t i = end;
             shape->window_tokens[table] > 0 && i > MAX(own, first_kept(sequence, table, end));) {
            if (find_shared(sequence, pool, table, --i) == KVF_NO_BLOCK) {
                end = i;
                agreed = 0;
            }
        }
        table = (table + 1) % shape->table_count;
    }
    return end;
}

uint32_t sequence_count_used(struct sequence *sequence, const struct block_pool *pool,
                             uint32_t prefix_blocks)
{
    uint32_t count = 0;
    for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
        for (uint32_t i = first_kept(sequence, table, prefix_blocks); i < prefix_blocks; i++) {
            count += pool->blocks[find_shared(sequence, pool, table, i)].user_count > 0;
        }
    }
    return count;
}

bool sequence_is_in_pool(struct sequence *sequence, const struct block_pool *pool)
{
    uint32_t count = count_shareable(sequence);
    return count > 0 && sequence_find_prefix(sequence, pool) == count;
}

bool sequence_may_be_overtaken(struct sequence *sequence, const struct block_pool *pool)
{
    uint32_t next = sequence->planned_count / sequence->shape->block_tokens;
    uint32_t end = count_shareable(sequence);
    return next < end && (shape_has_full_tables(sequence->shape) ||
                          find_shared(sequence, pool, 0, next) != KVF_NO_BLOCK ||
                          find_shared(sequence, pool, 0, end - 1) != KVF_NO_BLOCK);
}

void sequence_share_prefix(struct sequence *sequence, struct block_pool *pool)
{
    const struct cache_shape *shape = sequence->shape;
    uint32_t first = sequence->planned_count;
    bool is_touched = sequence->step_count > 0 || sequence->transfer_count > 0;
    if (is_touched && first % shape->block_tokens != 0) {
        return; // a step is writing to the block that would be given up, or a save reading it
    }
    uint32_t end = sequence->coming.stage == COMING_NONE ? sequence_find_prefix(sequence, pool) : 0;
    if (end * shape->block_tokens <= first) {
        return;
    }
    for (uint32_t table = 0; table < shape->table_count; table++) {
        uint32_t kept = first_kept(sequence, table, end);
        for (uint32_t i = first / shape->block_tokens; i < end; i++) {
            int32_t block = i < kept ? KVF_NO_BLOCK : find_shared(sequence, pool, table, i);
            if (block != KVF_NO_BLOCK) {
                blocks_share(pool, block);
            }
            sequence_set_block(sequence, pool, table, i, block);
        }
    }
    sequence->planned_count = end * shape->block_tokens;
    if (sequence_has_only_prompt(sequence)) {
        sequence->cached.device += sequence->planned_count - first;
    }
    sequence_slide(sequence, pool);
}

bool sequences_go_on_alike(struct sequence *sequence, struct sequence *other)
{
    uint32_t index = sequence->planned_count / sequence->shape->block_tokens;
    if (other->planned_count != sequence->planned_count ||
        index >= MIN(count_shareable(sequence), count_shareable(other))) {
        return false;
    }
    kvf_digest keys[] = {block_key(sequence, 0, index), block_key(other, 0, index)};
    return digest_equal(&keys[0], &keys[1]);
}

void sequence_publish(struct sequence *sequence, struct block_pool *pool)
{
    const struct cache_shape *shape = sequence->shape;
    uint32_t full = MIN(sequence->planned_count, sequence->token_count) / shape->block_tokens;
    for (; !sequence->is_long && sequence->published_count < full; sequence->published_count++) {
        for (uint32_t table = 0; table < shape->table_count; table++) {
            int32_t block = sequence_table(sequence, table)[sequence->published_count];
            if (block != KVF_NO_BLOCK) {
                kvf_digest key = block_key(sequence, table, sequence->published_count);
                blocks_publish(pool, block, &key);
            }
        }
    }
}
