#include "kvstore/core/catalog.h"

#include <stdlib.h>

#include "base/digest.h"

static bool in_range(uint32_t count, uint32_t most)
{
    return count > 0 && count <= most;
}

bool shape_is_valid(const struct namespace_shape *shape)
{
    bool valid = in_range(shape->chunk_tokens, KVF_MAX_CHUNK_TOKENS) &&
                 in_range(shape->group_count, MAX_GROUPS);
    for (uint32_t i = 0; valid && i < shape->group_count; i++) {
        const struct group_shape *group = &shape->groups[i];
        valid = in_range(group->head_count, MAX_HEADS) && in_range(group->layer_count, MAX_LAYERS);
    }
    return valid;
}

bool shape_holds(const struct namespace_shape *shape, const struct shard_run *run)
{
    if (run->group >= shape->group_count) {
        return false;
    }
    const struct group_shape *group = &shape->groups[run->group];
    return in_range(run->token_count, shape->chunk_tokens) && run->head_count > 0 &&
           run->layer_count > 0 && run->first_head + run->head_count <= group->head_count &&
           run->first_layer + run->layer_count <= group->layer_count;
}

struct space *catalog_find(const struct catalog *catalog, const kvf_digest *id)
{
    struct space *space = LIST_FIRST(catalog);
    while (space && !digest_equal(&space->shape.id, id)) {
        space = LIST_NEXT(space, link);
    }
    return space;
}

struct space *catalog_add(struct catalog *catalog, const struct namespace_shape *shape,
                          const char *description)
{
    struct space *space = catalog_find(catalog, &shape->id);
    if (space) {
        return space;
    }
    size_t description_bytes = strlen(description) + 1;
    space = calloc(1, sizeof *space + description_bytes);
    if (!space) {
        return NULL;
    }
    space->shape = *shape;
    memcpy(space->description, description, description_bytes);
    for (uint32_t i = 0; i < shape->group_count; i++) {
        space->full_groups |= (uint16_t)((shape->groups[i].attention == KVF_ATTENTION_FULL) << i);
    }
    LIST_INSERT_HEAD(catalog, space, link);
    return space;
}

void catalog_remove(struct space *space)
{
    LIST_REMOVE(space, link);
    free(space);
}

void catalog_clear(struct catalog *catalog)
{
    for (struct space *space = LIST_FIRST(catalog), *next; space; space = next) {
        next = LIST_NEXT(space, link);
        free(space);
    }
    LIST_INIT(catalog);
}
