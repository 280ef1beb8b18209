// Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them into it.
#ifndef KVFERRY_ENGINE_CHECKPOINT_HUB_H
#define KVFERRY_ENGINE_CHECKPOINT_HUB_H

#include "base/files.h"

// Called with a folder that has config.json, before the weights are downloaded.
typedef kvf_status (*hub_check)(const char *folder);

// `model` is a folder or a hub id. `revision` is a branch, tag or commit; NULL is "main".
// A status other than KVF_OK from `check`, which may be NULL, ends the download.
kvf_status hub_resolve(const char *model, const char *revision, hub_check check,
                       struct path *folder);

#endif
