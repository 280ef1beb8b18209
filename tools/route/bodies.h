// A client's body, rewritten for the replica that prefills and for the one that decodes.
#ifndef KVFERRY_TOOLS_ROUTE_BODIES_H
#define KVFERRY_TOOLS_ROUTE_BODIES_H

#include "engine/api/handoff_json.h"

// Starts as {0}. The prompt is written out once, so that the event loop has only to copy it.
struct bodies {
    struct buffer common; // a JSON object of the members that both get
    json_t *own;          // the client's values of the others
    bool is_batch;
};

// Takes members out of `request`. Any thread may call it. False says that the request is not
// one to split: it has a hand-off of its own, or memory was lacking.
bool bodies_prepare(struct bodies *bodies, json_t *request);
void bodies_free(struct bodies *bodies);

// Each replaces what `out` has, and leaves it failed for lack of memory.
void bodies_write_prefill(const struct bodies *bodies, uint64_t handoff_id, struct buffer *out);

// Takes over `handoff`, the kv_transfer_params to send.
void bodies_write_decode(const struct bodies *bodies, json_t *handoff, struct buffer *out);

#endif
