// What a fuzz target is, and what it has to work with. libfuzzer.c and replay.c each drive them.
#ifndef KVFERRY_TESTS_FUZZ_FUZZ_H
#define KVFERRY_TESTS_FUZZ_FUZZ_H

#include "base/buffer.h"
#include "base/files.h"
#include "base/status.h"

// An input of several texts has this between them. UTF-8 never does.
enum {
    PART_SEPARATOR = 0xff
};

struct input {
    const uint8_t *bytes;
    size_t size;
};

struct fuzz_target {
    const char *name;

    // Aborts if the product misbehaves. True if the product took the whole input as sound.
    bool (*run)(struct input input);

    // Calls the seed_ functions: with inputs that reach deep, and with every finding.
    void (*sow)(void);
    bool takes_json; // in some of its parts
};

// It ends with NULL.
extern const struct fuzz_target *const fuzz_targets[];

// Finds the target, or exits, and gives the process its scratch folder.
const struct fuzz_target *fuzz_begin(const char *name);

// ---- For `run` ----

// These take from the front. An input that has run out gives zeros and empty parts.
void take_bytes(struct input *input, void *bytes, size_t size);
uint8_t take_byte(struct input *input);
struct input take_part(struct input *input);

// With a NUL behind it, in memory of just that size. Free it.
char *text_of(struct input input);

// Removed at exit.
const char *scratch_folder(void);
struct path scratch_path(const char *name);

// No bytes means no file.
void write_scratch_file(const char *name, struct input input);

// Whether the status is KVF_OK. Any other must come with a message. It forgets that message.
bool is_accepted(kvf_status status);

// ---- For `sow` ----

// What `run` must say of a seed, so that a seed which no longer reaches deep is noticed.
enum verdict {
    REFUSED,
    ACCEPTED,
    EITHER // it depends on how threads meet
};

// Where seeds go.
extern void (*seed_taker)(enum verdict verdict, struct input input);

// Frees the buffer.
void seed_buffer(enum verdict verdict, struct buffer *bytes);

// Appends `text` with ' as ", and ` as ', so that JSON can be read in C.
void append_quoted(struct buffer *bytes, const char *text);

// Each part is quoted in that way.
void seed_parts(enum verdict verdict, const char *const *parts);
#define SEED(verdict, ...) seed_parts(verdict, (const char *const[]){__VA_ARGS__, NULL})

#endif
