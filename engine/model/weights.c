// Which tensors of a checkpoint, and which parts of them, make up each of a rank's weights.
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
    uint64_t part_count; // so far, which seeds the next
};

// One side of a tensor.
struct axis {
    uint32_t size;
    struct range own;
};

// Modules whose rows are stacked, so that one product serves them all.
struct stack {
    struct axis columns;
    struct {
        const char *name;
        struct axis rows;
    } parts[MAX_WEIGHT_PARTS];
};

static struct axis whole(uint32_t size)
{
    return (struct axis){size, {0, size}};
}

static struct axis in_heads(uint32_t head_count, struct range own, uint32_t head_dim)
{
    return (struct axis){head_count * head_dim, {own.first * head_dim, own.count * head_dim}};
}

// `mean` is that of seeded values. Their spread keeps the size of a matrix's input.
static kvf_status load(struct loader *loader, struct stack stack, const char *kind, float mean,
                       const struct weight **weight)
{
    struct weight_part parts[MAX_WEIGHT_PARTS];
    uint32_t width = stack.columns.size;
    uint32_t count = 0;
    for (; count < MAX_WEIGHT_PARTS && stack.parts[count].name; count++) {
        struct axis rows = stack.parts[count].rows;
        struct weight_part *part = &parts[count];
        *part = (struct weight_part){
            .dtype = loader->model->dtype,
            .row_count = rows.size,
            .column_count = width,
            .row_stride = width,
            .seed = noise_bits(0, loader->part_count++),
            .mean = mean,
            .spread = width > 1 ? sqrtf(3 / (float)width) : SEEDED_VECTOR_SPREAD,
            .first_value = (uint64_t)rows.own.first * width + stack.columns.own.first,
        };
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "%s%s.%s", loader->prefix, stack.parts[count].name, kind);
        TRY(loader->tensors ? safetensors_find(loader->tensors, name, part) : KVF_OK);
        part->row_count = rows.own.count;
        part->column_count = stack.columns.own.count;
    }
    const struct model *model = loader->model;
    return model_explain(model, model->ops->weight_create(model->device, parts, count, weight),
                         "load the weights");
}

static kvf_status load_norm(struct loader *loader, const char *name, uint32_t width,
                            const struct weight **weight)
{
    return load(loader, (struct stack){whole(1), {{name, whole(width)}}}, "weight", 1, weight);
}

// Where the ranks' results are summed, only the first adds the bias.
static kvf_status load_linear(struct loader *loader, struct stack stack, bool has_bias,
                              struct linear *linear)
{
    bool is_first = stack.columns.own.first == 0;
    TRY(load(loader, stack, "weight", 0, &linear->weight));
    stack.columns = whole(1);
    TRY(has_bias ? load(loader, stack, "bias", 0, &linear->bias) : KVF_OK);
    linear->bias = is_first ? linear->bias : NULL;
    return KVF_OK;
}

static kvf_status load_layer(struct loader *loader, struct layer *layer)
{
    const struct config *config = loader->model->config;
    const struct share *share = &loader->model->share;
    struct axis width = whole(config->width);
    struct axis queries = in_heads(config->head_count, share->heads, config->head_dim);
    struct axis kv = in_heads(config->kv_head_count, share->kv_heads, config->head_dim);
    struct axis mlp = {config->mlp_width, share->mlp};
    struct stack qkv = {
        width, {{"self_attn.q_proj", queries}, {"self_attn.k_proj", kv}, {"self_attn.v_proj", kv}}};
    struct stack output = {queries, {{"self_attn.o_proj", width}}};
    struct stack gate_up = {width, {{"mlp.gate_proj", mlp}, {"mlp.up_proj", mlp}}};
    struct stack down = {mlp, {{"mlp.down_proj", width}}};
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

// Every rank looks tokens up in the whole table, and has its own rows of the head.
static kvf_status load_tables(struct loader *loader)
{
    struct model *model = loader->model;
    const struct config *config = model->config;
    const struct safetensors *tensors = loader->tensors;
    // A tied weight may be saved under either name. With both, each serves its own purpose.
    bool has_head = tensors && safetensors_has(tensors, HEAD ".weight");
    bool has_only_head =
        config->ties_embeddings && has_head && !safetensors_has(tensors, EMBEDDINGS ".weight");
    struct stack table = {whole(config->width),
                          {{has_only_head ? HEAD : EMBEDDINGS, whole(config->vocabulary_size)}}};
    TRY(load(loader, table, "weight", 0, &model->embeddings));
    if (!config->ties_embeddings || (has_head && !has_only_head)) {
        table.parts[0].name = HEAD;
    } else if (model->share.rank_count > 1) {
        loader->part_count--; // the same values again
    } else {
        model->head = model->embeddings;
        return KVF_OK;
    }
    table.parts[0].rows.own = model->share.vocabulary;
    return load(loader, table, "weight", 0, &model->head);
}

kvf_status model_load_weights(struct model *model, const struct safetensors *tensors)
{
    const struct config *config = model->config;
    struct loader loader = {.model = model, .tensors = tensors};
    TRY(load_tables(&loader));
    TRY(load_norm(&loader, "model.norm", config->width, &model->final_norm));
    for (uint32_t i = 0; i < config->layer_count; i++) {
        snprintf(loader.prefix, sizeof loader.prefix, "model.layers.%u.", i);
        TRY(load_layer(&loader, &model->layers[i]));
    }
    return KVF_OK;
}
