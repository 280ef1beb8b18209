// Matrices stay where the caller has them. Only vectors and seeded values take memory of ours.
#include "base/status.h"
#include "kernels/model/cpu/device.h"
#include "kernels/model/noise.h"

enum {
    SEEDED_TASK_VALUES = 1 << 16
};

struct seeding {
    const struct weight_part *part;
    uint64_t value_count;
    void *values;
};

static void seed_some(const void *job, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct seeding *seeding = job;
    const struct weight_part *part = seeding->part;
    uint64_t first = (uint64_t)task * SEEDED_TASK_VALUES;
    for (uint64_t i = first; i < MIN(first + SEEDED_TASK_VALUES, seeding->value_count); i++) {
        uint64_t number =
            part->first_value + i / part->column_count * part->row_stride + i % part->column_count;
        float value = part->mean + part->spread * (2 * noise_uniform(part->seed, number) - 1);
        dtype_write(part->dtype, seeding->values, i, value);
    }
}

static kvf_status place_part(struct device *device, const struct weight_part *part,
                             struct weight_rows *rows)
{
    size_t value_bytes = dtype_bytes(part->dtype);
    *rows =
        (struct weight_rows){NULL, part->row_stride * value_bytes, part->dtype, part->row_count};
    if (part->host_values) {
        rows->values = (const char *)part->host_values + part->first_value * value_bytes;
    } else {
        struct seeding seeding = {part, (uint64_t)part->row_count * part->column_count, NULL};
        TRY(cpu_allocate(device, seeding.value_count * value_bytes, &seeding.values));
        thread_pool_run(device->pool, seed_some, &seeding,
                        (uint32_t)divide_up(seeding.value_count, SEEDED_TASK_VALUES));
        rows->values = seeding.values;
        rows->stride_bytes = part->column_count * value_bytes;
    }
    return KVF_OK;
}

static kvf_status copy_vector(struct device *device, struct weight *weight)
{
    float *next = NULL;
    TRY(cpu_allocate(device, weight->row_count * sizeof *next, (void **)&next));
    weight->vector = next;
    for (uint32_t i = 0; i < weight->part_count; i++) {
        const struct weight_rows *part = &weight->parts[i];
        for (uint32_t row = 0; row < part->count; row++) {
            *next++ = dtype_read(part->dtype, part->values + row * part->stride_bytes, 0);
        }
    }
    return KVF_OK;
}

static kvf_status check_parts(const struct weight_part *parts, uint32_t part_count)
{
    if (part_count == 0 || part_count > MAX_WEIGHT_PARTS) {
        return FAIL(KVF_INVALID, "a weight has 1 to %d parts, not %u", MAX_WEIGHT_PARTS,
                    part_count);
    }
    uint32_t columns = parts->column_count;
    if (columns == 0 || (columns > 1 && columns % WIDTH_MULTIPLE != 0)) {
        return FAIL(KVF_UNSUPPORTED, "a weight's width of %u is not a multiple of %d", columns,
                    WIDTH_MULTIPLE);
    }
    for (uint32_t i = 0; i < part_count; i++) {
        if (parts[i].column_count != columns) {
            return FAIL(KVF_INVALID, "the parts of a weight have %u and %u columns", columns,
                        parts[i].column_count);
        }
        if (parts[i].row_stride < columns) {
            return FAIL(KVF_INVALID, "a weight's row stride is less than its %u columns", columns);
        }
    }
    return KVF_OK;
}

kvf_status cpu_weight_create(struct device *device, const struct weight_part *parts,
                             uint32_t part_count, const struct weight **created)
{
    TRY(check_parts(parts, part_count));
    struct weight *weight = NULL;
    TRY(cpu_allocate(device, sizeof *weight, (void **)&weight));
    *weight = (struct weight){.part_count = part_count, .column_count = parts->column_count};
    for (uint32_t i = 0; i < part_count; i++) {
        TRY(place_part(device, &parts[i], &weight->parts[i]));
        weight->row_count += parts[i].row_count;
    }
    if (weight->column_count == 1) {
        TRY(copy_vector(device, weight));
    }
    *created = weight;
    return KVF_OK;
}
