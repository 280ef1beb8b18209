// All the arithmetic of a model, as one table of functions that each kind of device fills.
//
// One thread at a time drives a device. Calls that return nothing queue their work, in order; the
// first failure among them is kept, and `wait` returns it. Pointers are to the device's memory
// unless they are named `host`. Activations are dense rows in the device's `activation_dtype`.
#ifndef KVFERRY_KERNELS_MODEL_OPS_H
#define KVFERRY_KERNELS_MODEL_OPS_H

#include "base/module.h"
#include "kernels/model/attention.h"
#include "kernels/model/experts.h"

// The tanh form of GELU is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
#define GELU_LINEAR 1.59576912F
#define GELU_CUBIC (0.044715F * GELU_LINEAR)

enum {
    WIDTH_MULTIPLE = 8, // of every width and head size, but for the vocabulary
    MAX_WEIGHT_PARTS = 3,
    MAX_TOP_LOGPROBS = 20,
    MARK_COUNT = 2,
};

// What a device sizes its scratch memory by, and what holds for all of a model's layers.
struct device_params {
    enum dtype dtype;      // of the KV; on a GPU, of weights and activations too
    uint32_t index;        // of the GPU, counted round and round those that there are
    uint32_t thread_count; // on the CPU
    uint32_t max_rows;     // in a batch
    uint32_t max_sequences;
    uint32_t max_draws;
    uint32_t max_width; // of the input to a linear layer
    uint32_t head_count;
    uint32_t head_dim; // as in an attention_shape
    uint32_t vocabulary_size;
    struct routing routing;
    uint32_t width;        // of the rows that experts take and give
    uint32_t expert_width; // inside one
    float norm_offset;     // is added to the weights of every norm
    float embedding_scale; // 0 stands for 1
    bool has_gelu;         // in `gate`
};

struct device_facts {
    char name[256];
    kvf_memory memory;
    enum dtype activation_dtype;
    uint32_t device_count; // of its kind; the CPU is one
    uint64_t free_bytes;   // now
};

// Rows of a matrix in host memory that outlives the device. It need not be aligned.
// The value in row r and column c is number first_value + r * row_stride + c.
struct weight_part {
    const void *host_values; // NULL: value i is mean + spread * (2 * noise_uniform(seed, i) - 1)
    enum dtype dtype;
    uint32_t row_count;
    uint32_t column_count; // the same in all parts of a weight
    uint64_t row_stride;   // in values
    uint64_t seed;
    float mean;
    float spread;
    uint64_t first_value;
};

// A logit above 0 is divided by `divisor`, any other is multiplied, and then `bias` is added.
struct logit_change {
    uint32_t token; // at most once in a draw
    float divisor;
    float bias; // may be -INFINITY
};

// After the changes the logits are divided by the temperature. top_k, then top_p, then min_p each
// keep the likeliest tokens of those left, and all that tie with the last one kept. The winner has
// the largest sum of that logit and noise_gumbel(seed, token); among equals, the lowest id.
// A logit that is NaN counts as -INFINITY, so that the token is always in the vocabulary.
struct draw {
    uint64_t seed;
    float temperature; // 0 takes the largest logit
    float top_p;       // 1 keeps all
    float min_p;       // 0 keeps all
    uint32_t top_k;    // 0 keeps all
    uint32_t first_change;
    uint32_t change_count;
    uint32_t wants_logprob;
    uint32_t top_count; // 0 unless it wants the logprob
};

// Log-probabilities are the model's own, before changes and temperature.
struct drawn {
    uint32_t token;
    float logprob;
    uint32_t top_tokens[MAX_TOP_LOGPROBS]; // likeliest first; among equals, the lowest id
    float top_logprobs[MAX_TOP_LOGPROBS];
};

// `row_count` runs of `row_bytes`. Strides are in bytes.
struct row_copy {
    void *to;
    uint64_t to_stride;
    const void *from;
    uint64_t from_stride;
    uint64_t row_bytes;
    uint32_t row_count;
};

// A latent shape's matrix, which makes each head's key and value out of a latent.
struct up_projection {
    const struct weight *weight; // of one part: [head][`plain_dim` rows of key, rows of value]
    uint32_t head_count;
    uint32_t plain_dim; // at most MAX_HEAD_DIM
    uint32_t rope_dim;
};

// Work from elsewhere, for a cudaStream_t or on the CPU for NULL. It returns NULL, or why it
// failed.
typedef const char *foreign_work(const void *arguments, void *stream);

struct device;
struct experts;
struct graph;

// Memory, weights and graphs are freed when their device is closed.
struct model_ops {
    struct module_header header;

    // Why this thread's last call failed.
    const char *(*last_error)(void);

    // KVF_UNAVAILABLE says that there is no such device here.
    kvf_status (*open)(const struct device_params *params, struct device **device);
    void (*close)(struct device *device);
    void (*describe)(struct device *device, struct device_facts *facts);

    // Aligned to 256 bytes, with any content. `upload` and `download` take only this host memory.
    kvf_status (*allocate)(struct device *device, uint64_t size_bytes, void **memory);
    kvf_status (*allocate_host)(struct device *device, uint64_t size_bytes, void **host_memory);
    void (*upload)(struct device *device, void *to, const void *host_from, uint64_t size_bytes);
    void (*download)(struct device *device, void *host_to, const void *from, uint64_t size_bytes);
    void (*copy_rows)(struct device *device, struct row_copy copy);

    // Puts the work in line with the device's own, graphs included. The arguments are copied.
    void (*queue)(struct device *device, foreign_work *work, const void *arguments,
                  size_t argument_bytes);

    // The rows of the parts, one under the other. A vector is one column.
    kvf_status (*weight_create)(struct device *device, const struct weight_part *parts,
                                uint32_t part_count, const struct weight **weight);

    // Names the work queued so far, and waits for it.
    void (*mark)(struct device *device, uint32_t mark);
    kvf_status (*wait)(struct device *device, uint32_t mark);

    // Records the calls between them in place of running them. NULL where that gains nothing.
    // A graph of single rows serves for any content of the batch's arrays.
    void (*graph_begin)(struct device *device);
    kvf_status (*graph_end)(struct device *device, struct graph **graph);
    void (*graph_launch)(struct device *device, struct graph *graph);

    // out[row] = table[token] * embedding_scale
    void (*embed)(struct device *device, const struct batch *batch, const struct weight *table,
                  const struct drawn *previous, void *out);

    // angles[row] = scale * (cos, then sin) of the float product of position and each frequency
    void (*rope_angles)(struct device *device, const struct batch *batch, const float *frequencies,
                        uint32_t frequency_count, float scale, float *angles);

    // residual += addend, unless that is NULL, in which case `out` may be `residual`;
    // out = (weight + norm_offset) * residual / rms(residual)
    void (*add_norm)(struct device *device, void *residual, const void *addend,
                     const struct weight *weight, float epsilon, uint32_t row_count, void *out);

    // out = in * transpose(weight) + bias, which may be NULL
    void (*linear)(struct device *device, const void *in, const struct weight *weight,
                   const struct weight *bias, uint32_t row_count, void *out);

    // A row of `qkv` is its query heads, key heads and value heads. Each query and key is normed,
    // if there are norms, and its halves are rotated. Queries stay in place, and keys and values
    // go to `pages`, as kernels/model/attention.h lays them out.
    void (*rope_write)(struct device *device, const struct batch *batch,
                       const struct attention_shape *shape, const float *angles,
                       const struct weight *query_norm, const struct weight *key_norm,
                       float epsilon, void *qkv, void *pages);

    // For a latent shape. The latent is normed, and in the RoPE parts value 2 * i is rotated with
    // its neighbour by angle i. The entry goes to `pages`, and each query's RoPE part to the end of
    // its head in `absorbed`. A row of `angles` is as long as a RoPE part.
    void (*latent_write)(struct device *device, const struct batch *batch,
                         const struct attention_shape *shape, const float *angles,
                         const struct weight *norm, float epsilon, struct latent_rows rows,
                         void *pages);

    // Scores against latents are those against their keys, if each head's query is first multiplied
    // by its rows of key. That goes to the front of its head in `absorbed`; see latent_rows.
    void (*absorb_queries)(struct device *device, struct up_projection up, const void *queries,
                           uint32_t row_count, void *absorbed);

    // out[row][head] = latents[row][head] * transpose(the head's rows of value)
    void (*expand_values)(struct device *device, struct up_projection up, const void *latents,
                          uint32_t row_count, void *out);

    // Causal attention into rows of [head][value_dim]; zeros for padding. What the pages hold
    // outside a sequence's tokens, NaN included, has no effect.
    void (*attend)(struct device *device, const struct batch *batch,
                   const struct attention_shape *shape, const void *qkv, const void *pages,
                   void *out);

    // Only the last turn writes to `out`, which then has what `attend` would have given those rows.
    void (*attend_turn)(struct device *device, const struct turn *turn,
                        const struct attention_shape *shape, const void *qkv, const void *pages,
                        void *out);

    kvf_status (*experts_create)(struct device *device, const struct expert_weights *weights,
                                 const struct experts **experts);

    // By the device's `routing`. out += the weighted sum, over each row's chosen experts, of
    // (silu(in * transpose(gate)) * (in * transpose(up))) * transpose(down)
    void (*add_experts)(struct device *device, const struct experts *experts, const void *in,
                        uint32_t row_count, void *out);

    // A row of `gate_up` is two halves of `width`: out = silu(gate) * up, or with `has_gelu` the
    // tanh form of GELU in place of silu.
    void (*gate)(struct device *device, const void *gate_up, uint32_t width, uint32_t row_count,
                 void *out);

    // logits[i] = in[rows[i]] * transpose(weight), for at most `max_draws` rows
    void (*logits)(struct device *device, const void *in, const uint32_t *rows, uint32_t count,
                   const struct weight *weight, float *logits);

    // One draw from each row of `logits`.
    void (*sample)(struct device *device, const float *logits, const struct draw *draws,
                   uint32_t count, const struct logit_change *changes, struct drawn *drawn);
};

// The CPU's table. CUDA's is that of the module "model_cuda".
const struct model_ops *model_ops_for_cpu(void);

#endif
