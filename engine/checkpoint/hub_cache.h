// One model's part of the cache that we share with huggingface_hub:
//
//   models--OWNER--NAME/blobs/HASH               a file's content
//                       snapshots/COMMIT/FILE    a link to its blob
//                       .no_exist/COMMIT/FILE    says that the commit has no such file
//                       trees/COMMIT.json        all of a commit's files; we only read it
//                       refs/REVISION            the commit that a branch or tag stood at
//   .locks/models--OWNER--NAME/HASH.lock         held while a blob is written
#ifndef KVFERRY_ENGINE_CHECKPOINT_HUB_CACHE_H
#define KVFERRY_ENGINE_CHECKPOINT_HUB_CACHE_H

#include "base/files.h"

enum {
    SHA1_DIGITS = 40,
    SHA256_DIGITS = 64,
};

struct hub_cache {
    struct path folder;
    struct path locks;
};

struct hub_commit {
    char text[SHA1_DIGITS + 1];
};

bool is_hex(const char *text, size_t digit_count);
bool hub_commit_parse(const char *text, struct hub_commit *commit);
bool hub_is_model_id(const char *text);

// Whether a file's name or a revision stays below the folder that it is put in. Every name that
// is passed to the functions below must have passed this.
bool hub_is_safe_name(const char *name);

struct hub_cache hub_cache_of(const char *root, const char *model);
struct path hub_cache_snapshot(const struct hub_cache *cache, const struct hub_commit *commit);
struct path hub_cache_blob(const struct hub_cache *cache, const char *hash);

bool hub_cache_has(const struct hub_cache *cache, const struct hub_commit *commit,
                   const char *name);
bool hub_cache_knows_absent(const struct hub_cache *cache, const struct hub_commit *commit,
                            const char *name);
bool hub_cache_read_ref(const struct hub_cache *cache, const char *revision,
                        struct hub_commit *commit);

// A model can be served without these two, so a read-only cache is no error.
void hub_cache_note_absent(const struct hub_cache *cache, const struct hub_commit *commit,
                           const char *name);
void hub_cache_write_ref(const struct hub_cache *cache, const char *revision,
                         const struct hub_commit *commit);

// Makes the folders for blobs and locks.
kvf_status hub_cache_prepare(const struct hub_cache *cache);

// Waits for whoever else is writing the blob. Closing `fd` lets go.
kvf_status hub_cache_lock(const struct hub_cache *cache, const char *hash, int *fd);
kvf_status hub_cache_link(const struct hub_cache *cache, const struct hub_commit *commit,
                          const char *name, const char *hash);

// The error for a write to the cache that failed with `error_number`.
kvf_status hub_cache_write_failed(const char *path, int error_number);

#endif
