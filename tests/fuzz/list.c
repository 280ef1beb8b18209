// The build defines FUZZ_TARGETS from the names of the files in targets/.
#include "tests/fuzz/fuzz.h"

#define TARGET(name) extern const struct fuzz_target name##_target;
FUZZ_TARGETS
#undef TARGET

#define TARGET(name) &name##_target,
const struct fuzz_target *const fuzz_targets[] = {FUZZ_TARGETS NULL};
