// One rank's pages, as the store's client knows them.
#ifndef KVFERRY_ENGINE_TIERS_PAGES_H
#define KVFERRY_ENGINE_TIERS_PAGES_H

#include "engine/model/pass.h"
#include "engine/scheduler/costs.h"

struct tiers_params {
    const char *socket_path;
    const char *const *store_flags; // NULL unless this rank embeds the store
    const char *name;
    const char *config_json;
    kvf_digest fingerprint;
    uint32_t timeout_ms; // of a transfer
    uint32_t handoff_timeout_ms;
    const struct costs *costs; // which the engine's thread keeps up to date
    bool always_loads;
};

struct rank_pages {
    kvf_client *client;
    kvf_namespace *space;
    kvf_pages *pages;
    kvf_pages *slabs; // every layer in the same memory; NULL if nothing is ever streamed
    uint32_t table_count;
    uint32_t timeout_ms;
    bool saves; // false if an earlier rank has the same heads
};

// A load or a save, the same on every rank.
struct move {
    bool is_load;
    bool is_by_layer;
    bool waits_for_room;
    uint32_t first_token;
    uint32_t end_token;
    uint32_t stored_tokens;
};

// A sequence's, each of `count` entries.
struct block_tables {
    const int32_t *blocks;
    size_t stride;
    uint32_t count;
};

// Close it whatever is returned.
kvf_status rank_pages_open(struct rank_pages *own, const struct tiers_params *params,
                           const struct model *model);
void rank_pages_close(struct rank_pages *own);

// Makes the prompt if it is NULL, and appends the tokens that it lacks.
kvf_status rank_pages_extend(const struct rank_pages *own, kvf_prompt **prompt, const char *salt,
                             const uint32_t *tokens, uint32_t token_count);
kvf_status rank_pages_move(const struct rank_pages *own, struct move move, kvf_prompt *prompt,
                           struct block_tables tables, kvf_op **op);

#endif
