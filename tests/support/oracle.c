#include "tests/support/oracle.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/codec_reference.h"

enum {
    POISON = 0xff, // a NaN in every dtype
    GUARD_BYTES = 256,
    SPARE_BLOCKS = 3,
};

static void *take_memory(size_t size)
{
    void *memory = calloc(1, size);
    ASSERT(memory != NULL);
    defer(free, memory);
    return memory;
}

static uint32_t entry_bytes_of(const struct test_layer *layer)
{
    uint32_t bytes = 0;
    for (size_t i = 0; i < KVF_MAX_PARTS; i++) {
        bytes += layer->part_bytes[i];
    }
    return bytes;
}

static void free_namespace(void *space)
{
    kvf_namespace_free(space);
}

struct model *make_model(struct model description)
{
    struct model *model = take_memory(sizeof *model);
    *model = description;
    model->chunk_tokens = model->chunk_tokens ? model->chunk_tokens : SMALL_CHUNK_TOKENS;
    kvf_layer_spec specs[MAX_TEST_LAYERS];
    for (uint32_t i = 0; i < model->layer_count; i++) {
        struct test_layer *layer = &model->layers[i];
        *layer = layer->head_count > 0 ? *layer : layer[-1];
        specs[i] = KVF_INIT(kvf_layer_spec, .attention = layer->attention,
                            .window_tokens = layer->window_tokens, .head_count = layer->head_count,
                            .entry_bytes = entry_bytes_of(layer));
    }
    kvf_namespace_params params = KVF_INIT(
        kvf_namespace_params, .name = "test", .fingerprint = {{1, model->weights}},
        .dtype = model->dtype ? model->dtype : "bfloat16", .layers = specs,
        .layer_count = model->layer_count, .chunk_tokens = model->chunk_tokens,
        .opaque_layout = model->opaque_layout, .opaque_block_tokens = model->opaque_block_tokens);
    assert_ok(kvf_namespace_create(&params, &model->space));
    defer(free_namespace, model->space);
    return model;
}

struct model *make_small_model(void)
{
    return make_model(
        (struct model){.layer_count = 4, .layers = {{.head_count = 2, .part_bytes = {64, 64}}}});
}

static uint64_t mix_text(uint64_t hash, const char *text)
{
    for (; text && *text; text++) {
        hash = mix_bits(hash ^ (uint8_t)*text);
    }
    return mix_bits(hash);
}

static void free_prompt(void *prompt)
{
    kvf_prompt_free(prompt);
}

struct text *make_text(const struct model *model, struct text description)
{
    struct text *text = take_memory(sizeof *text);
    *text = description;
    text->prefix_hashes = take_memory((text->length + 1) * sizeof *text->prefix_hashes);
    kvf_prompt_params params =
        KVF_INIT(kvf_prompt_params, .tenant = text->tenant, .salt = text->salt);
    assert_ok(kvf_prompt_create(model->space, &params, &text->prompt));
    defer(free_prompt, text->prompt);
    uint64_t hash = mix_text(mix_text(model->weights, text->tenant), text->salt);
    for (uint32_t i = 0; i < text->length; i++) {
        uint32_t token =
            (uint32_t)mix_bits((i < text->shared_tokens ? 0 : text->topic + 1ULL) << 32 | i);
        assert_ok(kvf_prompt_append(text->prompt, &token, 1));
        hash = mix_bits(hash ^ token);
        text->prefix_hashes[i] = hash;
    }
    return text;
}

// ---- Laying pages out ----

// The strides of the token layers, or of the state layers, which have memory of their own.
struct region {
    uint64_t strides['Z' + 1];
    uint64_t size_bytes;
    bool parts_are_packed;
};

static struct region lay_out_region(const struct rank *rank, bool for_state)
{
    const char *axes = rank->layout.axes;
    struct region region = {.parts_are_packed = axes[strlen(axes) - 1] == 'P'};
    uint64_t counts['Z' + 1] = {['L'] = rank->layout.layer_count};
    for (uint32_t i = 0; i < rank->layout.layer_count; i++) {
        const kvf_layer_pages *pages = &rank->layers[i];
        const struct test_layer *layer = &rank->model->layers[pages->layer];
        for (uint32_t part = 0;
             (layer->attention == KVF_ATTENTION_STATE) == for_state && part < pages->part_count;
             part++) {
            uint64_t row_bytes =
                region.parts_are_packed ? entry_bytes_of(layer) : layer->part_bytes[part];
            region.size_bytes = MAX(region.size_bytes, row_bytes);
            counts['P'] = region.parts_are_packed ? 1 : MAX(counts['P'], pages->part_count);
            counts['B'] = pages->block_count;
            counts['N'] = pages->block_tokens;
            counts['H'] = MAX(counts['H'], pages->head_count);
        }
    }
    for (size_t i = strlen(axes); i-- > 0;) {
        region.size_bytes += axes[i] == 'B' ? rank->layout.page_padding_bytes : 0;
        region.strides[(size_t)axes[i]] = region.size_bytes;
        region.size_bytes *= counts[(size_t)axes[i]];
    }
    return region;
}

static void describe_layers(struct rank *rank)
{
    const struct layout *layout = &rank->layout;
    for (uint32_t i = 0; i < layout->layer_count; i++) {
        const struct test_layer *layer = &rank->model->layers[layout->first_layer + i];
        bool is_state = layer->attention == KVF_ATTENTION_STATE;
        kvf_layer_pages *pages = &rank->layers[i];
        *pages =
            KVF_INIT(kvf_layer_pages, .layer = layout->first_layer + i, .table = layer->attention,
                     .block_count = (uint32_t)rank->tables[layer->attention].count + SPARE_BLOCKS,
                     .block_tokens = is_state ? 1 : layout->block_tokens);
        while (pages->part_count < KVF_MAX_PARTS && layer->part_bytes[pages->part_count] > 0) {
            pages->part_count++;
        }
        assert_ok(kvf_rank_heads(layer->head_count, layout->rank_count, layout->rank,
                                 &pages->first_head, &pages->head_count));
    }
}

static void release_on_gpu(void *memory)
{
    gpu->release(memory, false);
}

static void place_layers(struct rank *rank)
{
    struct region regions[] = {lay_out_region(rank, false), lay_out_region(rank, true)};
    uint64_t starts[] = {GUARD_BYTES + rank->layout.misalignment_bytes, 0};
    starts[1] = starts[0] + round_up(regions[0].size_bytes, GUARD_BYTES);
    rank->size_bytes = starts[1] + regions[1].size_bytes + GUARD_BYTES;
    rank->image = take_memory(rank->size_bytes);
    if (rank->layout.on_host) {
        rank->memory = take_memory(rank->size_bytes);
    } else {
        assert_ok(gpu->allocate(rank->size_bytes, false, (void **)&rank->memory));
        defer(release_on_gpu, rank->memory);
    }
    for (uint32_t i = 0; i < rank->layout.layer_count; i++) {
        const struct test_layer *layer = &rank->model->layers[rank->layers[i].layer];
        const struct region *region = &regions[layer->attention == KVF_ATTENTION_STATE];
        uint64_t offset = starts[region - regions] + i * region->strides['L'];
        for (uint32_t part = 0; part < rank->layers[i].part_count; part++) {
            rank->layers[i].parts[part] = (kvf_part){
                rank->memory + offset, rank->size_bytes - offset, region->strides['B'],
                region->strides['N'],  region->strides['H'],      layer->part_bytes[part]};
            offset += region->parts_are_packed ? layer->part_bytes[part] : region->strides['P'];
        }
    }
}

static void shuffle_tables(struct rank *rank)
{
    static uint64_t draws;
    for (size_t table = 0; table < TEST_TABLES; table++) {
        size_t count = table == KVF_ATTENTION_STATE
                           ? 1
                           : divide_up(rank->layout.max_tokens, rank->layout.block_tokens);
        int32_t *blocks = take_memory((count + SPARE_BLOCKS) * sizeof *blocks);
        for (size_t i = 0; i < count + SPARE_BLOCKS; i++) {
            size_t other = mix_bits(draws++) % (i + 1);
            blocks[i] = blocks[other];
            blocks[other] = (int32_t)i;
        }
        rank->blocks[table] = blocks;
        rank->tables[table] = (kvf_block_table){blocks, count};
    }
}

static void free_pages(void *pages)
{
    kvf_pages_free(pages);
}

struct rank *make_rank(const struct model *model, struct layout layout)
{
    layout.axes = layout.axes ? layout.axes : "LPBNH";
    layout.block_tokens = layout.block_tokens ? layout.block_tokens : 4;
    layout.rank_count = MAX(layout.rank_count, 1);
    layout.layer_count =
        layout.layer_count ? layout.layer_count : model->layer_count - layout.first_layer;
    layout.on_host |= !gpu;
    struct rank *rank = take_memory(sizeof *rank);
    rank->model = model;
    rank->layout = layout;
    shuffle_tables(rank);
    describe_layers(rank);
    place_layers(rank);
    kvf_pages_params params =
        KVF_INIT(kvf_pages_params, .layers = rank->layers, .layer_count = layout.layer_count,
                 .memory = layout.on_host ? KVF_MEMORY_HOST : KVF_MEMORY_CUDA);
    assert_ok(kvf_pages_register(layout.client ? layout.client : world.client, model->space,
                                 &params, &rank->pages));
    defer(free_pages, rank->pages);
    rank_poison(rank);
    return rank;
}

// ---- What the pages should hold ----

// An entry is one run of bytes however the layout parts it.
static void imagine_entry(struct rank *rank, const kvf_layer_pages *pages, uint64_t prefix_hash,
                          uint32_t head, uint64_t block, uint64_t place)
{
    uint64_t seed =
        mix_bits(prefix_hash ^ ((uint64_t)pages->layer << 32 | (pages->first_head + head)));
    uint64_t position = 0;
    uint64_t bits = 0;
    for (const kvf_part *part = pages->parts; part < pages->parts + pages->part_count; part++) {
        uint8_t *row = rank->image + ((uint8_t *)part->base - rank->memory) +
                       block * part->block_stride + place * part->token_stride +
                       head * part->head_stride;
        for (uint64_t i = 0; i < part->entry_bytes; i++, position++) {
            if (rank->model->shrinks && position % 2 == 0) {
                bits = value_like_kv(mix_bits(seed + position), position / 2);
            } else {
                bits = position % 8 == 0 ? mix_bits(seed + position) : bits >> 8;
            }
            row[i] = (uint8_t)bits;
        }
    }
}

void rank_imagine(struct rank *rank, const struct text *text, const kvf_transfer_params *range)
{
    memset(rank->image, POISON, rank->size_bytes);
    uint32_t end_layer = range->layer_count ? range->first_layer + range->layer_count : UINT32_MAX;
    for (const kvf_layer_pages *pages = rank->layers;
         pages < rank->layers + rank->layout.layer_count; pages++) {
        bool is_state = pages->table == KVF_ATTENTION_STATE;
        uint32_t first =
            is_state && range->end_token > 0 ? range->end_token - 1 : range->first_token;
        for (uint32_t token = first; token < range->end_token &&
                                     pages->layer >= range->first_layer && pages->layer < end_layer;
             token++) {
            int32_t block = rank->blocks[pages->table][is_state ? 0 : token / pages->block_tokens];
            for (uint32_t head = 0; head < pages->head_count && block != KVF_NO_BLOCK; head++) {
                imagine_entry(rank, pages, text->prefix_hashes[token], head, (uint64_t)block,
                              token % pages->block_tokens);
            }
        }
    }
}

static void copy_bytes(const struct rank *rank, void *target, const void *source)
{
    if (rank->layout.on_host) {
        memcpy(target, source, rank->size_bytes);
    } else {
        assert_ok(gpu->copy(target, source, rank->size_bytes));
    }
}

static void rank_write_image(struct rank *rank)
{
    copy_bytes(rank, rank->memory, rank->image);
}

uint8_t *rank_snapshot(const struct rank *rank)
{
    uint8_t *snapshot = malloc(rank->size_bytes);
    ASSERT(snapshot != NULL);
    copy_bytes(rank, snapshot, rank->memory);
    return snapshot;
}

bool rank_matches_image(const struct rank *rank)
{
    uint8_t *snapshot = rank_snapshot(rank);
    bool matches = memcmp(snapshot, rank->image, rank->size_bytes) == 0;
    free(snapshot);
    return matches;
}

void rank_poison(struct rank *rank)
{
    memset(rank->image, POISON, rank->size_bytes);
    rank_write_image(rank);
}

void rank_fill(struct rank *rank, const struct text *text)
{
    rank_imagine(rank, text, &(kvf_transfer_params){.end_token = text->length});
    rank_write_image(rank);
}

bool rank_holds(struct rank *rank, const struct text *text, uint32_t end_token)
{
    rank_imagine(rank, text, &(kvf_transfer_params){.end_token = end_token});
    return rank_matches_image(rank);
}

void rank_drop_sliding_blocks(struct rank *rank, uint32_t end_token)
{
    for (uint32_t block = 0; block < end_token / rank->layout.block_tokens; block++) {
        rank->blocks[KVF_ATTENTION_SLIDING][block] = KVF_NO_BLOCK;
    }
}

// ---- Transfers ----

kvf_transfer_params transfer_of(const struct rank *rank, const struct text *text)
{
    return KVF_INIT(kvf_transfer_params, .prompt = text->prompt, .tables = rank->tables,
                    .table_count = TEST_TABLES, .end_token = text->length,
                    .timeout_ms = PATIENCE_MS);
}

static kvf_status finish(kvf_status submitted, kvf_op *op)
{
    kvf_status status = submitted == KVF_OK ? kvf_op_wait(op) : submitted;
    kvf_op_free(op);
    return status;
}

kvf_status run_store(struct rank *rank, kvf_transfer_params params)
{
    kvf_op *op = NULL;
    kvf_status submitted = kvf_store(rank->pages, &params, &op);
    return finish(submitted, op);
}

kvf_status run_load(struct rank *rank, kvf_transfer_params params)
{
    kvf_op *op = NULL;
    kvf_status submitted = kvf_load(rank->pages, &params, &op);
    return finish(submitted, op);
}

void store_text(struct rank *rank, const struct text *text)
{
    kvf_transfer_params params = transfer_of(rank, text);
    params.flags = KVF_TRANSFER_WAIT_FOR_ROOM;
    rank_fill(rank, text);
    assert_ok(run_store(rank, params));
}

kvf_match look_up(kvf_client *client, const struct text *text)
{
    kvf_match match = {.size = sizeof match};
    kvf_status status = kvf_lookup(client, text->prompt,
                                   &KVF_INIT(kvf_lookup_params, .timeout_ms = PATIENCE_MS), &match);
    assert_status(status, match.tokens > 0 ? KVF_OK : KVF_MISS);
    return match;
}

uint32_t held_tokens(const struct text *text)
{
    return look_up(world.client, text).tokens;
}

kvf_status load_text(struct rank *rank, const struct text *text)
{
    rank_poison(rank);
    kvf_status status = run_load(rank, transfer_of(rank, text));
    assert_true(status != KVF_OK || rank_holds(rank, text, text->length));
    return status;
}

uint32_t restore_text(struct rank *rank, const struct text *text)
{
    kvf_match match = look_up(rank->layout.client ? rank->layout.client : world.client, text);
    kvf_transfer_params params = transfer_of(rank, text);
    params.end_token = match.tokens;
    params.stored_tokens = match.stored_tokens;
    rank_poison(rank);
    assert_ok(run_load(rank, params));
    assert_true(rank_holds(rank, text, match.tokens));
    return match.tokens;
}
