// A scheduler with a toy device and toy tiers around it, all driven by one seed.
//
// A token's "KV" is a hash of the salt, of every token up to it, and of the table. The device
// checks each that it reads, and the tiers each that they save, so a wrong, early or reused block
// fails the test.
#ifndef KVFERRY_TESTS_SUPPORT_TOY_ENGINE_H
#define KVFERRY_TESTS_SUPPORT_TOY_ENGINE_H

#include "engine/scheduler/scheduler.h"

enum {
    TOY_BLOCK_TOKENS = 4,
    TOY_CHUNK_TOKENS = 8,
    TOY_VOCABULARY = 5,
    TOY_MAX_TOKENS = 96,
    TOY_MAX_TABLES = 4,
    TOY_MAX_BLOCKS = 256,
    TOY_MAX_JOBS = 48,
    TOY_STORE_PLACES = 1 << 14,
};

struct toy_job {
    struct sequence sequence;
    uint64_t salt_hash;
    uint32_t expected[TOY_MAX_TOKENS]; // the prompt, and the answer that it must get
    uint32_t expected_count;
    uint32_t seen_count; // of those
    enum finish finish;
    struct cached_tokens cached;
    uint32_t end_rank; // how many jobs ended before it
    bool is_forgotten;
    bool was_stored[TOY_MAX_TOKENS];
};

// A step or a save works on the blocks that its sequence had when it began.
struct toy_table {
    int32_t blocks[TOY_MAX_TABLES][TOY_MAX_TOKENS / TOY_BLOCK_TOKENS];
    uint32_t far_count;
};

struct toy_transfer {
    struct toy_job *job;
    uint32_t first_token;
    uint32_t end_token;
    bool is_restore;
    bool is_placed; // of a restore with gaps, whose tokens are then fixed
    struct toy_table table;
};

struct toy_step {
    struct schedule schedule;
    struct work works[TOY_MAX_JOBS];
    struct toy_table tables[TOY_MAX_JOBS];
    struct toy_transfer load; // of its overlapping sequence
    struct drawn drawn[TOY_MAX_TOKENS];
};

struct toy {
    // Set these before toy_open.
    struct scheduler_params params;
    struct cache_shape shape; // its tables; by default one, with full attention
    uint64_t seed;
    bool has_tiers;
    bool plans_ahead;
    uint32_t failure_percent; // of transfers
    bool purges;              // is why saves fail
    uint32_t overlap_percent; // the chance in a round that a step begins beside a load
    uint32_t loss_percent;    // of steps that stream
    uint32_t delay_percent;   // the chance that a transfer is still going after a round

    struct scheduler scheduler;
    struct toy_job jobs[TOY_MAX_JOBS];
    uint32_t job_count;
    uint32_t ended_count;
    struct toy_step steps[2];
    uint64_t launched_count;
    uint64_t completed_count;
    uint64_t ahead_count;  // of rows whose token was still being drawn
    uint64_t void_count;   // of steps whose load failed beneath them
    uint64_t back_count;   // of tokens loaded while those before were computed
    uint64_t loaded_count; // of tokens, in each table
    uint32_t most_used_blocks;
    uint64_t draw_count;
    uint64_t pages[TOY_MAX_BLOCKS * TOY_BLOCK_TOKENS];
    uint64_t store[TOY_STORE_PLACES];
    struct buffer transfers; // struct toy_transfer
};

void toy_open(struct toy *toy);

// Checks that every job was forgotten and every block is free.
void toy_close(struct toy *toy);
uint32_t toy_random(struct toy *toy, uint32_t below);

// Prompts of one `text` begin alike. Only the counts, salt, priority, stop tokens, sampling and
// hand-off of `params` are read. One that is taken comes in several restores, as transfers are
// delayed.
struct toy_job *toy_submit(struct toy *toy, uint32_t text, struct job_params params);

// Returns the step that it launched, which may have no work.
const struct schedule *toy_round(struct toy *toy);
void toy_run_until_idle(struct toy *toy);

#endif
