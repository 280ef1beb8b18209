// The variables that huggingface_hub reads, with the meanings that it gives them.
#ifndef KVFERRY_ENGINE_CHECKPOINT_HUB_SETTINGS_H
#define KVFERRY_ENGINE_CHECKPOINT_HUB_SETTINGS_H

#include "base/files.h"

enum {
    HUB_TOKEN_BYTES = 4096
};

struct hub_settings {
    struct path cache;
    struct path endpoint;        // with no slash at its end
    char token[HUB_TOKEN_BYTES]; // "" if there is none
    const char *authority_file;  // these two are NULL for the system's certificates
    const char *authority_folder;
    uint64_t metadata_timeout_s; // for a whole request
    uint64_t stall_timeout_s;    // for a download that brings nothing
    bool is_offline;
    bool allows_bar;
};

kvf_status hub_settings_read(struct hub_settings *settings);

#endif
