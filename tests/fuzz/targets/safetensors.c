// A weight file's header, its values, and an index of shards. The header's length is put before
// it, unless the input begins with its own.
#include <string.h>

#include "engine/checkpoint/safetensors.h"
#include "tests/fuzz/fuzz.h"

static const struct weight {
    const char *name;
    uint32_t row_count;
    uint32_t column_count;
} weights[] = {{"a", 2, 4}, {"b", 4, 1}, {"c", 1, 2}};

// What is found must lie in the file: its bytes are there too.
static bool find(const struct safetensors *tensors, const struct weight *weight,
                 const struct buffer *file)
{
    struct weight_part part = {.row_count = weight->row_count,
                               .column_count = weight->column_count};
    if (!is_accepted(safetensors_find(tensors, weight->name, &part))) {
        return false;
    }
    size_t size = (size_t)part.row_count * part.column_count * dtype_bytes(part.dtype);
    ASSERT(safetensors_has(tensors, weight->name));
    ASSERT(memmem(file->data, file->size, part.host_values, size));
    return true;
}

static bool run(struct input input)
{
    struct input header = take_part(&input);
    struct input values = take_part(&input);
    struct buffer file = {0};
    uint64_t header_bytes = header.size;
    if (header.size > 0 && header.bytes[0] == '{') {
        BUFFER_PUSH(&file, header_bytes);
    }
    buffer_append(&file, header.bytes, header.size);
    buffer_append(&file, values.bytes, values.size);
    struct input bytes = {file.data, file.size};
    write_scratch_file("model.safetensors", input.size > 0 ? (struct input){0} : bytes);
    write_scratch_file("1.safetensors", bytes);
    write_scratch_file("model.safetensors.index.json", input);

    struct safetensors *tensors = NULL;
    size_t found_count = 0;
    if (is_accepted(safetensors_open(scratch_folder(), &tensors))) {
        for (size_t i = 0; i < COUNT_OF(weights); i++) {
            found_count += find(tensors, &weights[i], &file);
        }
        ASSERT(safetensors_check_unchanged(tensors, true) == KVF_OK);
    }
    safetensors_close(tensors);
    buffer_free(&file);
    return found_count == COUNT_OF(weights);
}

static void sow(void)
{
    const char *header = "{'__metadata__': {'format': 'pt'},"
                         "'a': {'dtype': 'BF16', 'shape': [2, 4], 'data_offsets': [0, 16]},"
                         "'b': {'dtype': 'F32', 'shape': [4], 'data_offsets': [16, 32]},"
                         "'c': {'dtype': 'F16', 'shape': [1, 2], 'data_offsets': [32, 36]}}";
    const char *values = "abcdefghijklmnopqrstuvwxyz0123456789";
    SEED(ACCEPTED, header, values);
    SEED(ACCEPTED, header, values, "{'weight_map': {'a': '1.safetensors', 'b': '1.safetensors'}}");
    SEED(REFUSED, header, values + 1);
    SEED(REFUSED, header, values, "{'weight_map': {'a': '../1.safetensors'}}");
    SEED(REFUSED, "version 1 of a pointer to a large file");
}

const struct fuzz_target safetensors_target = {"safetensors", run, sow, .takes_json = true};
