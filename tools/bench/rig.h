// What a suite measures: a store in a process of its own, a client, and shuffled pages.
#ifndef KVFERRY_TOOLS_BENCH_RIG_H
#define KVFERRY_TOOLS_BENCH_RIG_H

#include <sys/types.h>

#include "base/status.h"
#include "tools/bench/bench.h"

enum {
    RIG_BLOCK_TOKENS = 16,
    RIG_TIMEOUT_MS = 600 * 1000
};

struct rig_setup {
    uint32_t layer_count;
    uint32_t model_heads;
    uint32_t rank_heads;
    uint32_t row_bytes; // of K, and of V
    uint32_t chunk_tokens;
    uint32_t token_count;
    bool on_gpu;
    uint64_t ram_bytes;
    uint64_t disk_bytes;
};

// Each layer is (2, blocks, tokens, heads, dimension). Stores read one random half of the blocks,
// and loads write the other.
struct rig {
    struct bench *bench;
    struct rig_setup setup;
    struct path socket_path;
    struct path disk_path;
    pid_t store;
    kvf_client *client;
    kvf_namespace *space;
    kvf_pages *pages;
    uint8_t *memory;
    uint32_t *tokens;
    int32_t *stored_blocks;
    int32_t *loaded_blocks;
    uint32_t table_length;
    uint64_t page_bytes;
    uint64_t layer_bytes;
    uint64_t kv_bytes; // of all the tokens
};

// --size of KV in the shape of Llama-3.1-8B, of which this rank has `rank_heads`.
struct rig_setup llama_setup(const struct bench *bench, uint32_t rank_heads, bool on_gpu);

// Builds a rig, runs `measure` on it, and takes it down.
kvf_status rig_run(struct bench *bench, struct rig_setup setup,
                   kvf_status (*measure)(struct rig *rig));

// Returns once the store answers.
kvf_status rig_start_store(struct rig *rig);
kvf_status rig_stop_store(struct rig *rig);

// Its memory again, as a rank with some of its heads has it. `block_tokens` divides the rig's.
kvf_status rig_register(const struct rig *rig, uint32_t first_head, uint32_t head_count,
                        uint32_t block_tokens, kvf_pages **pages);

// Prompts of different numbers share no key.
kvf_status rig_prompt(const struct rig *rig, uint64_t number, uint32_t token_count,
                      kvf_prompt **prompt);

// The time runs from the call to the end of the operation, hashing included. `seconds` may be NULL.
kvf_status rig_store(const struct rig *rig, uint64_t prompt_number, uint32_t token_count,
                     double *seconds);
kvf_status rig_load(const struct rig *rig, uint64_t prompt_number, uint32_t token_count,
                    double *seconds);

kvf_status rig_load_by_layer(const struct rig *rig, uint64_t prompt_number, double *seconds);

// Tiles the blocks that are stored with the cells of --kv.
kvf_status rig_fill_with_real_kv(const struct rig *rig);

// Fails unless the loaded blocks equal the stored ones.
kvf_status rig_verify(const struct rig *rig);
uint8_t *rig_page(const struct rig *rig, uint32_t layer, uint32_t part, int32_t block);

// Turns the result of a gpu_tools call into one with a message.
kvf_status gpu_result(const struct rig *rig, kvf_status status);

#endif
