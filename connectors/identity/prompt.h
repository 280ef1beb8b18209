// A prompt's tokens and the chain of keys over them. docs/formats.md gives the hashes.
#ifndef KVFERRY_CONNECTORS_IDENTITY_PROMPT_H
#define KVFERRY_CONNECTORS_IDENTITY_PROMPT_H

#include "base/buffer.h"
#include "connectors/identity/namespace.h"

struct kvf_prompt {
    kvf_namespace *space;
    struct origin origin;
    struct buffer tokens;
    struct buffer extras; // in order of position
    struct buffer keys;   // the root, then the full chunks that have been hashed so far
    bool is_foreign;      // it has no tokens, and `keys` come from the caller's own
    uint32_t tail_end;    // of the last tail that it matched, loaded or stored; or 0
};

// The root and the keys of the first `chunk_count` full chunks; valid until the prompt is next
// used. NULL for lack of memory.
const kvf_digest *prompt_chain(kvf_prompt *prompt, uint32_t chunk_count);

// KVF_INVALID unless a chunk of this prompt can end at `end_token`.
kvf_status prompt_check_end(const kvf_prompt *prompt, uint32_t end_token);

// The anchor of the chunk that ends at `end_token`, whose key has been made. It comes from the key
// of chunk 1, 4, 16, 64 and so on, whichever is the last that is full; else, and for foreign keys,
// from the root. A chain thus has few anchors, and chains that part soon have different ones.
uint16_t prompt_anchor(const kvf_prompt *prompt, uint32_t end_token);

// Appends the keys of the chunks up to `end_token`, which is above 0.
kvf_status prompt_list_keys(kvf_prompt *prompt, uint32_t end_token, struct buffer *keys);

// Notes that a chunk ends at `end_token`: if that is a tail, a later store may supersede it.
void prompt_note_end(kvf_prompt *prompt, uint32_t end_token);

#endif
