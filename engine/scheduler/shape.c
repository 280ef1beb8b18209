#include "engine/scheduler/shape.h"

#include "base/util.h"

static uint32_t count_full_tables(const struct cache_shape *shape)
{
    uint32_t count = 0;
    for (uint32_t table = 0; table < shape->table_count; table++) {
        count += shape->window_tokens[table] == 0;
    }
    return count;
}

bool shape_has_windows(const struct cache_shape *shape)
{
    return count_full_tables(shape) < shape->table_count;
}

bool shape_has_full_tables(const struct cache_shape *shape)
{
    return count_full_tables(shape) > 0;
}

uint32_t shape_first_kept(const struct cache_shape *shape, uint32_t table, uint32_t token)
{
    uint32_t window = shape->window_tokens[table];
    uint32_t first_seen = window == 0 ? 0 : token - MIN(token, window - 1);
    return (uint32_t)round_down(first_seen, shape->chunk_tokens) / shape->block_tokens;
}

uint32_t shape_span_blocks(const struct cache_shape *shape)
{
    uint32_t window = 1;
    for (uint32_t table = 0; table < shape->table_count; table++) {
        window = MAX(window, shape->window_tokens[table]);
    }
    return (uint32_t)divide_up(window - 1 + shape->chunk_tokens, shape->block_tokens);
}

uint32_t shape_least_blocks(const struct cache_shape *shape)
{
    return shape->table_count * shape_span_blocks(shape);
}

uint32_t shape_resident_tokens(const struct cache_shape *shape, uint32_t block_count)
{
    if (block_count < shape_least_blocks(shape)) {
        return block_count / shape->table_count * shape->block_tokens;
    }
    uint32_t full_count = count_full_tables(shape);
    uint32_t sliding_blocks = (shape->table_count - full_count) * shape_span_blocks(shape);
    return full_count == 0 ? UINT32_MAX
                           : (block_count - sliding_blocks) / full_count * shape->block_tokens;
}
