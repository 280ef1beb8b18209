// The engine as its server sees it: jobs of token ids go in, and events come out.
//
// It runs on a thread of its own. One other thread, the owner, makes all of these calls.
#ifndef KVFERRY_ENGINE_ENGINE_H
#define KVFERRY_ENGINE_ENGINE_H

#include "base/buffer.h"
#include "kernels/model/ops.h"

struct token_bias {
    uint32_t token;
    float bias;
};

struct sampling {
    uint64_t seed;
    float temperature;        // 0 is greedy
    float top_p;              // 1 keeps all
    float min_p;              // 0 keeps all
    uint32_t top_k;           // 0 keeps all
    float presence_penalty;   // of generated tokens; 0 is none
    float frequency_penalty;  // likewise
    float repetition_penalty; // of the prompt's tokens too; 1 is none
    bool wants_logprobs;
    uint32_t top_count; // at most MAX_TOP_LOGPROBS
};

struct engine_facts {
    uint32_t vocabulary_size;
    uint32_t max_model_len;
    struct sampling defaults; // the checkpoint's generation_config.json, or else neutral at 1.0
    bool has_store;

    // If `find_room` is not NULL, a job may be longer than the pool, as far as the store has room
    // for all of it. That gives the bytes which one job may take, or 0 if no store answers. Any
    // thread may ask, and may have to wait.
    uint32_t resident_tokens;
    uint64_t token_bytes;
    uint64_t (*find_room)(void *context, uint64_t prompt_bytes);
    void *context;
};

enum handoff_role {
    HANDOFF_NONE,
    HANDOFF_GIVE, // another engine will decode this prompt
    HANDOFF_TAKE, // another engine has prefilled it, or is about to
};

// See kvf_handoff_params.
struct handoff {
    enum handoff_role role;
    uint64_t id; // a take has 0 if there is no lease to take
    bool is_early;
    bool cannot_wait;
    char node[KVF_NODE_BYTES];
};

// One answer to one prompt. The engine copies all of it. The owner has checked that every token is
// in the vocabulary, and that token_count + max_tokens is at most max_model_len.
struct job_params {
    const uint32_t *tokens;
    uint32_t token_count; // at least 1
    uint32_t max_tokens;  // at least 1
    uint32_t min_tokens;  // no stop token is drawn before this many
    struct sampling sampling;
    const struct token_bias *biases;
    uint32_t bias_count;
    const uint32_t *stop_tokens; // besides the model's end-of-sequence tokens
    uint32_t stop_token_count;
    bool ignores_eos;
    int32_t priority;       // lower goes first
    const char *cache_salt; // or NULL
    struct handoff handoff; // only with a store
    void *owner;            // comes back in its events
};

enum finish {
    FINISH_NONE,
    FINISH_STOP, // the event's token is a stop token
    FINISH_LENGTH,
    FINISH_ABORT, // no token
    FINISH_ERROR, // no token: the job lacked memory, or the engine has failed
    FINISH_LOST,  // no token: it is longer than the pool, and the store keeps failing it
};

// Where the KV of a prompt's tokens came from, if it was not computed.
struct cached_tokens {
    uint32_t device;
    uint32_t ram;
    uint32_t disk;
    uint32_t peer;
};

// A job's events come in order, and exactly one of them, the last, has a finish.
struct engine_event {
    void *owner;
    enum finish finish;
    struct drawn drawn;
    struct cached_tokens cached;
    bool is_given; // of a job that gives: it has a lease, or its taker needs none
};

struct engine;
struct job;

const struct engine_facts *engine_facts(const struct engine *engine);

// The job may be named until its last event has been taken. Fails only for lack of memory.
kvf_status engine_submit(struct engine *engine, const struct job_params *params, struct job **job);

// Ends a job soon. Tokens may still come, and its finish may be any. Its KV is kept.
void engine_abort(struct engine *engine, struct job *job);

// Ends the lease of a hand-off that no job will take.
void engine_decline(struct engine *engine, const struct handoff *handoff);

// The name of the store's node, once a job has had a lease.
void engine_name_node(struct engine *engine, char node[KVF_NODE_BYTES]);

// Readable while there may be events: call engine_next_event until it returns false.
int engine_event_fd(const struct engine *engine);
bool engine_next_event(struct engine *engine, struct engine_event *event);

// The jobs that have been submitted and have no place among the running ones yet.
uint32_t engine_waiting_count(struct engine *engine);

// Why the engine can serve no more, or NULL. Its jobs then all end with FINISH_ERROR.
const char *engine_failure(struct engine *engine);

// Appends the scheduler's and the cache's metrics in Prometheus's text format.
void engine_metrics(struct engine *engine, struct buffer *out);

#endif
