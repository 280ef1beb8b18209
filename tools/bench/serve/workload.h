// The prompts. The same seed gives the same ones, whatever order the answers come in.
#ifndef KVFERRY_TOOLS_BENCH_SERVE_WORKLOAD_H
#define KVFERRY_TOOLS_BENCH_SERVE_WORKLOAD_H

#include <jansson.h>

#include "base/buffer.h"
#include "kvferry.h"

// A document is a conversation that forgets each question and answer.
struct workload {
    bool has_documents;
    uint64_t conversation_count;
    uint64_t turn_count;
    uint64_t context_tokens; // in text, a word stands for a token
    uint64_t input_tokens;
    uint64_t output_tokens;
    uint64_t seed;
    bool uses_token_ids;
    uint64_t vocabulary_size;
    bool allows_eos;
};

struct conversation {
    uint64_t index;
    uint64_t turn; // from 0
    uint64_t drawn_tokens;
    // The inside of a JSON string or array. Encoding a long prompt for each request would hold
    // up the streams that are being timed.
    struct buffer prompt;
    size_t context_bytes; // of it
};

// Makes the first turn's prompt. Free `prompt` whatever is returned.
kvf_status conversation_start(struct conversation *conversation, const struct workload *workload,
                              uint64_t index);

// Moves on to the next turn. `answer` is encoded as `prompt` is.
void conversation_advance(struct conversation *conversation, const struct workload *workload,
                          const struct buffer *answer);

// Writes the present turn as the body of a request to /v1/completions.
kvf_status conversation_write_request(const struct conversation *conversation,
                                      const struct workload *workload, const char *model,
                                      struct buffer *body);

// These add to a prompt or an answer. `text` is a JSON string.
void prompt_add_id(struct buffer *prompt, uint64_t id);
void prompt_add_text(struct buffer *prompt, const json_t *text);

#endif
