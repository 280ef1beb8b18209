// What the files behind model_ops_for_cpu share.
//
// An operation has ended when its call returns. Activations are float32, and weights are read where
// they lie. The bits of a row's results do not depend on the batch around it, on how its sequence
// was cut into chunks, on the thread count, or on the size and place of its blocks.
#ifndef KVFERRY_KERNELS_MODEL_CPU_DEVICE_H
#define KVFERRY_KERNELS_MODEL_CPU_DEVICE_H

#include "base/thread_pool.h"
#include "kernels/model/cpu/loops.h"
#include "kernels/model/ops.h"

enum {
    TASKS_PER_THREAD = 4 // so that a thread that runs late leaves its share to the others
};

struct device {
    struct device_params params;
    const struct cpu_loops *loops;
    struct thread_pool *pool;
    struct allocation *allocations;
    uint64_t allocated_bytes;
    float *gathered;     // the rows whose logits are wanted
    float *tile_results; // of attention that is split among threads
    struct expert_space *expert_space;
    char *scratch; // `scratch_bytes` for each thread, which any task may overwrite
    size_t scratch_bytes;
    char failure[256]; // the first, or ""
};

struct weight_rows {
    const char *values;
    size_t stride_bytes;
    enum dtype dtype;
    uint32_t count;
};

struct weight {
    struct weight_rows parts[MAX_WEIGHT_PARTS];
    uint32_t part_count;
    uint32_t row_count;
    uint32_t column_count;
    const float *vector; // a copy of a weight of one column
};

static inline void *cpu_scratch(const struct device *device, uint32_t thread)
{
    return device->scratch + thread * device->scratch_bytes;
}

// As the table's `open`, which takes the fastest loops.
kvf_status cpu_open_with(const struct cpu_loops *loops, const struct device_params *params,
                         struct device **device);
kvf_status cpu_allocate(struct device *device, uint64_t size_bytes, void **memory);

// weight.c
kvf_status cpu_weight_create(struct device *device, const struct weight_part *parts,
                             uint32_t part_count, const struct weight **weight);

// rows.c
typedef void row_function(const struct device *device, const void *arguments, size_t row);
void cpu_for_each_row(const struct device *device, size_t row_count, size_t width,
                      row_function *function, const void *arguments);
void cpu_embed(struct device *device, const struct batch *batch, const struct weight *table,
               const struct drawn *previous, void *out);
void cpu_add_norm(struct device *device, void *residual, const void *addend,
                  const struct weight *weight, float epsilon, uint32_t row_count, void *out);
void cpu_gate(struct device *device, const void *gate_up, uint32_t width, uint32_t row_count,
              void *out);

// rope.c
void cpu_rope_angles(struct device *device, const struct batch *batch, const float *frequencies,
                     uint32_t frequency_count, float scale, float *angles);
void cpu_rope_write(struct device *device, const struct batch *batch,
                    const struct attention_shape *shape, const float *angles,
                    const struct weight *query_norm, const struct weight *key_norm, float epsilon,
                    void *qkv, void *pages);
void cpu_latent_write(struct device *device, const struct batch *batch,
                      const struct attention_shape *shape, const float *angles,
                      const struct weight *norm, float epsilon, struct latent_rows rows,
                      void *pages);

// experts.c
kvf_status cpu_experts_open(struct device *device);
kvf_status cpu_experts_create(struct device *device, const struct expert_weights *weights,
                              const struct experts **experts);
void cpu_add_experts(struct device *device, const struct experts *experts, const void *in,
                     uint32_t row_count, void *out);

// linear.c
size_t cpu_linear_scratch_bytes(void);
void cpu_linear(struct device *device, const void *in, const struct weight *weight,
                const struct weight *bias, uint32_t row_count, void *out);
void cpu_logits(struct device *device, const void *in, const uint32_t *rows, uint32_t count,
                const struct weight *weight, float *logits);

// up_projection.c
size_t cpu_absorb_scratch_bytes(void);
void cpu_absorb_queries(struct device *device, struct up_projection up, const void *queries,
                        uint32_t row_count, void *absorbed);
void cpu_expand_values(struct device *device, struct up_projection up, const void *latents,
                       uint32_t row_count, void *out);

// attention.c
size_t cpu_tile_results_bytes(const struct device_params *params);
size_t cpu_attention_scratch_bytes(void);
void cpu_attend(struct device *device, const struct batch *batch,
                const struct attention_shape *shape, const void *qkv, const void *pages, void *out);
void cpu_attend_turn(struct device *device, const struct turn *turn,
                     const struct attention_shape *shape, const void *qkv, const void *pages,
                     void *out);

// sample.c
size_t cpu_sample_scratch_bytes(uint32_t vocabulary_size);
void cpu_sample(struct device *device, const float *logits, const struct draw *draws,
                uint32_t count, const struct logit_change *changes, struct drawn *drawn);

#endif
