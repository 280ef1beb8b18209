// Makes a rank's weights out of parts of a checkpoint's tensors, or out of seeds.
#ifndef KVFERRY_ENGINE_MODEL_LOADER_H
#define KVFERRY_ENGINE_MODEL_LOADER_H

#include "engine/model/model.h"

enum {
    LOADER_PREFIX_BYTES = 32
};

struct loader {
    struct model *model;
    const struct safetensors *tensors; // NULL for seeded values
    char prefix[LOADER_PREFIX_BYTES];  // of every name
    uint64_t part_count;               // so far, which seeds the next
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

static inline struct axis whole_axis(uint32_t size)
{
    return (struct axis){size, {0, size}};
}

static inline struct axis axis_of_heads(uint32_t head_count, struct range own, uint32_t head_dim)
{
    return (struct axis){head_count * head_dim, {own.first * head_dim, own.count * head_dim}};
}

bool loader_has(const struct loader *loader, const char *name);

kvf_status load_matrix(struct loader *loader, struct stack stack, const struct weight **weight);
kvf_status load_linear(struct loader *loader, struct stack stack, bool has_bias,
                       struct linear *linear);
kvf_status load_norm(struct loader *loader, const char *name, uint32_t width,
                     const struct weight **weight);

// The names are those of whole tensors, each with a matrix for every expert.
kvf_status load_expert_matrix(struct loader *loader, struct stack stack, uint32_t expert,
                              const struct weight **weight);

// A whole vector into host memory. Seeded, it is zeros.
kvf_status load_floats(const struct loader *loader, const char *name, uint32_t count,
                       float *values);

#endif
