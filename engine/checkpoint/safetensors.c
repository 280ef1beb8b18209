// A file is the length of its header in 8 bytes, that header in JSON, and then the tensors' bytes.
#include "engine/checkpoint/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/files.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "engine/checkpoint/json_file.h"

#define MAX_HEADER_BYTES (100 * MIB)

struct weight_file {
    struct path path;
    int fd;
    struct stat status;
    void *mapping;
    const char *values;
    json_t *header;
};

struct safetensors {
    struct path folder;
    struct buffer files; // struct weight_file
};

// NULL past the last.
static struct weight_file *file_at(const struct safetensors *tensors, size_t index)
{
    struct weight_file *files = tensors->files.data;
    return index < BUFFER_COUNT(tensors->files, *files) ? &files[index] : NULL;
}

static bool read_extent(const json_t *tensor, json_int_t *first, json_int_t *end)
{
    return json_unpack((json_t *)tensor, "{s[II!]}", "data_offsets", first, end) == 0 &&
           *first >= 0 && *first <= *end;
}

static kvf_status read_header(struct weight_file *file)
{
    uint64_t size_bytes = (uint64_t)file->status.st_size;
    uint64_t header_bytes = 0;
    memcpy(&header_bytes, file->mapping, sizeof header_bytes);
    header_bytes = le64toh(header_bytes);
    if (header_bytes > MAX_HEADER_BYTES) {
        return FAIL(KVF_CORRUPT, "%s is not a safetensors file: is it a Git LFS pointer?",
                    file->path.text);
    }
    uint64_t values_start = sizeof header_bytes + header_bytes;
    if (values_start > size_bytes) {
        return FAIL(KVF_CORRUPT, "%s is truncated, within its header", file->path.text);
    }
    json_error_t error;
    file->values = (const char *)file->mapping + values_start;
    file->header = json_loadb(file->values - header_bytes, header_bytes, 0, &error);
    if (!json_is_object(file->header)) {
        return FAIL(KVF_CORRUPT, "the header of %s is not a JSON object", file->path.text);
    }
    json_object_del(file->header, "__metadata__");
    uint64_t needed_bytes = values_start;
    const char *name = NULL;
    json_t *tensor = NULL;
    json_object_foreach(file->header, name, tensor) {
        json_int_t first = 0;
        json_int_t end = 0;
        if (!read_extent(tensor, &first, &end)) {
            return FAIL(KVF_CORRUPT, "%s has wrong data_offsets for %s", file->path.text, name);
        }
        needed_bytes = MAX(needed_bytes, values_start + (uint64_t)end);
    }
    if (needed_bytes > size_bytes) {
        return FAIL(KVF_CORRUPT, "%s is truncated: it has %" PRIu64 " of %" PRIu64 " bytes",
                    file->path.text, size_bytes, needed_bytes);
    }
    return KVF_OK;
}

static kvf_status add_file(struct safetensors *tensors, const char *name)
{
    struct path path = path_format("%s/%s", tensors->folder.text, name);
    struct weight_file *file = buffer_extend(&tensors->files, sizeof *file);
    TRY(file ? KVF_OK : FAIL_NO_MEMORY());
    *file = (struct weight_file){.path = path};
    file->fd = open(path.text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file->fd < 0 || fstat(file->fd, &file->status) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot open %s: %s", path.text, error_text(errno));
    }
    if (file->status.st_size < (off_t)sizeof(uint64_t)) {
        return FAIL(KVF_CORRUPT, "%s is truncated, within its header", path.text);
    }
    void *mapping = mmap(NULL, (size_t)file->status.st_size, PROT_READ, MAP_SHARED, file->fd, 0);
    if (mapping == MAP_FAILED) {
        return FAIL(KVF_IO_ERROR, "cannot map %s: %s", path.text, error_text(errno));
    }
    file->mapping = mapping;
    return read_header(file);
}

// The fingerprint covers the folder's own .safetensors files, so no weight may lie elsewhere.
static kvf_status list_files(const char *folder, json_t *weight_map, json_t *shards)
{
    if (json_object_size(weight_map) == 0) {
        return FAIL(KVF_CORRUPT, "%s/" WEIGHT_INDEX " has no weight_map", folder);
    }
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(weight_map, name, value) {
        const char *file = json_string_value(value);
        const char *ending = file && !strchr(file, '/') ? strrchr(file, '.') : NULL;
        if (!ending || strcmp(ending, ".safetensors") != 0) {
            return FAIL(KVF_CORRUPT,
                        "%s/" WEIGHT_INDEX " names no .safetensors file beside it for %s", folder,
                        name);
        }
        TRY(json_object_set_new(shards, file, json_true()) == 0 ? KVF_OK : FAIL_NO_MEMORY());
    }
    return KVF_OK;
}

kvf_status safetensors_list_shards(const char *folder, json_t *shards)
{
    json_t *index = NULL;
    TRY(json_file_read(folder, WEIGHT_INDEX, &index));
    kvf_status status = list_files(folder, json_object_get(index, "weight_map"), shards);
    json_decref(index);
    return status;
}

static kvf_status add_files(struct safetensors *tensors)
{
    const char *folder = tensors->folder.text;
    struct stat whole;
    if (lstat(path_format("%s/" WHOLE_WEIGHTS, folder).text, &whole) == 0) {
        return add_file(tensors, WHOLE_WEIGHTS);
    }
    json_t *shards = json_object();
    kvf_status status = safetensors_list_shards(folder, shards);
    const char *name = NULL;
    json_t *unused = NULL;
    json_object_foreach(shards, name, unused) {
        status = status == KVF_OK ? add_file(tensors, name) : status;
    }
    json_decref(shards);
    if (status == KVF_MISS) {
        return FAIL(KVF_UNSUPPORTED,
                    "%s has neither " WHOLE_WEIGHTS " nor " WEIGHT_INDEX
                    ", and weights in other formats are not supported",
                    folder);
    }
    return status;
}

kvf_status safetensors_open(const char *folder, struct safetensors **opened)
{
    struct safetensors *tensors = calloc(1, sizeof *tensors);
    TRY(tensors ? KVF_OK : FAIL_NO_MEMORY());
    tensors->folder = path_format("%s", folder);
    kvf_status status = add_files(tensors);
    if (status != KVF_OK) {
        safetensors_close(tensors);
        return status;
    }
    *opened = tensors;
    return KVF_OK;
}

void safetensors_close(struct safetensors *tensors)
{
    if (!tensors) {
        return;
    }
    struct weight_file *file = NULL;
    for (size_t i = 0; (file = file_at(tensors, i)); i++) {
        if (file->mapping) {
            munmap(file->mapping, (size_t)file->status.st_size);
        }
        json_decref(file->header);
        close_fd(&file->fd);
    }
    buffer_free(&tensors->files);
    free(tensors);
}

struct tensor {
    const struct weight_file *file; // NULL if there is none
    json_t *description;
};

static struct tensor find_spelled(const struct safetensors *tensors, const char *prefix,
                                  const char *rest)
{
    char name[MAX_TENSOR_NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", prefix, rest);
    struct tensor tensor = {0};
    for (size_t i = 0; !tensor.description && (tensor.file = file_at(tensors, i)); i++) {
        tensor.description = json_object_get(tensor.file->header, name);
    }
    return tensor;
}

static struct tensor find_tensor(const struct safetensors *tensors, const char *name)
{
    struct tensor tensor = find_spelled(tensors, "", name);
    if (!tensor.file) {
        tensor = find_spelled(tensors, "language_model.", name);
    }
    if (!tensor.file && strncmp(name, "model.", strlen("model.")) == 0) {
        tensor = find_spelled(tensors, "model.language_model.", name + strlen("model."));
    }
    return tensor;
}

bool safetensors_has(const struct safetensors *tensors, const char *name)
{
    return find_tensor(tensors, name).file != NULL;
}

static kvf_status read_dtype(const json_t *tensor, const char *name, enum dtype *dtype)
{
    static const char *const names[] = {
        [DTYPE_FLOAT32] = "F32", [DTYPE_BFLOAT16] = "BF16", [DTYPE_FLOAT16] = "F16"};
    const char *given = json_string_value(json_object_get(tensor, "dtype"));
    for (size_t i = 0; given && i < COUNT_OF(names); i++) {
        if (strcmp(given, names[i]) == 0) {
            *dtype = (enum dtype)i;
            return KVF_OK;
        }
    }
    return FAIL(KVF_UNSUPPORTED, "the weight %s is of type '%s': BF16, F16 and F32 are supported",
                name, given ? given : "");
}

static bool has_shape(const json_t *tensor, const uint32_t *sizes, size_t size_count)
{
    const json_t *shape = json_object_get(tensor, "shape");
    for (size_t i = 0; i < size_count; i++) {
        if (json_integer_value(json_array_get(shape, i)) != sizes[i]) {
            return false;
        }
    }
    return json_array_size(shape) == size_count;
}

kvf_status safetensors_find_stacked(const struct safetensors *tensors, const char *name,
                                    uint32_t index, uint32_t count, struct weight_part *part)
{
    struct tensor tensor = find_tensor(tensors, name);
    if (!tensor.file) {
        return FAIL(KVF_CORRUPT, "the checkpoint in %s lacks %s", tensors->folder.text, name);
    }
    TRY(read_dtype(tensor.description, name, &part->dtype));
    json_int_t first = 0;
    json_int_t end = 0;
    read_extent(tensor.description, &first, &end);
    const uint32_t sizes[] = {count, part->row_count, part->column_count};
    size_t first_size = count > 0 ? 0 : 1;
    size_t end_size = part->column_count > 1 ? 3 : 2;
    uint64_t matrix_bytes = dtype_bytes(part->dtype) * part->row_count * part->column_count;
    if (!has_shape(tensor.description, sizes + first_size, end_size - first_size) ||
        (uint64_t)(end - first) != MAX(count, 1) * matrix_bytes) {
        char stack[16] = "";
        if (count > 0) {
            snprintf(stack, sizeof stack, "%u x ", count);
        }
        return FAIL(KVF_CORRUPT,
                    "%s in %s does not have the %s%u x %u values that config.json implies", name,
                    tensor.file->path.text, stack, part->row_count, part->column_count);
    }
    part->host_values = tensor.file->values + first + index * matrix_bytes;
    return KVF_OK;
}

kvf_status safetensors_find(const struct safetensors *tensors, const char *name,
                            struct weight_part *part)
{
    return safetensors_find_stacked(tensors, name, 0, 0, part);
}

kvf_status safetensors_check_unchanged(const struct safetensors *tensors, bool by_name)
{
    struct weight_file *file = NULL;
    for (size_t i = 0; (file = file_at(tensors, i)); i++) {
        struct stat now;
        if ((by_name ? stat(file->path.text, &now) : fstat(file->fd, &now)) != 0 ||
            now.st_ino != file->status.st_ino || now.st_size != file->status.st_size ||
            now.st_mtim.tv_sec != file->status.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != file->status.st_mtim.tv_nsec) {
            return FAIL(KVF_IO_ERROR, "%s changed while it was in use", file->path.text);
        }
    }
    return KVF_OK;
}
