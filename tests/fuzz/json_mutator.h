// Most changes to the bytes of JSON get no further than jansson. These leave it well formed.
#ifndef KVFERRY_TESTS_FUZZ_JSON_MUTATOR_H
#define KVFERRY_TESTS_FUZZ_JSON_MUTATOR_H

#include "tests/fuzz/fuzz.h"

// Removes, repeats or replaces one value in one part of the input. Returns the new size, or 0 if
// it has changed nothing.
size_t mutate_json_part(uint8_t *bytes, size_t size, size_t capacity, unsigned seed);

#endif
