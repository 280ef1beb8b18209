// Rotary positions, and the writing of entries to their pages.
#include <math.h>

#include "base/util.h"
#include "kernels/model/cpu/device.h"
#include "kernels/model/cpu/pages.h"

void cpu_rope_angles(struct device *device, const struct batch *batch, const float *frequencies,
                     uint32_t frequency_count, float scale, float *angles)
{
    (void)device;
    for (uint32_t row = 0; row < batch->row_count; row++, angles += 2 * frequency_count) {
        for (uint32_t i = 0; i < frequency_count; i++) {
            float angle = (float)batch->rows[row].position * frequencies[i];
            angles[i] = scale * cosf(angle);
            angles[frequency_count + i] = scale * sinf(angle);
        }
    }
}

struct rotation {
    const struct batch_row *rows;
    const struct attention_shape *shape;
    const float *angles;
    const struct weight *query_norm;
    const struct weight *key_norm;
    float epsilon;
    float *qkv;
    size_t width;
    char *pages;
};

static void rotate(float *restrict head, const float *restrict angles, size_t half)
{
    for (size_t i = 0; i < half; i++) {
        float first = head[i];
        float second = head[half + i];
        head[i] = first * angles[i] - second * angles[half + i];
        head[half + i] = second * angles[i] + first * angles[half + i];
    }
}

static void rotate_row(const struct device *device, const void *arguments, size_t row)
{
    const struct rotation *job = arguments;
    const struct attention_shape *shape = job->shape;
    size_t dim = shape->head_dim;
    float *heads = job->qkv + row * job->width;
    for (uint32_t i = 0; i < shape->head_count + shape->kv_head_count; i++) {
        const struct weight *norm = i < shape->head_count ? job->query_norm : job->key_norm;
        float *head = heads + i * dim;
        if (norm) {
            device->loops->norm(head, norm->vector, dim, job->epsilon, head);
        }
        rotate(head, job->angles + row * dim, dim / 2);
    }
    int32_t slot = job->rows[row].slot;
    enum dtype dtype = device->params.dtype;
    for (uint32_t head = 0; slot != NO_SLOT && head < shape->kv_head_count; head++) {
        const float *key = heads + (shape->head_count + head) * dim;
        const float *value = key + shape->kv_head_count * dim;
        size_t index =
            cpu_key_index(shape, slot / shape->block_tokens, head, slot % shape->block_tokens);
        for (size_t i = 0; i < dim; i++) {
            dtype_write(dtype, job->pages, index + i, key[i]);
            dtype_write(dtype, job->pages, index + dim + i, value[i]);
        }
    }
}

void cpu_rope_write(struct device *device, const struct batch *batch,
                    const struct attention_shape *shape, const float *angles,
                    const struct weight *query_norm, const struct weight *key_norm, float epsilon,
                    void *qkv, void *pages)
{
    size_t width = (size_t)(shape->head_count + 2 * shape->kv_head_count) * shape->head_dim;
    cpu_for_each_row(device, batch->row_count, width, rotate_row,
                     &(struct rotation){batch->rows, shape, angles, query_norm, key_norm, epsilon,
                                        qkv, width, pages});
}

void cpu_latent_write(struct device *device, const struct batch *batch,
                      const struct attention_shape *shape, const float *angles,
                      const struct weight *norm, float epsilon, struct latent_rows rows,
                      void *pages)
{
    (void)device;
    (void)batch;
    (void)shape;
    (void)angles;
    (void)norm;
    (void)epsilon;
    (void)rows;
    (void)pages;
    ASSERT(false);
}
