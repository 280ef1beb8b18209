// A checkpoint's weight files, mapped into memory.
#ifndef KVFERRY_ENGINE_CHECKPOINT_SAFETENSORS_H
#define KVFERRY_ENGINE_CHECKPOINT_SAFETENSORS_H

#include "kernels/model/ops.h"

struct safetensors;

// Opens model.safetensors, or else the shards that model.safetensors.index.json names.
kvf_status safetensors_open(const char *folder, struct safetensors **tensors);
void safetensors_close(struct safetensors *tensors);

bool safetensors_has(const struct safetensors *tensors, const char *name);

// The tensor must have the part's counts of rows and columns; one column stands for a vector.
// Fills in the rest of the part, which lives as long as `tensors`.
kvf_status safetensors_find(const struct safetensors *tensors, const char *name,
                            struct weight_part *part);

// Fails if a file has been written to since it was opened. With `by_name`, also if another has
// taken its place, which does the mapped one no harm.
kvf_status safetensors_check_unchanged(const struct safetensors *tensors, bool by_name);

#endif
