// Reads the public structures that begin with their own size.
//
// A caller's padding holds any bytes. So a new field must begin at or past the sizeof of the last
// release, never in the padding at its end, and new fields must leave no padding of their own.
#ifndef KVFERRY_BASE_PARAMS_H
#define KVFERRY_BASE_PARAMS_H

#include "kvferry.h"

// Copies element `index` of the caller's array into ours. Fields that an older caller lacks become
// zero; fields that only a newer caller knows must be zero.
kvf_status params_read(void *ours, size_t our_size, const void *theirs, size_t index,
                       const char *what);

#define PARAMS_READ(ours, theirs) params_read((ours), sizeof *(ours), (theirs), 0, #theirs)

// KVF_UNSUPPORTED for any bit of `flags` that `known` lacks.
kvf_status params_check_flags(uint32_t flags, uint32_t known);

// Zeroes a structure that we are to fill, but for its `size`.
kvf_status params_clear(void *theirs, const char *what);

// Fills as much of the caller's structure as both sides know, leaving its `size` alone.
void params_write(void *theirs, const void *ours, size_t our_size);

#endif
