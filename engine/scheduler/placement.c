#include "engine/scheduler/placement.h"

#include <string.h>

#include "base/util.h"

static uint32_t blocks_for(const struct sequence *sequence, uint32_t token_count)
{
    return (uint32_t)divide_up(token_count, sequence->shape->block_tokens);
}

static bool is_full(const struct sequence *sequence, uint32_t table)
{
    return sequence->shape->window_tokens[table] == 0;
}

// Whether the table takes its blocks as it goes, and not all at the start.
static bool is_rolling(const struct sequence *sequence, uint32_t table)
{
    return sequence->is_long || !is_full(sequence, table);
}

bool sequence_has_gaps(const struct sequence *sequence)
{
    return sequence->is_long || shape_has_windows(sequence->shape);
}

static bool has_block(const struct sequence *sequence, uint32_t table, uint32_t index)
{
    return index < sequence->block_count && sequence_table(sequence, table)[index] != KVF_NO_BLOCK;
}

static void extend_tables(struct sequence *sequence, uint32_t block_count)
{
    for (; sequence->block_count < block_count; sequence->block_count++) {
        for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
            sequence_table(sequence, table)[sequence->block_count] = KVF_NO_BLOCK;
        }
    }
}

void sequence_set_block(struct sequence *sequence, struct block_pool *pool, uint32_t table,
                        uint32_t index, int32_t block)
{
    extend_tables(sequence, index + 1);
    int32_t *entry = sequence_table(sequence, table) + index;
    if (*entry != KVF_NO_BLOCK) {
        blocks_release(pool, *entry, BLOCK_RECENT);
    }
    *entry = block;
}

// Returns whether there were enough.
static bool fill(struct sequence *sequence, struct block_pool *pool, uint32_t table, uint32_t first,
                 uint32_t end)
{
    for (uint32_t i = first; i < end; i++) {
        if (!has_block(sequence, table, i)) {
            if (pool->free_count == 0) {
                return false;
            }
            sequence_set_block(sequence, pool, table, i, blocks_take(pool));
        }
    }
    return true;
}

// ---- Taking blocks ----

static uint32_t stock_end(const struct sequence *sequence, uint32_t table, uint32_t first)
{
    uint32_t end = blocks_for(sequence, sequence->token_count);
    return is_rolling(sequence, table) ? MIN(end, first + shape_span_blocks(sequence->shape)) : end;
}

uint32_t sequence_blocks_wanted(struct sequence *sequence, const struct block_pool *pool)
{
    const struct cache_shape *shape = sequence->shape;
    uint32_t prefix = sequence_find_prefix(sequence, pool);
    uint32_t wanted = 0;
    for (uint32_t table = 0; table < shape->table_count; table++) {
        wanted += stock_end(sequence, table, prefix) -
                  shape_first_kept(shape, table, prefix * shape->block_tokens);
    }
    return MIN(wanted, pool->block_count) - sequence_count_used(sequence, pool, prefix);
}

// Sliding tables grow together, so that if blocks run out none has more than it can use.
void sequence_stock(struct sequence *sequence, struct block_pool *pool)
{
    uint32_t first = sequence->planned_count / sequence->shape->block_tokens;
    uint32_t end = UINT32_MAX;
    for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
        end = MIN(end, stock_end(sequence, table, first));
        if (!is_rolling(sequence, table)) {
            bool fits = fill(sequence, pool, table, first, stock_end(sequence, table, first));
            ASSERT(fits);
        }
    }
    extend_tables(sequence, first + 1);
    sequence_grow(sequence, pool, sequence->planned_count, end * sequence->shape->block_tokens, 0);
}

uint32_t sequence_grow(struct sequence *sequence, struct block_pool *pool, uint32_t first_token,
                       uint32_t end_token, uint32_t spare_count)
{
    const struct cache_shape *shape = sequence->shape;
    for (uint32_t i = first_token / shape->block_tokens; i < blocks_for(sequence, end_token); i++) {
        uint32_t missing = 0;
        for (uint32_t table = 0; table < shape->table_count; table++) {
            missing += !has_block(sequence, table, i);
        }
        if (missing > 0 && missing + spare_count > pool->free_count) {
            return MAX(first_token, i * shape->block_tokens);
        }
        for (uint32_t table = 0; table < shape->table_count; table++) {
            fill(sequence, pool, table, i, i + 1);
        }
    }
    return end_token;
}

// ---- Loads ----

static void drop_stock(struct sequence *sequence, struct block_pool *pool)
{
    for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
        for (uint32_t i = blocks_for(sequence, sequence->planned_count);
             is_rolling(sequence, table) && i < sequence->block_count; i++) {
            sequence_set_block(sequence, pool, table, i, KVF_NO_BLOCK);
        }
    }
}

// As little as leaves room for the rest of the prompt. A load has one range for all its tables, so
// that must reach back as far as any window.
static uint32_t choose_far_count(const struct sequence *sequence, uint32_t end_token,
                                 uint32_t block_count)
{
    const struct cache_shape *shape = sequence->shape;
    uint32_t fitting = MIN(shape_resident_tokens(shape, block_count), sequence->token_count);
    uint32_t far_count =
        (uint32_t)MIN(round_up(sequence->token_count - fitting, shape->chunk_tokens),
                      round_down(end_token, shape->chunk_tokens));
    for (uint32_t table = 0; table < shape->table_count; table++) {
        if (!is_full(sequence, table)) {
            far_count =
                MIN(far_count, shape_first_kept(shape, table, end_token) * shape->block_tokens);
        }
    }
    return far_count;
}

bool sequence_place_load(struct sequence *sequence, struct block_pool *pool, uint32_t end_token,
                         uint32_t spare_count)
{
    const struct cache_shape *shape = sequence->shape;
    ASSERT(sequence->planned_count % shape->block_tokens == 0);
    drop_stock(sequence, pool);
    if (sequence->is_long) {
        sequence->far_count = choose_far_count(
            sequence, end_token, pool->free_count - MIN(pool->free_count, spare_count));
    }
    uint32_t start = MAX(sequence->planned_count, sequence->far_count) / shape->block_tokens;
    extend_tables(sequence, blocks_for(sequence, end_token));
    for (uint32_t table = 0; table < shape->table_count; table++) {
        uint32_t first = MAX(start, shape_first_kept(shape, table, end_token));
        if (!fill(sequence, pool, table, first, blocks_for(sequence, end_token))) {
            return false;
        }
    }
    return true;
}

void sequence_undo_load(struct sequence *sequence, struct block_pool *pool)
{
    drop_stock(sequence, pool);
    sequence->far_count = 0;
    sequence_stock(sequence, pool);
}

// ---- Giving blocks back ----

static void release_front(struct sequence *sequence, struct block_pool *pool, uint32_t table,
                          uint32_t end)
{
    int32_t *blocks = sequence_table(sequence, table);
    for (uint32_t *first = &sequence->first_blocks[table]; *first < end; (*first)++) {
        if (blocks[*first] != KVF_NO_BLOCK) {
            blocks_release(pool, blocks[*first], BLOCK_PASSED);
            blocks[*first] = KVF_NO_BLOCK;
        }
    }
}

void sequence_slide(struct sequence *sequence, struct block_pool *pool)
{
    const struct cache_shape *shape = sequence->shape;
    uint32_t token = sequence->step_count > 0 ? sequence->computed_count : sequence->planned_count;
    for (uint32_t table = 0; table < shape->table_count; table++) {
        uint32_t kept = shape_first_kept(shape, table, token);
        if (sequence->first_blocks[table] < kept) {
            uint32_t saving = sequence_first_saving(sequence) / shape->block_tokens;
            release_front(sequence, pool, table, MIN(kept, saving));
        }
    }
}

bool sequence_lags(const struct sequence *sequence)
{
    for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
        if (sequence->first_blocks[table] <
            shape_first_kept(sequence->shape, table, sequence->planned_count)) {
            return true;
        }
    }
    return false;
}

void sequence_spill(struct sequence *sequence, struct block_pool *pool, uint32_t end_token)
{
    for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
        if (is_full(sequence, table)) {
            release_front(sequence, pool, table, blocks_for(sequence, end_token));
        }
    }
    sequence->far_count = end_token;
}

uint32_t sequence_count_blocks(const struct sequence *sequence)
{
    uint32_t count = 0;
    for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
        for (uint32_t i = sequence->first_blocks[table]; i < sequence->block_count; i++) {
            count += has_block(sequence, table, i);
        }
    }
    return count;
}

uint32_t sequence_count_spillable(const struct sequence *sequence, uint32_t end_token)
{
    uint32_t count = 0;
    for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
        count +=
            is_full(sequence, table) ? blocks_for(sequence, end_token - sequence->far_count) : 0;
    }
    return count;
}

// From the end, so that a block outlives those that follow it.
void sequence_release(struct sequence *sequence, struct block_pool *pool)
{
    for (; sequence->block_count > 0; sequence->block_count--) {
        for (uint32_t table = 0; table < sequence->shape->table_count; table++) {
            sequence_set_block(sequence, pool, table, sequence->block_count - 1, KVF_NO_BLOCK);
        }
    }
    memset(sequence->first_blocks, 0, sizeof sequence->first_blocks);
    sequence->published_count = 0;
    sequence->planned_count = 0;
    sequence->computed_count = 0;
    sequence->saved_count = 0;
    sequence->far_count = 0;
    sequence->coming.stage = COMING_NONE;
}
