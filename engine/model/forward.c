// The forward pass, of any family: a layer has the steps that it has weights for.
#include "engine/model/pass.h"

#define LATENT_NORM_EPSILON 1e-6F // whatever rms_norm_eps is

void model_with_all_ranks(const struct model *model, enum collective_kind kind, enum dtype dtype,
                          void *values, uint64_t count)
{
    if (model->collective) {
        struct collective_call call = {model->collective, kind, dtype, values, count};
        model->ops->queue(model->device, model->collective_ops->run, &call, sizeof call);
    }
}

static void apply(const struct model *model, const struct batch *batch, struct linear linear,
                  const void *in, void *out)
{
    model->ops->linear(model->device, in, linear.weight, linear.bias, batch->row_count, out);
}

// Adds the last block's output, if there was one, and leaves the next one's input.
static void add_and_norm(const struct model *model, const struct batch *batch, bool adds,
                         const struct weight *norm)
{
    model->ops->add_norm(model->device, model->residual, adds ? model->change : NULL, norm,
                         model->config->norm_epsilon, batch->row_count, model->hidden);
}

// Each rank has computed a part of the sum that is a block's output. `norm` may be NULL.
static void finish_block(const struct model *model, const struct batch *batch,
                         const struct weight *norm)
{
    model_with_all_ranks(model, COLLECTIVE_SUM, model->activation_dtype, model->change,
                         (uint64_t)batch->row_count * model->config->width);
    if (norm) {
        model->ops->add_norm(model->device, model->change, NULL, norm, model->config->norm_epsilon,
                             batch->row_count, model->change);
    }
}

// Either kind of attention takes `hidden`, and leaves the heads' values in `inner`.
static void attend_plainly(const struct model *model, const struct pass *pass, uint32_t index)
{
    const struct config *config = model->config;
    const struct layer *layer = &model->layers[index];
    const struct batch *batch = pass_batch(model, pass, index);
    struct attention_shape shape = model_attention_shape(model, index);
    apply(model, batch, layer->qkv, model->hidden, model->wide);
    model->ops->rope_write(model->device, batch, &shape, model->angles[config->layer_ropes[index]],
                           layer->query_norm, layer->key_norm, config->norm_epsilon, model->wide,
                           cache_pages(&model->cache, index));
    pass_attend(model, pass, index, model->wide, model->inner);
}

static void find_latent_queries(const struct model *model, const struct batch *batch,
                                const struct latent_weights *weights)
{
    const void *in = model->hidden;
    if (weights->query_norm) {
        apply(model, batch, weights->query_down, in, model->inner);
        model->ops->add_norm(model->device, model->inner, NULL, weights->query_norm,
                             LATENT_NORM_EPSILON, batch->row_count, model->inner);
        in = model->inner;
    }
    apply(model, batch, weights->queries, in, model->wide);
}

// Keys and values are never made: their matrix is applied to the queries and to the results.
static void attend_to_latents(const struct model *model, const struct pass *pass, uint32_t index)
{
    const struct config *config = model->config;
    const struct latent_weights *weights = &model->layers[index].latent;
    const struct batch *batch = pass_batch(model, pass, index);
    struct attention_shape shape = model_attention_shape(model, index);
    struct up_projection up = {weights->up, shape.head_count, config->latent.plain_dim,
                               config->rope_dim};
    struct latent_rows rows = {model->latents, model->wide, model->absorbed, up.plain_dim};
    apply(model, batch, weights->down, model->hidden, model->latents);
    find_latent_queries(model, batch, weights);
    model->ops->absorb_queries(model->device, up, model->wide, batch->row_count, model->absorbed);
    model->ops->latent_write(model->device, batch, &shape,
                             model->angles[config->layer_ropes[index]], weights->norm,
                             LATENT_NORM_EPSILON, rows, cache_pages(&model->cache, index));
    pass_attend(model, pass, index, model->absorbed, model->wide);
    model->ops->expand_values(model->device, up, model->wide, batch->row_count, model->inner);
}

static void run_mlp(const struct model *model, const struct batch *batch, const struct layer *layer)
{
    apply(model, batch, layer->mlp.gate_up, model->hidden, model->wide);
    model->ops->gate(model->device, model->wide, layer->mlp.width, batch->row_count, model->inner);
    apply(model, batch, layer->mlp.down, model->inner, model->change);
    if (layer->experts) {
        model->ops->add_experts(model->device, layer->experts, model->hidden, batch->row_count,
                                model->change);
    }
}

void model_forward(const struct model *model, const struct pass *pass)
{
    const struct batch *batch = pass_batch(model, pass, 0);
    const struct config *config = model->config;
    model->ops->embed(model->device, batch, model->embeddings, pass->previous, model->residual);
    for (uint32_t i = 0; i < config->rope_count; i++) {
        model->ops->rope_angles(model->device, batch, model->frequencies[i], config->rope_dim / 2,
                                config->ropes[i].scale, model->angles[i]);
    }
    for (uint32_t i = 0; i < config->layer_count; i++) {
        const struct layer *layer = &model->layers[i];
        add_and_norm(model, batch, i > 0, layer->attention_norm);
        (layer->latent.up ? attend_to_latents : attend_plainly)(model, pass, i);
        apply(model, batch, layer->output, model->inner, model->change);
        finish_block(model, batch, layer->attention_output_norm);

        add_and_norm(model, batch, true, layer->mlp_norm);
        run_mlp(model, batch, layer);
        finish_block(model, batch, layer->mlp_output_norm);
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
