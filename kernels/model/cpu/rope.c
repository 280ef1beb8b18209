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
    struct page_layout layout;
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
    const struct attention_shape *shape = job->layout.shape;
    size_t dim = shape->head_dim;
    float *heads = job->qkv + row * job->width;
    for (uint32_t i = 0; i < shape->head_count + shape->kv_head_count; i++) {
        const struct weight *norm = i < shape->head_count ? job->query_norm : job->key_norm;
        float *head = heads + i * dim;
        if (norm) {
            device->loops->norm(head, norm->vector, device->params.norm_offset, dim, job->epsilon,
                                head);
        }
        rotate(head, job->angles + row * dim, dim / 2);
    }
    int32_t slot = job->rows[row].slot;
    for (uint32_t head = 0; slot != NO_SLOT && head < shape->kv_head_count; head++) {
        const float *key = heads + (shape->head_count + head) * dim;
        const float *value = key + shape->kv_head_count * dim;
        cpu_store_plain(&job->layout, job->pages, slot, head, key, value);
    }
}

void cpu_rope_write(struct device *device, const struct batch *batch,
                    const struct attention_shape *shape, const float *angles,
                    const struct weight *query_norm, const struct weight *key_norm, float epsilon,
                    void *qkv, void *pages)
{
    ASSERT(shape->head_dim <= MAX_HEAD_DIM && shape->latent_dim == 0);
    struct rotation job = {
        .rows = batch->rows,
        .layout = cpu_page_layout(shape, device->params.dtype),
        .angles = angles,
        .query_norm = query_norm,
        .key_norm = key_norm,
        .epsilon = epsilon,
        .qkv = qkv,
        .width = (size_t)(shape->head_count + 2 * shape->kv_head_count) * shape->head_dim,
        .pages = pages,
    };
    cpu_for_each_row(device, batch->row_count, job.width, rotate_row, &job);
}

struct latent_rotation {
    const struct batch_row *rows;
    struct page_layout layout;
    const float *angles;
    const struct weight *norm;
    float epsilon;
    struct latent_rows parts;
    char *pages;
};

static void rotate_neighbours(const float *restrict values, const float *restrict angles,
                              size_t half, float *restrict out)
{
    for (size_t i = 0; i < half; i++) {
        float first = values[2 * i];
        float second = values[2 * i + 1];
        out[2 * i] = first * angles[i] - second * angles[half + i];
        out[2 * i + 1] = second * angles[i] + first * angles[half + i];
    }
}

static void rotate_latent_row(const struct device *device, const void *arguments, size_t row)
{
    const struct latent_rotation *job = arguments;
    const struct attention_shape *shape = job->layout.shape;
    size_t latent_dim = shape->latent_dim;
    size_t rope_dim = shape->head_dim - latent_dim;
    size_t plain_dim = job->parts.plain_dim;
    const float *angles = job->angles + row * rope_dim;
    for (size_t head = row * shape->head_count; head < (row + 1) * shape->head_count; head++) {
        const float *query = (const float *)job->parts.queries + head * (plain_dim + rope_dim);
        float *absorbed = (float *)job->parts.absorbed + head * shape->head_dim;
        rotate_neighbours(query + plain_dim, angles, rope_dim / 2, absorbed + latent_dim);
    }
    if (job->rows[row].slot != NO_SLOT) {
        const float *latent = (const float *)job->parts.latents + row * shape->head_dim;
        float entry[MAX_KEY_DIM];
        device->loops->norm(latent, job->norm->vector, device->params.norm_offset, latent_dim,
                            job->epsilon, entry);
        rotate_neighbours(latent + latent_dim, angles, rope_dim / 2, entry + latent_dim);
        cpu_store_latent(&job->layout, job->pages, job->rows[row].slot, entry);
    }
}

void cpu_latent_write(struct device *device, const struct batch *batch,
                      const struct attention_shape *shape, const float *angles,
                      const struct weight *norm, float epsilon, struct latent_rows rows,
                      void *pages)
{
    ASSERT(norm && shape->latent_dim <= MAX_LATENT_DIM && shape->head_dim <= MAX_KEY_DIM);
    struct latent_rotation job = {
        .rows = batch->rows,
        .layout = cpu_page_layout(shape, device->params.dtype),
        .angles = angles,
        .norm = norm,
        .epsilon = epsilon,
        .parts = rows,
        .pages = pages,
    };
    size_t width = shape->head_dim + shape->head_count * (shape->head_dim - shape->latent_dim);
    cpu_for_each_row(device, batch->row_count, width, rotate_latent_row, &job);
}
