#include "engine/model/model.h"

#include <math.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"

kvf_status model_explain(const struct model *model, kvf_status status, const char *doing)
{
    return status == KVF_OK ? KVF_OK
                            : FAIL(status, "cannot %s: %s", doing, model->ops->last_error());
}

kvf_status model_allocate(const struct model *model, uint64_t size_bytes, void *pointer)
{
    kvf_status status = model->ops->allocate(model->device, size_bytes, pointer);
    return status == KVF_OK ? KVF_OK
                            : FAIL(status, "cannot allocate %s on the device: %s",
                                   format_size(size_bytes).text, model->ops->last_error());
}

kvf_status model_allocate_host(const struct model *model, uint64_t size_bytes, void *pointer)
{
    return model_explain(model, model->ops->allocate_host(model->device, size_bytes, pointer),
                         "allocate host memory");
}

static kvf_status allocate_logits(struct model *model, uint32_t max_draws)
{
    const struct share *share = &model->share;
    uint64_t column_bytes = max_draws * sizeof(float);
    uint64_t part_columns = (uint64_t)share->rank_count * share->vocabulary.count;
    TRY(share->rank == 0
            ? model_allocate(model, model->config->vocabulary_size * column_bytes, &model->logits)
            : KVF_OK);
    return share->rank_count > 1
               ? model_allocate(model, part_columns * column_bytes, &model->logit_parts)
               : KVF_OK;
}

kvf_status model_allocate_activations(struct model *model, const struct device_params *limits)
{
    const struct config *config = model->config;
    const struct share *share = &model->share;
    struct device_facts facts;
    model->ops->describe(model->device, &facts);
    model->activation_dtype = facts.activation_dtype;
    uint32_t max_rows = limits->max_rows;
    uint64_t column_bytes = max_rows * dtype_bytes(facts.activation_dtype);
    uint32_t query_width = share->heads.count * config->head_dim;
    uint32_t qkv_width = query_width + 2 * share->kv_heads.count * config->head_dim;
    TRY(model_allocate(model, config->width * column_bytes, &model->residual));
    TRY(model_allocate(model, config->width * column_bytes, &model->hidden));
    TRY(model_allocate(model, config->width * column_bytes, &model->change));
    TRY(model_allocate(model, MAX(qkv_width, 2 * share->mlp.count) * column_bytes, &model->wide));
    TRY(model_allocate(model, MAX(query_width, share->mlp.count) * column_bytes, &model->inner));
    TRY(model_allocate(model, sizeof(float) * max_rows * config->head_dim, &model->angles));
    TRY(allocate_logits(model, limits->max_draws));

    size_t size_bytes = sizeof config->rope.frequencies;
    void *staged = NULL;
    TRY(model_allocate(model, size_bytes, &model->frequencies));
    TRY(model_allocate_host(model, size_bytes, &staged));
    memcpy(staged, config->rope.frequencies, size_bytes);
    model->ops->upload(model->device, model->frequencies, staged, size_bytes);
    return KVF_OK;
}

uint64_t model_entry_bytes(const struct model *model)
{
    return 2 * dtype_bytes(model->kv_dtype) * model->config->head_dim;
}

uint64_t model_page_bytes(const struct model *model)
{
    return model_entry_bytes(model) * model->share.kv_heads.count * model->block_tokens;
}

kvf_status model_allocate_pages(struct model *model, uint32_t block_count)
{
    model->block_count = block_count;
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        TRY(model_allocate(model, block_count * model_page_bytes(model), &model->layers[i].pages));
    }
    return KVF_OK;
}

static void apply(const struct model *model, const struct batch *batch, struct linear linear,
                  const void *in, void *out)
{
    model->ops->linear(model->device, in, linear.weight, linear.bias, batch->row_count, out);
}

static void with_all_ranks(const struct model *model, enum collective_kind kind, enum dtype dtype,
                           void *values, uint64_t count)
{
    if (model->collective) {
        struct collective_call call = {model->collective, kind, dtype, values, count};
        model->ops->queue(model->device, model->collective_ops->run, &call, sizeof call);
    }
}

// A block's last matrix, of which each rank has some columns.
static void apply_and_sum(const struct model *model, const struct batch *batch,
                          struct linear linear)
{
    apply(model, batch, linear, model->inner, model->change);
    with_all_ranks(model, COLLECTIVE_SUM, model->activation_dtype, model->change,
                   (uint64_t)batch->row_count * model->config->width);
}

// Adds the last block's output, if there was one, and leaves the next one's input.
static void add_and_norm(const struct model *model, const struct batch *batch, bool adds,
                         const struct weight *norm)
{
    model->ops->add_norm(model->device, model->residual, adds ? model->change : NULL, norm,
                         model->config->norm_epsilon, batch->row_count, model->hidden);
}

static void run_attention(const struct model *model, const struct batch *batch, uint32_t index,
                          struct layer_gate gate)
{
    const struct config *config = model->config;
    const struct layer *layer = &model->layers[index];
    struct attention_shape shape = {
        .head_count = model->share.heads.count,
        .kv_head_count = model->share.kv_heads.count,
        .head_dim = config->head_dim,
        .block_tokens = model->block_tokens,
        .window_tokens = config->window_tokens[index],
        .scale = 1 / sqrtf((float)config->head_dim),
    };
    apply(model, batch, layer->qkv, model->hidden, model->wide);
    model->ops->rope_write(model->device, batch, &shape, model->angles, layer->query_norm,
                           layer->key_norm, config->norm_epsilon, model->wide, layer->pages);
    if (gate.await) {
        gate.await(gate.context, index);
    }
    model->ops->attend(model->device, batch, &shape, model->wide, layer->pages, model->inner);
    apply_and_sum(model, batch, layer->output);
}

static void run_mlp(const struct model *model, const struct batch *batch, const struct layer *layer)
{
    apply(model, batch, layer->gate_up, model->hidden, model->wide);
    model->ops->gate(model->device, model->wide, model->share.mlp.count, batch->row_count,
                     model->inner);
    apply_and_sum(model, batch, layer->down);
}

void model_forward(const struct model *model, const struct batch *batch,
                   const struct drawn *previous, struct layer_gate gate)
{
    const struct config *config = model->config;
    model->ops->embed(model->device, batch, model->embeddings, previous, model->residual);
    model->ops->rope_angles(model->device, batch, model->frequencies, config->head_dim / 2,
                            config->rope.scale, model->angles);
    for (uint32_t i = 0; i < config->layer_count; i++) {
        add_and_norm(model, batch, i > 0, model->layers[i].attention_norm);
        run_attention(model, batch, i, gate);
        add_and_norm(model, batch, true, model->layers[i].mlp_norm);
        run_mlp(model, batch, &model->layers[i]);
    }
    add_and_norm(model, batch, true, model->final_norm);
}

void model_find_logits(const struct model *model, const uint32_t *rows, uint32_t count)
{
    const struct share *share = &model->share;
    if (share->rank_count == 1) {
        model->ops->logits(model->device, model->hidden, rows, count, model->head, model->logits);
        return;
    }
    uint64_t part_values = (uint64_t)count * share->vocabulary.count;
    model->ops->logits(model->device, model->hidden, rows, count, model->head,
                       model->logit_parts + share->rank * part_values);
    with_all_ranks(model, COLLECTIVE_GATHER, DTYPE_FLOAT32, model->logit_parts, part_values);
    for (uint32_t rank = 0; rank < share->rank_count && share->rank == 0; rank++) {
        struct range tokens = share_of(model->config, rank, share->rank_count).vocabulary;
        struct row_copy copy = {
            .to = model->logits + tokens.first,
            .to_stride = model->config->vocabulary_size * sizeof(float),
            .from = model->logit_parts + rank * part_values,
            .from_stride = tokens.count * sizeof(float),
            .row_bytes = tokens.count * sizeof(float),
            .row_count = count,
        };
        model->ops->copy_rows(model->device, copy);
    }
}

// A broadcast only copies, so any words pass as floats.
void model_share_draws(const struct model *model, struct drawn *drawn, uint32_t count)
{
    with_all_ranks(model, COLLECTIVE_BROADCAST, DTYPE_FLOAT32, drawn,
                   count * sizeof *drawn / sizeof(float));
}
