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

static kvf_status allocate_angles(struct model *model, uint32_t rope, uint32_t max_rows)
{
    const struct config *config = model->config;
    size_t size_bytes = sizeof config->ropes[rope].frequencies;
    void *staged = NULL;
    TRY(model_allocate(model, sizeof(float) * max_rows * config->rope_dim, &model->angles[rope]));
    TRY(model_allocate(model, size_bytes, &model->frequencies[rope]));
    TRY(model_allocate_host(model, size_bytes, &staged));
    memcpy(staged, config->ropes[rope].frequencies, size_bytes);
    model->ops->upload(model->device, model->frequencies[rope], staged, size_bytes);
    return KVF_OK;
}

// The most values that a row of each has.
struct row_widths {
    uint32_t wide;
    uint32_t inner;
};

static struct row_widths find_row_widths(const struct model *model)
{
    const struct config *config = model->config;
    const struct latent_sizes *latent = &config->latent;
    const struct share *share = &model->share;
    uint32_t heads = share->heads.count;
    struct row_widths attention = {
        .wide = (heads + 2 * share->kv_heads.count) * config->head_dim,
        .inner = heads * config->head_dim,
    };
    if (latent->dim) {
        attention.wide = heads * MAX(latent->plain_dim + config->rope_dim, latent->dim);
        attention.inner = MAX(heads * latent->value_dim, latent->query_rank);
    }
    uint32_t mlp_width = MAX(share->mlp.count, share->shared_experts.count);
    return (struct row_widths){MAX(attention.wide, 2 * mlp_width), MAX(attention.inner, mlp_width)};
}

kvf_status model_allocate_activations(struct model *model, const struct device_params *limits)
{
    const struct config *config = model->config;
    struct device_facts facts;
    model->ops->describe(model->device, &facts);
    model->activation_dtype = facts.activation_dtype;
    uint64_t column_bytes = limits->max_rows * dtype_bytes(facts.activation_dtype);
    struct row_widths widths = find_row_widths(model);
    TRY(model_allocate(model, config->width * column_bytes, &model->residual));
    TRY(model_allocate(model, config->width * column_bytes, &model->hidden));
    TRY(model_allocate(model, config->width * column_bytes, &model->change));
    TRY(model_allocate(model, widths.wide * column_bytes, &model->wide));
    TRY(model_allocate(model, widths.inner * column_bytes, &model->inner));
    if (config->latent.dim) {
        uint64_t head_bytes = config->head_dim * column_bytes;
        TRY(model_allocate(model, head_bytes, &model->latents));
        TRY(model_allocate(model, model->share.heads.count * head_bytes, &model->absorbed));
    }
    for (uint32_t i = 0; i < config->rope_count; i++) {
        TRY(allocate_angles(model, i, limits->max_rows));
    }
    return allocate_logits(model, limits->max_draws);
}

// Rounded to the dtype, as transformers has it.
static float embedding_scale(const struct model *model)
{
    float rounded = 0;
    dtype_write(model->dtype, &rounded, 0, sqrtf((float)model->config->width));
    return dtype_read(model->dtype, &rounded, 0);
}

void model_describe(const struct model *model, struct device_params *params)
{
    const struct config *config = model->config;
    const struct share *share = &model->share;
    uint32_t inner_width = find_row_widths(model).inner;
    params->dtype = model->dtype;
    params->index = share->rank;
    params->max_width = MAX(config->width, inner_width);
    params->head_count = share->heads.count;
    params->head_dim = config->head_dim;
    params->vocabulary_size = config->vocabulary_size;
    params->routing = config->experts.routing;
    params->width = config->width;
    params->expert_width = share->expert.count;
    params->norm_offset = config->norm_offset;
    params->embedding_scale = config->scales_embeddings ? embedding_scale(model) : 0;
    params->has_gelu = config->has_gelu;
}

struct attention_shape model_attention_shape(const struct model *model, uint32_t layer)
{
    const struct config *config = model->config;
    return (struct attention_shape){
        .head_count = model->share.heads.count,
        .kv_head_count = model->share.kv_heads.count,
        .head_dim = config->head_dim,
        .block_tokens = model->cache.shape.block_tokens,
        .window_tokens = config->window_tokens[layer],
        .scale = config->score_scale,
        .latent_dim = config->latent.dim,
        .is_fp8 = model->has_fp8_kv,
    };
}
