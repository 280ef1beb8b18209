#include "engine/model/model.h"

#include <math.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"
#include "engine/model/pass.h"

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

void model_describe(const struct model *model, struct device_params *params)
{
    const struct config *config = model->config;
    const struct share *share = &model->share;
    params->dtype = model->dtype;
    params->index = share->rank;
    params->max_width =
        MAX(MAX(config->width, share->mlp.count), share->heads.count * config->head_dim);
    params->head_count = share->heads.count;
    params->head_dim = config->head_dim;
    params->vocabulary_size = config->vocabulary_size;
}

// Attention reaches about half the rate of a matrix product.
struct layer_work model_layer_work(const struct config *config)
{
    double query_width = (double)config->head_count * config->head_dim;
    double kv_width = (double)config->kv_head_count * config->head_dim;
    return (struct layer_work){
        .token = config->width * (2 * query_width + 2 * kv_width + 3.0 * config->mlp_width),
        .pair = 2 * 2 * query_width,
    };
}

struct attention_shape model_attention_shape(const struct model *model, uint32_t layer)
{
    const struct config *config = model->config;
    return (struct attention_shape){
        .head_count = model->share.heads.count,
        .kv_head_count = model->share.kv_heads.count,
        .head_dim = config->head_dim,
        .block_tokens = model->block_tokens,
        .window_tokens = config->window_tokens[layer],
        .scale = 1 / sqrtf((float)config->head_dim),
        .is_fp8 = model->has_fp8_kv,
    };
}

static void apply(const struct model *model, const struct batch *batch, struct linear linear,
                  const void *in, void *out)
{
    model->ops->linear(model->device, in, linear.weight, linear.bias, batch->row_count, out);
}

void model_with_all_ranks(const struct model *model, enum collective_kind kind, enum dtype dtype,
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
    model_with_all_ranks(model, COLLECTIVE_SUM, model->activation_dtype, model->change,
                         (uint64_t)batch->row_count * model->config->width);
}

// Adds the last block's output, if there was one, and leaves the next one's input.
static void add_and_norm(const struct model *model, const struct batch *batch, bool adds,
                         const struct weight *norm)
{
    model->ops->add_norm(model->device, model->residual, adds ? model->change : NULL, norm,
                         model->config->norm_epsilon, batch->row_count, model->hidden);
}

static void run_attention(const struct model *model, const struct pass *pass, uint32_t index)
{
    const struct layer *layer = &model->layers[index];
    const struct batch *batch = pass_batch(model, pass, index);
    struct attention_shape shape = model_attention_shape(model, index);
    apply(model, batch, layer->qkv, model->hidden, model->wide);
    model->ops->rope_write(model->device, batch, &shape, model->angles, layer->query_norm,
                           layer->key_norm, model->config->norm_epsilon, model->wide,
                           cache_pages(&model->cache, index));
    pass_attend(model, pass, index, model->wide, model->inner);
    apply_and_sum(model, batch, layer->output);
}

static void run_mlp(const struct model *model, const struct batch *batch, const struct layer *layer)
{
    apply(model, batch, layer->gate_up, model->hidden, model->wide);
    model->ops->gate(model->device, model->wide, model->share.mlp.count, batch->row_count,
                     model->inner);
    apply_and_sum(model, batch, layer->down);
}

void model_forward(const struct model *model, const struct pass *pass)
{
    const struct batch *batch = pass_batch(model, pass, 0);
    const struct config *config = model->config;
    model->ops->embed(model->device, batch, model->embeddings, pass->previous, model->residual);
    model->ops->rope_angles(model->device, batch, model->frequencies, config->head_dim / 2,
                            config->rope.scale, model->angles);
    for (uint32_t i = 0; i < config->layer_count; i++) {
        add_and_norm(model, batch, i > 0, model->layers[i].attention_norm);
        run_attention(model, pass, i);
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
    model_with_all_ranks(model, COLLECTIVE_GATHER, DTYPE_FLOAT32, model->logit_parts, part_values);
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
    model_with_all_ranks(model, COLLECTIVE_BROADCAST, DTYPE_FLOAT32, drawn,
                         count * sizeof *drawn / sizeof(float));
}
