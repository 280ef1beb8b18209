// Streams a long sequence's far keys from the store through one rank's slabs, a step at a time.
//
// Only the thread that runs the steps uses it. Loads run as many slabs ahead as the ring has, and
// each waits on the device's stream for the attention that reads its slab's last content.
#ifndef KVFERRY_ENGINE_TIERS_STREAM_H
#define KVFERRY_ENGINE_TIERS_STREAM_H

#include "engine/tiers/pages.h"

struct stream {
    const struct rank_pages *own;
    const struct model *model;
    uint64_t complained_ns;

    // Of the step that is running.
    kvf_prompt *prompt;
    int32_t *table;
    uint32_t far_count;
    uint32_t next_layer; // of the next load
    uint32_t next_token;
    uint32_t released_count;
    kvf_op *ops[SLAB_COUNT];
    kvf_status status;
};

// Starts the first loads. The result's `end` must be called.
struct far_keys stream_begin(struct stream *stream, const char *salt, const uint32_t *tokens,
                             uint32_t far_count);

#endif
