// What we ask the hub about a model. Commits and hashes that come back are fit to be file names.
#ifndef KVFERRY_ENGINE_CHECKPOINT_HUB_API_H
#define KVFERRY_ENGINE_CHECKPOINT_HUB_API_H

#include <jansson.h>

#include "engine/checkpoint/hub_cache.h"
#include "engine/checkpoint/hub_http.h"

struct hub_listing {
    struct hub_commit commit;
    json_t *names; // an object with a key for each file; the caller's to release
};

struct hub_file {
    const char *name;
    char hash[SHA256_DIGITS + 1]; // the SHA-256 of a large file, or git's SHA-1 of a small one
    uint64_t size_bytes;
};

// With a `hurry_ms` other than 0 it tries once, for no longer than that.
kvf_status hub_list(struct hub_http *http, const char *revision, uint64_t hurry_ms,
                    struct hub_listing *listing);

// Fills in the rest of a file that has its name.
kvf_status hub_describe(struct hub_http *http, const struct hub_commit *commit,
                        struct hub_file *file);

// One try at a file's bytes from `offset` on.
kvf_status hub_read(struct hub_http *http, const struct hub_commit *commit, const char *name,
                    uint64_t offset, hub_sink sink, void *context);

#endif
