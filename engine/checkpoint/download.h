// Brings files from the hub into a snapshot: resumed, retried, and checked against their hashes.
#ifndef KVFERRY_ENGINE_CHECKPOINT_DOWNLOAD_H
#define KVFERRY_ENGINE_CHECKPOINT_DOWNLOAD_H

#include "engine/checkpoint/hub_api.h"

// `names` is an object whose keys are the files. Those that the snapshot has cost nothing.
// `what` stands for them in messages.
kvf_status download_files(struct hub_http *http, const struct hub_cache *cache,
                          const struct hub_commit *commit, json_t *names, const char *what);

#endif
