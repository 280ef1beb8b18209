#include "engine/model/pass.h"

const struct batch *pass_batch(const struct model *model, const struct pass *pass, uint32_t layer)
{
    (void)model;
    (void)layer;
    return &pass->batch;
}

void pass_attend(const struct model *model, const struct pass *pass, uint32_t layer,
                 const void *qkv, void *out)
{
    struct attention_shape shape = model_attention_shape(model, layer);
    if (pass->gate.await) {
        pass->gate.await(pass->gate.context, layer);
    }
    model->ops->attend(model->device, &pass->batch, &shape, qkv, cache_pages(&model->cache, layer),
                       out);
}
