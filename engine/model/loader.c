#include "engine/model/loader.h"

#include <math.h>
#include <stdio.h>

#include "base/status.h"
#include "kernels/model/noise.h"

#define SEEDED_VECTOR_SPREAD 0.1F

struct name {
    char text[MAX_TENSOR_NAME_BYTES];
};

// Which tensor of each module, and which matrix of that, as safetensors_find_stacked counts them.
struct source {
    const char *suffix;
    float seeded_mean;
    uint32_t index;
    uint32_t count;
};

static struct name full_name(const struct loader *loader, const char *name, const char *suffix)
{
    struct name full;
    snprintf(full.text, sizeof full.text, "%s%s%s", loader->prefix, name, suffix);
    return full;
}

bool loader_has(const struct loader *loader, const char *name)
{
    return loader->tensors && safetensors_has(loader->tensors, full_name(loader, name, "").text);
}

// The spread of seeded values keeps the size of a matrix's input.
static kvf_status load(struct loader *loader, struct stack stack, struct source source,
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
            .mean = source.seeded_mean,
            .spread = width > 1 ? sqrtf(3 / (float)width) : SEEDED_VECTOR_SPREAD,
            .first_value = (uint64_t)rows.own.first * width + stack.columns.own.first,
        };
        if (loader->tensors) {
            struct name name = full_name(loader, stack.parts[count].name, source.suffix);
            TRY(safetensors_find_stacked(loader->tensors, name.text, source.index, source.count,
                                         part));
        }
        part->row_count = rows.own.count;
        part->column_count = stack.columns.own.count;
    }
    const struct model *model = loader->model;
    return model_explain(model, model->ops->weight_create(model->device, parts, count, weight),
                         "load the weights");
}

kvf_status load_matrix(struct loader *loader, struct stack stack, const struct weight **weight)
{
    return load(loader, stack, (struct source){.suffix = ".weight"}, weight);
}

// Where the ranks' results are summed, only the first adds the bias.
kvf_status load_linear(struct loader *loader, struct stack stack, bool has_bias,
                       struct linear *linear)
{
    bool is_first = stack.columns.own.first == 0;
    TRY(load_matrix(loader, stack, &linear->weight));
    stack.columns = whole_axis(1);
    TRY(has_bias ? load(loader, stack, (struct source){.suffix = ".bias"}, &linear->bias) : KVF_OK);
    linear->bias = is_first ? linear->bias : NULL;
    return KVF_OK;
}

kvf_status load_norm(struct loader *loader, const char *name, uint32_t width,
                     const struct weight **weight)
{
    struct source source = {".weight", .seeded_mean = 1 - loader->model->config->norm_offset};
    return load(loader, (struct stack){whole_axis(1), {{name, whole_axis(width)}}}, source, weight);
}

kvf_status load_expert_matrix(struct loader *loader, struct stack stack, uint32_t expert,
                              const struct weight **weight)
{
    uint32_t count = loader->model->config->experts.routing.expert_count;
    return load(loader, stack, (struct source){"", .index = expert, .count = count}, weight);
}

kvf_status load_floats(const struct loader *loader, const char *name, uint32_t count, float *values)
{
    struct weight_part part = {.row_count = count, .column_count = 1};
    if (loader->tensors) {
        TRY(safetensors_find(loader->tensors, full_name(loader, name, "").text, &part));
    }
    for (uint32_t i = 0; i < count; i++) {
        values[i] = part.host_values ? dtype_read(part.dtype, part.host_values, i) : 0;
    }
    return KVF_OK;
}
