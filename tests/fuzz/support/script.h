// An input that is a list of steps, and the sound messages from which seeds make them. Steps are
// parted by a mark and carry no length, so that one may grow without spoiling the rest.
#ifndef KVFERRY_TESTS_FUZZ_SUPPORT_SCRIPT_H
#define KVFERRY_TESTS_FUZZ_SUPPORT_SCRIPT_H

#include "kvstore/protocol.h"
#include "tests/fuzz/fuzz.h"

// A step begins with this. The rest is its body.
struct cue {
    uint8_t action; // the target's to define
    uint8_t type;
    uint8_t id;
    uint8_t status;
};

// False once the script has run out.
bool take_step(struct input *script, struct cue *cue, struct input *body);

// Append the body after it.
void add_cue(struct buffer *script, unsigned action, uint8_t type, uint8_t id);

// Chunks form one chain, whose root is number 0. Each has a full and a sliding group.
enum {
    SAMPLE_CHUNK_TOKENS = 16,
    SAMPLE_GROUPS = 2,
    SAMPLE_HEADS = 2,
    SAMPLE_LAYERS = 2,
};

extern const struct namespace_shape sample_shape;
extern const struct origin sample_origin;
kvf_digest sample_key(uint8_t chunk);
struct shard_run sample_run(uint8_t chunk, uint16_t group);

// These append bodies about the chunks from 1 to `count`, or about one.
void append_lookup(struct buffer *script, uint8_t count);
void append_reserve(struct buffer *script, uint8_t chunk, uint64_t shard_bytes);
void append_fetch(struct buffer *script, uint8_t count);
void append_handoff(struct buffer *script, uint8_t count, const char *node);
void append_prefetch(struct buffer *script, uint8_t count);
void append_runs(struct buffer *script, uint8_t count);
void append_keys(struct buffer *script, uint8_t count);

#define APPEND(script, type, ...) buffer_append(script, &(type){__VA_ARGS__}, sizeof(type))

#endif
