// Which tensors of a checkpoint, and which parts of them, make up each of a rank's weights.
#include <stdio.h>

#include "base/status.h"
#include "engine/model/loader.h"

#define EMBEDDINGS "model.embed_tokens"
#define HEAD "lm_head"
#define ALL_GATE_UPS "mlp.experts.gate_up_proj"
#define ALL_DOWNS "mlp.experts.down_proj"

enum {
    MODULE_NAME_BYTES = 48
};

// ---- Attention ----

static kvf_status load_output(struct loader *loader, uint32_t value_dim, struct layer *layer)
{
    const struct config *config = loader->model->config;
    struct axis values = axis_of_heads(config->head_count, loader->model->share.heads, value_dim);
    struct stack output = {values, {{"self_attn.o_proj", whole_axis(config->width)}}};
    return load_linear(loader, output, config->has_output_bias, &layer->output);
}

static kvf_status load_plain_attention(struct loader *loader, struct layer *layer)
{
    const struct config *config = loader->model->config;
    const struct share *share = &loader->model->share;
    struct axis queries = axis_of_heads(config->head_count, share->heads, config->head_dim);
    struct axis kv = axis_of_heads(config->kv_head_count, share->kv_heads, config->head_dim);
    struct stack qkv = {
        whole_axis(config->width),
        {{"self_attn.q_proj", queries}, {"self_attn.k_proj", kv}, {"self_attn.v_proj", kv}}};
    TRY(load_linear(loader, qkv, config->has_qkv_bias, &layer->qkv));
    return load_output(loader, config->head_dim, layer);
}

static kvf_status load_latent_queries(struct loader *loader, struct latent_weights *weights)
{
    const struct config *config = loader->model->config;
    struct axis width = whole_axis(config->width);
    struct axis rank = whole_axis(config->latent.query_rank);
    struct axis queries = axis_of_heads(config->head_count, loader->model->share.heads,
                                        config->latent.plain_dim + config->rope_dim);
    if (rank.size == 0) {
        return load_linear(loader, (struct stack){width, {{"self_attn.q_proj", queries}}}, false,
                           &weights->queries);
    }
    TRY(load_linear(loader, (struct stack){width, {{"self_attn.q_a_proj", rank}}},
                    config->has_qkv_bias, &weights->query_down));
    TRY(load_norm(loader, "self_attn.q_a_layernorm", rank.size, &weights->query_norm));
    return load_linear(loader, (struct stack){rank, {{"self_attn.q_b_proj", queries}}}, false,
                       &weights->queries);
}

// Every rank computes the whole latent.
static kvf_status load_latent_attention(struct loader *loader, struct layer *layer)
{
    const struct config *config = loader->model->config;
    const struct latent_sizes *sizes = &config->latent;
    struct axis heads = axis_of_heads(config->head_count, loader->model->share.heads,
                                      sizes->plain_dim + sizes->value_dim);
    struct stack down = {whole_axis(config->width),
                         {{"self_attn.kv_a_proj_with_mqa", whole_axis(config->head_dim)}}};
    struct stack up = {whole_axis(sizes->dim), {{"self_attn.kv_b_proj", heads}}};
    TRY(load_latent_queries(loader, &layer->latent));
    TRY(load_linear(loader, down, config->has_qkv_bias, &layer->latent.down));
    TRY(load_norm(loader, "self_attn.kv_a_layernorm", sizes->dim, &layer->latent.norm));
    TRY(load_matrix(loader, up, &layer->latent.up));
    return load_output(loader, sizes->value_dim, layer);
}

// ---- MLPs and experts ----

static kvf_status load_mlp(struct loader *loader, const char *module, struct axis inner,
                           bool has_bias, struct mlp *mlp)
{
    struct axis width = whole_axis(loader->model->config->width);
    char gate[MODULE_NAME_BYTES];
    char up[MODULE_NAME_BYTES];
    char down[MODULE_NAME_BYTES];
    snprintf(gate, sizeof gate, "%s.gate_proj", module);
    snprintf(up, sizeof up, "%s.up_proj", module);
    snprintf(down, sizeof down, "%s.down_proj", module);
    mlp->width = inner.own.count;
    TRY(load_linear(loader, (struct stack){width, {{gate, inner}, {up, inner}}}, has_bias,
                    &mlp->gate_up));
    return load_linear(loader, (struct stack){inner, {{down, width}}}, has_bias, &mlp->down);
}

// Experts are saved as modules of their own, or all in two tensors.
static kvf_status load_expert(struct loader *loader, uint32_t expert, struct mlp *mlp)
{
    const struct config *config = loader->model->config;
    struct axis inner = {config->experts.width, loader->model->share.expert};
    if (!loader_has(loader, ALL_GATE_UPS)) {
        char module[sizeof "mlp.experts.4294967295"];
        snprintf(module, sizeof module, "mlp.experts.%u", expert);
        return load_mlp(loader, module, inner, false, mlp);
    }
    struct axis width = whole_axis(config->width);
    struct axis gate = {2 * inner.size, inner.own};
    struct axis up = {2 * inner.size, {inner.size + inner.own.first, inner.own.count}};
    struct stack gate_up = {width, {{ALL_GATE_UPS, gate}, {ALL_GATE_UPS, up}}};
    struct stack down = {inner, {{ALL_DOWNS, width}}};
    TRY(load_expert_matrix(loader, gate_up, expert, &mlp->gate_up.weight));
    return load_expert_matrix(loader, down, expert, &mlp->down.weight);
}

static kvf_status load_experts(struct loader *loader, struct layer *layer)
{
    const struct model *model = loader->model;
    const struct config *config = model->config;
    uint32_t count = config->experts.routing.expert_count;
    const struct weight *gate_ups[MAX_EXPERTS];
    const struct weight *downs[MAX_EXPERTS];
    float biases[MAX_EXPERTS];
    struct expert_weights weights = {.gate_ups = gate_ups, .downs = downs};
    struct stack router = {whole_axis(config->width), {{"mlp.gate", whole_axis(count)}}};
    TRY(load_matrix(loader, router, &weights.router));
    if (config->experts.routing.has_sigmoid) {
        TRY(load_floats(loader, "mlp.gate.e_score_correction_bias", count, biases));
        weights.biases = biases;
    }
    for (uint32_t i = 0; i < count; i++) {
        struct mlp expert = {0};
        TRY(load_expert(loader, i, &expert));
        gate_ups[i] = expert.gate_up.weight;
        downs[i] = expert.down.weight;
    }
    return model_explain(model,
                         model->ops->experts_create(model->device, &weights, &layer->experts),
                         "load the experts");
}

// ---- The model ----

// "post_attention_layernorm" is whichever norm comes first after attention.
static kvf_status load_norms(struct loader *loader, struct layer *layer)
{
    const struct config *config = loader->model->config;
    uint32_t width = config->width;
    if (config->has_qk_norm) {
        TRY(load_norm(loader, "self_attn.q_norm", config->head_dim, &layer->query_norm));
        TRY(load_norm(loader, "self_attn.k_norm", config->head_dim, &layer->key_norm));
    }
    TRY(load_norm(loader, "input_layernorm", width, &layer->attention_norm));
    if (!config->has_output_norms) {
        return load_norm(loader, "post_attention_layernorm", width, &layer->mlp_norm);
    }
    TRY(load_norm(loader, "post_attention_layernorm", width, &layer->attention_output_norm));
    TRY(load_norm(loader, "pre_feedforward_layernorm", width, &layer->mlp_norm));
    return load_norm(loader, "post_feedforward_layernorm", width, &layer->mlp_output_norm);
}

static kvf_status load_layer(struct loader *loader, uint32_t index)
{
    const struct config *config = loader->model->config;
    const struct share *share = &loader->model->share;
    struct layer *layer = &loader->model->layers[index];
    snprintf(loader->prefix, sizeof loader->prefix, "model.layers.%u.", index);
    TRY(config->latent.dim ? load_latent_attention(loader, layer)
                           : load_plain_attention(loader, layer));
    if (config_has_experts(config, index)) {
        struct axis inner = {config->experts.shared_width, share->shared_experts};
        TRY(load_mlp(loader, "mlp.shared_experts", inner, config->has_mlp_bias, &layer->mlp));
        TRY(load_experts(loader, layer));
    } else {
        struct axis inner = {config->mlp_width, share->mlp};
        TRY(load_mlp(loader, "mlp", inner, config->has_mlp_bias, &layer->mlp));
    }
    return load_norms(loader, layer);
}

// Every rank looks tokens up in the whole table, and has its own rows of the head.
static kvf_status load_tables(struct loader *loader)
{
    struct model *model = loader->model;
    const struct config *config = model->config;
    // A tied weight may be saved under either name. With both, each serves its own purpose.
    bool has_head = loader_has(loader, HEAD ".weight");
    bool has_only_head =
        config->ties_embeddings && has_head && !loader_has(loader, EMBEDDINGS ".weight");
    struct stack table = {
        whole_axis(config->width),
        {{has_only_head ? HEAD : EMBEDDINGS, whole_axis(config->vocabulary_size)}}};
    TRY(load_matrix(loader, table, &model->embeddings));
    if (!config->ties_embeddings || (has_head && !has_only_head)) {
        table.parts[0].name = HEAD;
    } else if (model->share.rank_count > 1) {
        loader->part_count--; // the same values again
    } else {
        model->head = model->embeddings;
        return KVF_OK;
    }
    table.parts[0].rows.own = model->share.vocabulary;
    return load_matrix(loader, table, &model->head);
}

kvf_status model_load_weights(struct model *model, const struct safetensors *tensors)
{
    const struct config *config = model->config;
    struct loader loader = {.model = model, .tensors = tensors};
    TRY(load_tables(&loader));
    TRY(load_norm(&loader, "model.norm", config->width, &model->final_norm));
    for (uint32_t i = 0; i < config->layer_count; i++) {
        TRY(load_layer(&loader, i));
    }
    return KVF_OK;
}
