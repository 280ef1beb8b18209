// `kv_transfer_params`, by which vLLM's proxies have one engine prefill for another.
#ifndef KVFERRY_ENGINE_API_HANDOFF_JSON_H
#define KVFERRY_ENGINE_API_HANDOFF_JSON_H

#include "engine/api/fields.h"
#include "engine/engine.h"

#define HANDOFF_FIELD "kv_transfer_params"

// `params` may be NULL. Members that are for other connectors are passed over. After a problem the
// role is HANDOFF_NONE.
void handoff_read(json_t *params, struct handoff *handoff, struct problem *problem);

// What asks an engine for this hand-off. NULL for lack of memory.
json_t *handoff_to_json(const struct handoff *handoff);

uint64_t handoff_new_id(void);

#endif
