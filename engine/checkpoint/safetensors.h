// A checkpoint's weight files, mapped into memory.
#ifndef KVFERRY_ENGINE_CHECKPOINT_SAFETENSORS_H
#define KVFERRY_ENGINE_CHECKPOINT_SAFETENSORS_H

#include <jansson.h>

#include "kernels/model/ops.h"

#define WHOLE_WEIGHTS "model.safetensors"
#define WEIGHT_INDEX "model.safetensors.index.json"

enum {
    MAX_TENSOR_NAME_BYTES = 128
};

struct safetensors;

// Sets a key in `shards` for each file that the index names. KVF_MISS says that there is no index.
kvf_status safetensors_list_shards(const char *folder, json_t *shards);

// Opens the whole weights, or else the shards.
kvf_status safetensors_open(const char *folder, struct safetensors **tensors);
void safetensors_close(struct safetensors *tensors);

// Names are those in a checkpoint of a language model alone. They also find its tensors in one
// where it is a part.
bool safetensors_has(const struct safetensors *tensors, const char *name);

// The tensor must have the part's counts of rows and columns; one column stands for a vector.
// Fills in the rest of the part, which lives as long as `tensors`.
kvf_status safetensors_find(const struct safetensors *tensors, const char *name,
                            struct weight_part *part);

// Likewise, for one matrix of a tensor that stacks `count` of them; 0 stands for no stack.
kvf_status safetensors_find_stacked(const struct safetensors *tensors, const char *name,
                                    uint32_t index, uint32_t count, struct weight_part *part);

// Fails if a file has been written to since it was opened. With `by_name`, also if another has
// taken its place, which does the mapped one no harm.
kvf_status safetensors_check_unchanged(const struct safetensors *tensors, bool by_name);

#endif
