// Starts and stops an engine.
#ifndef KVFERRY_ENGINE_SETUP_H
#define KVFERRY_ENGINE_SETUP_H

#include "engine/engine.h"

enum device_choice {
    DEVICE_AUTO,
    DEVICE_CPU,
    DEVICE_CUDA,
};

// A count of 0 is chosen to suit the model and the device.
struct engine_params {
    const char *folder;
    const char *name;
    bool seeds_weights; // in place of reading them
    enum device_choice device;
    const enum dtype *dtype; // NULL: the checkpoint's
    bool has_fp8_kv;
    uint32_t rank_count; // required
    uint32_t rank_timeout_ms;
    bool shares_gpus;
    uint32_t thread_count; // over all ranks
    uint32_t block_tokens; // required
    uint32_t block_count;
    uint32_t max_model_len;
    uint32_t max_sequences; // required
    uint32_t max_rows;
    uint32_t max_drafts; // 0 is none
    uint32_t steps_in_flight;
    bool ignores_priority;

    const char *socket_path;        // NULL for no store
    const char *const *store_flags; // NULL unless the store is embedded
    uint32_t store_timeout_ms;
    bool always_loads;
    uint32_t handoff_timeout_ms;
    uint32_t max_recomputes; // required
};

// Fails as engine_open would for this folder's config.json.
kvf_status engine_check_folder(const char *folder);

// With several ranks it forks, so the process must have no other thread yet.
kvf_status engine_open(const struct engine_params *params, struct engine **engine);

// The owner has taken the last event of every job. KV on its way to the store gets there first.
void engine_close(struct engine *engine);

#endif
