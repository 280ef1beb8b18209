// The OpenAI-compatible server in front of an engine.
#ifndef KVFERRY_ENGINE_API_API_H
#define KVFERRY_ENGINE_API_API_H

#include "engine/engine.h"
#include "engine/template/chat.h"
#include "engine/tokenizer/tokenizer.h"

// All of it outlives the server.
struct api_params {
    const char *address; // as http_open takes it
    const char *model_name;
    const char *api_key; // or NULL
    uint64_t max_body_bytes;
    uint32_t max_waiting; // jobs
    uint32_t drain_timeout_ms;
    struct engine *engine;
    const struct tokenizer *tokenizer; // NULL: prompts are token ids, and answers have no text
    const struct chat_template *chat;  // or NULL
};

// Logs "serving NAME on http://HOST:PORT", and serves on this thread, as the engine's owner. After
// SIGTERM or SIGINT it refuses new requests and lets the others finish; the drain timeout, or a
// second signal, aborts them. When it returns, no job is left. It fails if the engine does.
kvf_status api_serve(const struct api_params *params);

#endif
