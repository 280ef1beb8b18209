#include "engine/model/pass.h"

#include "base/util.h"

const struct batch *pass_batch(const struct model *model, const struct pass *pass, uint32_t layer)
{
    return &pass->batches[model->cache.tables[layer]];
}

// The other sequences go first, which gives the slabs a little longer to arrive. If keys are lost,
// the last one's rows are void, whatever they come to hold.
static void attend_in_turns(const struct model *model, const struct pass *pass, uint32_t layer,
                            const struct attention_shape *shape, const void *qkv, void *out)
{
    const struct far_sequence *far = pass->far;
    const struct slabs *slabs = &model->cache.slabs;
    const struct far_keys *keys = &pass->sources.far;
    const void *pages = cache_pages(&model->cache, layer);
    struct batch near = *pass_batch(model, pass, layer);
    near.row_count -= far->row_count;
    near.sequence_count--;
    near.single_count = MIN(near.single_count, near.sequence_count);
    near.most_rows = far->near_most_rows;
    if (near.sequence_count > 0) {
        model->ops->attend(model->device, &near, shape, qkv, pages, out);
    }
    struct turn turn = {near.row_count, far->row_count, far->token_count - far->row_count,
                        .carry = slabs->carry};
    for (int32_t slab;
         turn.first_key < far->far_count && (slab = keys->await(keys->context)) != NO_SLAB;
         turn.first_key = turn.end_key) {
        turn.end_key = MIN(turn.first_key + slabs->token_count, far->far_count);
        turn.blocks = slabs->blocks + slab * (slabs->token_count / shape->block_tokens);
        model->ops->attend_turn(model->device, &turn, shape, qkv, slabs->pages, out);
        keys->release(keys->context);
    }
    if (turn.first_key == far->far_count) {
        turn.end_key = far->token_count;
        turn.blocks = near.blocks + far->near_blocks[model->cache.tables[layer]];
        model->ops->attend_turn(model->device, &turn, shape, qkv, pages, out);
    }
}

void pass_attend(const struct model *model, const struct pass *pass, uint32_t layer,
                 const void *qkv, void *out)
{
    struct attention_shape shape = model_attention_shape(model, layer);
    const struct layer_gate *gate = &pass->sources.gate;
    if (gate->await) {
        gate->await(gate->context, layer);
    }
    if (pass->far->far_count > 0 && shape.window_tokens == 0) {
        attend_in_turns(model, pass, layer, &shape, qkv, out);
    } else {
        model->ops->attend(model->device, pass_batch(model, pass, layer), &shape, qkv,
                           cache_pages(&model->cache, layer), out);
    }
}
