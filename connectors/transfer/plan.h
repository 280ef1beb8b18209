// What a transfer is to move, worked out and checked when it is submitted. Immutable after that,
// but for the keys, which are filled in while the first steps move.
#ifndef KVFERRY_CONNECTORS_TRANSFER_PLAN_H
#define KVFERRY_CONNECTORS_TRANSFER_PLAN_H

#include "base/buffer.h"
#include "connectors/transfer/pages.h"

// The layers of a group that the transfer takes, and the tables that address them.
struct planned_group {
    uint16_t first_layer; // counted within the group
    uint16_t layer_count;
    uint64_t tables; // a bit for each
};

// The layers that one group of one chunk has in a *band* of the model's. A transfer is one band
// unless it goes by layer. Runs come in order of band, and then of chunk.
struct planned_run {
    uint32_t chunk; // counted from the start of the prompt
    uint16_t band;  // its first layer in the namespace
    uint16_t group;
    uint16_t first_layer; // counted within the group
    uint16_t layer_count;
};

struct plan {
    enum kv_direction direction;
    const kvf_pages *pages;
    kvf_namespace *space; // the prompt's
    struct origin origin;
    uint32_t first_token;
    uint32_t end_token;
    uint32_t stored_end; // where the last chunk ends
    uint32_t first_chunk;
    uint32_t first_layer; // in the namespace, of those that the pages have
    uint32_t end_layer;
    struct planned_group groups[MAX_GROUPS];
    bool has_full_layers; // so that a chunk is of use only with those before it
    bool is_repeated;
    struct buffer keys;    // the parent of the first chunk, then each chunk's
    struct buffer anchors; // a uint16_t for each of them
    uint32_t key_count;    // how many of them are filled in; for the submitting thread alone
    struct buffer runs;
    struct buffer blocks;             // the part of each table that the transfer uses
    size_t table_offsets[MAX_TABLES]; // where those parts begin
    kvf_digest superseded;            // a tail that `superseding_chunk` replaces, or zeros
    uint32_t superseding_chunk;
};

// It leaves the keys to plan_fill_keys. Free the plan whatever is returned.
kvf_status plan_make(struct plan *plan, enum kv_direction direction, const kvf_pages *pages,
                     const kvf_transfer_params *params);
void plan_free(struct plan *plan);

// Cuts the plan into bands of this many layers.
kvf_status plan_cut_bands(struct plan *plan, uint32_t band_layers);

// Hashes the prompt as far as that chunk. It neither moves nor changes the keys before, so other
// threads may be reading those.
kvf_status plan_fill_keys(struct plan *plan, kvf_prompt *prompt, uint32_t last_chunk);

// The key before it is its parent's.
const kvf_digest *plan_key(const struct plan *plan, uint32_t chunk);
uint16_t plan_anchor(const struct plan *plan, uint32_t chunk);

// How many tokens the stored chunk has.
uint32_t plan_chunk_tokens(const struct plan *plan, uint32_t chunk);

// How many entries its cells have in that group: a state layer has one.
uint32_t plan_cell_entries(const struct plan *plan, struct planned_run run);

// The bytes of a cell's entries, before padding.
uint32_t plan_cell_bytes(const struct plan *plan, struct planned_run run, uint32_t layer);

// The size of a raw shard with the run's layers.
uint64_t plan_shard_bytes(const struct plan *plan, struct planned_run run);

// The slot of each entry of a chunk's cells, by that table.
void plan_list_slots(const struct plan *plan, struct planned_run run, uint32_t table,
                     int32_t *slots);

#endif
