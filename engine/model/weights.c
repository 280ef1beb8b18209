// Which tensors of a checkpoint make up each of the model's weights.
#include <math.h>
#include <stdio.h>

#include "base/status.h"
#include "engine/model/model.h"
#include "kernels/model/noise.h"

#define EMBEDDINGS "model.embed_tokens"
#define HEAD "lm_head"
#define SEEDED_VECTOR_SPREAD 0.1F

enum {
    PREFIX_BYTES = 32,
    NAME_BYTES = 128,
};

struct loader {
    struct model *model;
    const struct safetensors *tensors;
    char prefix[PREFIX_BYTES];
    uint64_t part_count;
};

// Modules whose rows are stacked, so that one product serves them all.
struct stack {
    uint32_t column_count;
    struct {
        const char *name;
        uint32_t row_count;
    } parts[MAX_WEIGHT_PARTS];
};

// `mean` is that of seeded values. Their spread keeps the size of a matrix's input.
static kvf_status load(struct loader *loader, struct stack stack, const char *kind, float mean,
                       const struct weight **weight)
{
    struct weight_part parts[MAX_WEIGHT_PARTS];
    uint32_t count = 0;
    for (; count < MAX_WEIGHT_PARTS && stack.parts[count].name; count++) {
        parts[count] = (struct weight_part){
            .dtype = loader->model->kv_dtype,
            .row_count = stack.parts[count].row_count,
            .column_count = stack.column_count,
            .row_stride = stack.column_count,
            .seed = noise_bits(0, loader->part_count++),
            .mean = mean,
            .spread = stack.column_count > 1 ? sqrtf(3 / (float)stack.column_count)
                                             : SEEDED_VECTOR_SPREAD,
        };
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "%s%s.%s", loader->prefix, stack.parts[count].name, kind);
        TRY(loader->tensors ? safetensors_find(loader->tensors, name, &parts[count]) : KVF_OK);
    }
    const struct model *model = loader->model;
    return model_explain(model, model->ops->weight_create(model->device, parts, count, weight),
                         "load the weights");
}

static kvf_status load_norm(struct loader *loader, const char *name, uint32_t width,
                            const struct weight **weight)
{
    return load(loader, (struct stack){1, {{name, width}}}, "weight", 1, weight);
}

static kvf_status load_linear(struct loader *loader, struct stack stack, bool has_bias,
                              struct linear *linear)
{
    TRY(load(loader, stack, "weight", 0, &linear->weight));
    stack.column_count = 1;
    return has_bias ? load(loader, stack, "bias", 0, &linear->bias) : KVF_OK;
}

static kvf_status load_layer(struct loader *loader, struct layer *layer)
{
    const struct config *config = loader->model->config;
    uint32_t query_width = config->head_count * config->head_dim;
    uint32_t kv_width = config->kv_head_count * config->head_dim;
    struct stack qkv = {config->width,
                        {{"self_attn.q_proj", query_width},
                         {"self_attn.k_proj", kv_width},
                         {"self_attn.v_proj", kv_width}}};
    struct stack output = {query_width, {{"self_attn.o_proj", config->width}}};
    struct stack gate_up = {
        config->width, {{"mlp.gate_proj", config->mlp_width}, {"mlp.up_proj", config->mlp_width}}};
    struct stack down = {config->mlp_width, {{"mlp.down_proj", config->width}}};
    TRY(load_linear(loader, qkv, config->has_qkv_bias, &layer->qkv));
    TRY(load_linear(loader, output, config->has_output_bias, &layer->output));
    TRY(load_linear(loader, gate_up, config->has_mlp_bias, &layer->gate_up));
    TRY(load_linear(loader, down, config->has_mlp_bias, &layer->down));
    if (config->has_qk_norm) {
        TRY(load_norm(loader, "self_attn.q_norm", config->head_dim, &layer->query_norm));
        TRY(load_norm(loader, "self_attn.k_norm", config->head_dim, &layer->key_norm));
    }
    TRY(load_norm(loader, "input_layernorm", config->width, &layer->attention_norm));
    return load_norm(loader, "post_attention_layernorm", config->width, &layer->mlp_norm);
}

kvf_status model_load_weights(struct model *model, const struct safetensors *tensors)
{
    const struct config *config = model->config;
    struct loader loader = {.model = model, .tensors = tensors};
    // A tied weight may be saved under either name. With both, each serves its own purpose.
    bool has_head = tensors && safetensors_has(tensors, HEAD ".weight");
    bool has_only_head =
        config->ties_embeddings && has_head && !safetensors_has(tensors, EMBEDDINGS ".weight");
    struct stack table = {config->width,
                          {{has_only_head ? HEAD : EMBEDDINGS, config->vocabulary_size}}};
    TRY(load(&loader, table, "weight", 0, &model->embeddings));
    model->head = model->embeddings;
    if (!config->ties_embeddings || (has_head && !has_only_head)) {
        table.parts[0].name = HEAD;
        TRY(load(&loader, table, "weight", 0, &model->head));
    }
    TRY(load_norm(&loader, "model.norm", config->width, &model->final_norm));
    for (uint32_t i = 0; i < config->layer_count; i++) {
        snprintf(loader.prefix, sizeof loader.prefix, "model.layers.%u.", i);
        TRY(load_layer(&loader, &model->layers[i]));
    }
    return KVF_OK;
}
