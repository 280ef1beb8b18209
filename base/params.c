#include "base/params.h"

#include <string.h>

#include "base/status.h"

// Far above any real structure: a larger size was never set.
enum {
    MAX_PARAMS_BYTES = 4096
};

static kvf_status check_size(const void *theirs, const char *what)
{
    if (!theirs) {
        return FAIL(KVF_INVALID, "%s is NULL", what);
    }
    size_t size = *(const size_t *)theirs;
    if (size < sizeof size || size > MAX_PARAMS_BYTES) {
        return FAIL(KVF_INVALID, "the size field of %s is %zu: set it to the structure's sizeof",
                    what, size);
    }
    return KVF_OK;
}

kvf_status params_read(void *ours, size_t our_size, const void *theirs, size_t index,
                       const char *what)
{
    memset(ours, 0, our_size);
    TRY(check_size(theirs, what));
    size_t size = *(const size_t *)theirs;
    const unsigned char *bytes = (const unsigned char *)theirs + index * size;
    for (size_t i = our_size; i < size; i++) {
        if (bytes[i] != 0) {
            return FAIL(KVF_UNSUPPORTED, "%s sets a field that libkvferry %s does not know", what,
                        kvf_version());
        }
    }
    memcpy(ours, bytes, MIN(size, our_size));
    return KVF_OK;
}

kvf_status params_check_flags(uint32_t flags, uint32_t known)
{
    if (flags & ~known) {
        return FAIL(KVF_UNSUPPORTED, "libkvferry %s does not know the flags %#x", kvf_version(),
                    flags & ~known);
    }
    return KVF_OK;
}

kvf_status params_clear(void *theirs, const char *what)
{
    TRY(check_size(theirs, what));
    memset((char *)theirs + sizeof(size_t), 0, *(const size_t *)theirs - sizeof(size_t));
    return KVF_OK;
}

void params_write(void *theirs, const void *ours, size_t our_size)
{
    size_t size = MIN(*(const size_t *)theirs, our_size);
    if (size > sizeof size) {
        memcpy((char *)theirs + sizeof size, (const char *)ours + sizeof size, size - sizeof size);
    }
}
