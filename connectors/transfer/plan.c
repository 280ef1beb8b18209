#include "connectors/transfer/plan.h"

#include "base/digest.h"
#include "base/status.h"
#include "connectors/identity/prompt.h"
#include "kernels/kv/shard.h"

static uint32_t chunk_tokens_of(const struct plan *plan)
{
    return plan->space->shape.chunk_tokens;
}

const kvf_digest *plan_key(const struct plan *plan, uint32_t chunk)
{
    return (const kvf_digest *)plan->keys.data + 1 + (chunk - plan->first_chunk);
}

uint16_t plan_anchor(const struct plan *plan, uint32_t chunk)
{
    return ((const uint16_t *)plan->anchors.data)[1 + chunk - plan->first_chunk];
}

uint32_t plan_chunk_tokens(const struct plan *plan, uint32_t chunk)
{
    return MIN(chunk_tokens_of(plan), plan->stored_end - chunk * chunk_tokens_of(plan));
}

uint32_t plan_cell_entries(const struct plan *plan, struct planned_run run)
{
    bool is_state = plan->space->groups[run.group].attention == KVF_ATTENTION_STATE;
    return is_state ? 1 : plan_chunk_tokens(plan, run.chunk);
}

uint32_t plan_cell_bytes(const struct plan *plan, struct planned_run run, uint32_t layer)
{
    return plan_cell_entries(plan, run) *
           namespace_layer(plan->space, run.group, layer)->spec.entry_bytes;
}

uint64_t plan_shard_bytes(const struct plan *plan, struct planned_run run)
{
    uint64_t bytes = shard_directory_bytes(run.layer_count);
    for (uint32_t i = 0; i < run.layer_count; i++) {
        bytes += round_up(plan_cell_bytes(plan, run, run.first_layer + i), CELL_ALIGNMENT);
    }
    return round_up(bytes, SHARD_ALIGNMENT);
}

// The entry of a table for the block that holds `token`, which lies in the transfer's range.
static const int32_t *block_of(const struct plan *plan, uint32_t table, uint32_t token)
{
    const struct table_shape *shape = &plan->pages->tables[table];
    size_t index =
        shape->is_state ? 0 : token / shape->block_tokens - plan->first_token / shape->block_tokens;
    return (const int32_t *)plan->blocks.data + plan->table_offsets[table] + index;
}

void plan_list_slots(const struct plan *plan, struct planned_run run, uint32_t table,
                     int32_t *slots)
{
    const struct table_shape *shape = &plan->pages->tables[table];
    uint32_t count = plan_cell_entries(plan, run);
    uint32_t token = shape->is_state ? plan->end_token - 1 : run.chunk * chunk_tokens_of(plan);
    for (uint32_t i = 0; i < count; i++, token++) {
        bool in_range = token >= plan->first_token && token < plan->end_token;
        int32_t block = in_range ? *block_of(plan, table, token) : KVF_NO_BLOCK;
        slots[i] =
            block == KVF_NO_BLOCK
                ? KV_NO_SLOT
                : (int32_t)((uint32_t)block * shape->block_tokens + token % shape->block_tokens);
    }
}

static kvf_status read_tokens(struct plan *plan, const kvf_transfer_params *params)
{
    uint32_t length = kvf_prompt_length(params->prompt);
    uint32_t chunk_tokens = chunk_tokens_of(plan);
    uint32_t stored_tokens = params->stored_tokens ? params->stored_tokens : params->end_token;
    if (params->first_token > params->end_token || params->end_token > length) {
        return FAIL(KVF_INVALID, "tokens %u to %u are no range of a prompt of %u",
                    params->first_token, params->end_token, length);
    }
    if (stored_tokens < params->end_token || stored_tokens > length) {
        return FAIL(KVF_INVALID,
                    "stored_tokens is %u, and must be from end_token (%u) to the prompt's %u",
                    stored_tokens, params->end_token, length);
    }
    uint32_t page_tokens = MAX(plan->space->opaque_block_tokens, 1);
    if (params->first_token % page_tokens != 0 || params->end_token % page_tokens != 0) {
        return FAIL(KVF_INVALID, "opaque pages move whole: tokens must be multiples of %u",
                    page_tokens);
    }
    bool is_empty = params->first_token == params->end_token;
    plan->first_chunk = params->first_token / chunk_tokens;
    plan->first_token = plan->direction == KV_PACK && !is_empty ? plan->first_chunk * chunk_tokens
                                                                : params->first_token;
    plan->end_token = params->end_token;
    plan->stored_end = (uint32_t)MIN(stored_tokens, round_up(params->end_token, chunk_tokens));
    TRY(is_empty ? KVF_OK : prompt_check_end(params->prompt, plan->stored_end));
    size_t key_count = 1 + divide_up(plan->stored_end, chunk_tokens) - plan->first_chunk;
    return buffer_extend(&plan->keys, key_count * sizeof(kvf_digest)) &&
                   buffer_extend(&plan->anchors, key_count * sizeof(uint16_t))
               ? KVF_OK
               : FAIL_NO_MEMORY();
}

static kvf_status read_layers(struct plan *plan, const kvf_transfer_params *params)
{
    const kvf_pages *pages = plan->pages;
    uint32_t model_layers = plan->space->layer_count;
    if (params->first_layer >= model_layers ||
        params->layer_count > model_layers - params->first_layer) {
        return FAIL(KVF_INVALID, "%u layers from layer %u are not among the namespace's %u",
                    params->layer_count, params->first_layer, model_layers);
    }
    uint32_t end = params->layer_count ? params->first_layer + params->layer_count : model_layers;
    plan->first_layer = MAX(params->first_layer, pages->first_layer);
    plan->end_layer = MIN(end, pages->first_layer + pages->layer_count);
    for (uint32_t i = plan->first_layer; i < plan->end_layer; i++) {
        const struct layer *layer = &plan->space->layers[i];
        struct planned_group *group = &plan->groups[layer->group];
        group->first_layer = group->layer_count == 0 ? layer->ordinal : group->first_layer;
        group->layer_count++;
        plan->has_full_layers |= layer->spec.attention == KVF_ATTENTION_FULL;
        group->tables |= (uint64_t)1 << pages->layer_tables[i - pages->first_layer];
    }
    return KVF_OK;
}

static kvf_status read_table(struct plan *plan, const kvf_transfer_params *params, uint32_t index,
                             bool may_have_gaps)
{
    const struct table_shape *shape = &plan->pages->tables[index];
    size_t first = shape->is_state ? 0 : plan->first_token / shape->block_tokens;
    size_t end = shape->is_state ? 1 : divide_up(plan->end_token, shape->block_tokens);
    const kvf_block_table *table =
        params->tables && index < params->table_count ? &params->tables[index] : NULL;
    if (!table || !table->blocks || table->count < end || (shape->is_state && table->count > 1)) {
        return FAIL(KVF_INVALID, "block table %u has %zu entries, and the transfer needs %zu",
                    index, table ? table->count : 0, end);
    }
    for (size_t i = first; i < end; i++) {
        int32_t block = table->blocks[i];
        if ((uint32_t)block >= shape->block_count && !(block == KVF_NO_BLOCK && may_have_gaps)) {
            return FAIL(KVF_INVALID,
                        "entry %zu of block table %u is %d, and the pages have %u blocks", i, index,
                        block, shape->block_count);
        }
    }
    plan->table_offsets[index] = BUFFER_COUNT(plan->blocks, int32_t);
    buffer_append(&plan->blocks, table->blocks + first, (end - first) * sizeof(int32_t));
    return plan->blocks.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status read_tables(struct plan *plan, const kvf_transfer_params *params)
{
    uint64_t used = 0;
    uint64_t gapless = 0;
    for (uint32_t i = 0; i < plan->space->shape.group_count; i++) {
        used |= plan->groups[i].tables;
        gapless |=
            plan->space->groups[i].attention == KVF_ATTENTION_FULL ? plan->groups[i].tables : 0;
    }
    for (uint32_t i = 0; i < plan->pages->table_count; i++) {
        TRY(used >> i & 1 ? read_table(plan, params, i, !(gapless >> i & 1)) : KVF_OK);
    }
    return KVF_OK;
}

struct block_census {
    bool has_any;
    bool has_all;
};

static struct block_census count_blocks(const struct plan *plan, uint32_t group,
                                        uint32_t first_token, uint32_t end_token)
{
    struct block_census census = {false, true};
    for (uint64_t tables = plan->groups[group].tables; tables != 0 && first_token < end_token;
         tables &= tables - 1) {
        uint32_t table = (uint32_t)__builtin_ctzll(tables);
        const int32_t *last = block_of(plan, table, end_token - 1);
        for (const int32_t *block = block_of(plan, table, first_token); block <= last; block++) {
            census.has_any |= *block != KVF_NO_BLOCK;
            census.has_all &= *block != KVF_NO_BLOCK;
        }
    }
    return census;
}

// A load that succeeds must leave nothing unwritten that the match needs.
static kvf_status check_gaps(const struct plan *plan, uint32_t index, uint32_t stored_tokens)
{
    const struct group *group = &plan->space->groups[index];
    if (group->attention == KVF_ATTENTION_SLIDING &&
        !count_blocks(plan, index, MAX(plan->first_token, window_start(group, stored_tokens)),
                      plan->end_token)
             .has_all) {
        return FAIL(KVF_INVALID,
                    "a block table has KVF_NO_BLOCK within the window that ends at token %u",
                    stored_tokens);
    }
    if (group->attention == KVF_ATTENTION_STATE && plan->groups[index].layer_count > 0 &&
        count_blocks(plan, index, plan->first_token, plan->end_token).has_all !=
            (plan->end_token == stored_tokens)) {
        return FAIL(KVF_INVALID,
                    "state is held for token %u: a load that ends there needs a block for it, and "
                    "one that ends before takes KVF_NO_BLOCK",
                    stored_tokens);
    }
    return KVF_OK;
}

// A store needs every block of the chunk, since shards are whole. A load needs just one to fill.
static bool takes_run(const struct plan *plan, struct planned_run run)
{
    uint32_t first_token = MAX(plan->first_token, run.chunk * chunk_tokens_of(plan));
    uint32_t end_token = MIN(plan->end_token, (run.chunk + 1) * chunk_tokens_of(plan));
    bool is_state = plan->space->groups[run.group].attention == KVF_ATTENTION_STATE;
    struct block_census census = count_blocks(plan, run.group, first_token, end_token);
    return census.has_any && (census.has_all || plan->direction == KV_UNPACK) &&
           (!is_state || end_token == plan->end_token);
}

static kvf_status list_runs(struct plan *plan, uint32_t stored_tokens)
{
    uint32_t group_count = plan->space->shape.group_count;
    for (uint32_t group = 0; group < group_count && plan->direction == KV_UNPACK; group++) {
        TRY(check_gaps(plan, group, stored_tokens));
    }
    for (struct planned_run run = {.chunk = plan->first_chunk, .band = (uint16_t)plan->first_layer};
         run.chunk * chunk_tokens_of(plan) < plan->end_token; run.chunk++) {
        for (run.group = 0; run.group < group_count; run.group++) {
            run.first_layer = plan->groups[run.group].first_layer;
            run.layer_count = plan->groups[run.group].layer_count;
            if (takes_run(plan, run)) {
                BUFFER_PUSH(&plan->runs, run);
            }
        }
    }
    return plan->runs.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

// A tail with state is kept: a longer chunk has no snapshot at that token.
static kvf_status find_superseded(struct plan *plan, kvf_prompt *prompt)
{
    uint32_t tail_end = prompt->tail_end;
    if (plan->direction != KV_PACK || plan->space->groups_with[KVF_ATTENTION_STATE] != 0 ||
        tail_end <= plan->first_token || tail_end >= plan->end_token) {
        return KVF_OK;
    }
    plan->superseding_chunk = tail_end / chunk_tokens_of(plan);
    return kvf_prompt_key(prompt, tail_end, &plan->superseded);
}

kvf_status plan_make(struct plan *plan, enum kv_direction direction, const kvf_pages *pages,
                     const kvf_transfer_params *params)
{
    kvf_prompt *prompt = params->prompt;
    *plan = (struct plan){.direction = direction,
                          .pages = pages,
                          .space = namespace_retain(prompt->space),
                          .origin = prompt->origin,
                          .is_repeated = params->flags & KVF_TRANSFER_AGAIN};
    if (!digest_equal(&plan->space->geometry, &pages->space->geometry)) {
        return FAIL(
            KVF_INVALID,
            "the prompt's namespace has another dtype, chunk length or layers than the pages'");
    }
    if (direction == KV_PACK &&
        (params->first_layer || params->layer_count || params->stored_tokens ||
         (params->flags & KVF_TRANSFER_BY_LAYER))) {
        return FAIL(
            KVF_INVALID,
            "KVF_TRANSFER_BY_LAYER, first_layer, layer_count and stored_tokens are for loads");
    }
    TRY(read_tokens(plan, params));
    TRY(read_layers(plan, params));
    if (plan->first_token == plan->end_token) {
        return KVF_OK;
    }
    TRY(read_tables(plan, params));
    TRY(list_runs(plan, MAX(params->stored_tokens, params->end_token)));
    TRY(find_superseded(plan, prompt));
    prompt_note_end(prompt, plan->stored_end);
    return KVF_OK;
}

kvf_status plan_cut_bands(struct plan *plan, uint32_t band_layers)
{
    struct buffer whole = plan->runs;
    plan->runs = (struct buffer){0};
    for (uint32_t band = plan->first_layer; band < plan->end_layer; band += band_layers) {
        struct planned_group groups[MAX_GROUPS] = {0};
        for (uint32_t i = MIN(band + band_layers, plan->end_layer); i-- > band;) {
            const struct layer *layer = &plan->space->layers[i];
            groups[layer->group].first_layer = layer->ordinal;
            groups[layer->group].layer_count++;
        }
        for (size_t i = 0; i < BUFFER_COUNT(whole, struct planned_run); i++) {
            struct planned_run run = ((const struct planned_run *)whole.data)[i];
            run.band = (uint16_t)band;
            run.first_layer = groups[run.group].first_layer;
            run.layer_count = groups[run.group].layer_count;
            if (run.layer_count > 0) {
                BUFFER_PUSH(&plan->runs, run);
            }
        }
    }
    buffer_free(&whole);
    return plan->runs.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

kvf_status plan_fill_keys(struct plan *plan, kvf_prompt *prompt, uint32_t last_chunk)
{
    kvf_digest *keys = plan->keys.data;
    for (; plan->first_chunk + plan->key_count <= last_chunk + 1; plan->key_count++) {
        uint32_t end_token = (plan->first_chunk + plan->key_count) * chunk_tokens_of(plan);
        TRY(kvf_prompt_key(prompt, MIN(end_token, plan->stored_end), &keys[plan->key_count]));
        ((uint16_t *)plan->anchors.data)[plan->key_count] =
            prompt_anchor(prompt, MIN(end_token, plan->stored_end));
    }
    return KVF_OK;
}

void plan_free(struct plan *plan)
{
    kvf_namespace_free(plan->space);
    buffer_free(&plan->keys);
    buffer_free(&plan->anchors);
    buffer_free(&plan->runs);
    buffer_free(&plan->blocks);
}
