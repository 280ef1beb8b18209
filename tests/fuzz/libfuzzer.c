// libFuzzer's entry points, for the target that KVFERRY_FUZZ_TARGET names.
#include <stdlib.h>

#include "tests/fuzz/json_mutator.h"

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t capacity);

static const struct fuzz_target *target;

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    const char *name = getenv("KVFERRY_FUZZ_TARGET");
    target = fuzz_begin(name ? name : "");
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    target->run((struct input){bytes, size});
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed)
{
    bool keeps_form = target->takes_json && seed % 3 != 0;
    size_t new_size = keeps_form ? mutate_json_part(bytes, size, capacity, seed) : 0;
    return new_size > 0 ? new_size : LLVMFuzzerMutate(bytes, size, capacity);
}
