// KV whose every byte is a function of (namespace, prefix, layer, head, token), in shuffled pages
// with poison all around. After a load, the whole of a rank's memory is compared.
//
// What the make_ functions return is freed when the test ends.
#ifndef KVFERRY_TESTS_SUPPORT_ORACLE_H
#define KVFERRY_TESTS_SUPPORT_ORACLE_H

#include "tests/support/harness.h"
#include "tests/support/mix_bits.h"

enum {
    MAX_TEST_LAYERS = 12,
    TEST_TABLES = KVF_ATTENTION_STATE + 1, // one for each kind of attention
};

struct test_layer {
    kvf_attention attention;
    uint32_t window_tokens;
    uint32_t head_count;
    uint32_t part_bytes[KVF_MAX_PARTS];
};

struct model {
    uint32_t chunk_tokens;
    uint32_t layer_count;
    struct test_layer layers[MAX_TEST_LAYERS];
    const char *dtype;
    const char *opaque_layout;
    uint32_t opaque_block_tokens;
    uint8_t weights; // models that differ in this have other fingerprints and other KV
    bool shrinks;    // its KV is not random bytes, and so compresses
    kvf_namespace *space;
};

// Fields left zero get defaults. A layer with no heads repeats the one before it.
struct model *make_model(struct model description);

// 4 layers of 2 heads, in chunks of 16 tokens: a shard is 12 KiB and a chunk SMALL_CHUNK_BYTES.
struct model *make_small_model(void);
enum {
    SMALL_CHUNK_TOKENS = 16,
    SMALL_CHUNK_BYTES = 24 << 10
};

struct text {
    uint32_t length;
    uint32_t topic;         // texts of one topic are prefixes of each other
    uint32_t shared_tokens; // and all texts agree in this many first tokens
    const char *tenant;
    const char *salt;
    kvf_prompt *prompt;
    uint64_t *prefix_hashes;
};

struct text *make_text(const struct model *model, struct text description);

struct layout {
    // From the outermost in: Layer, Part (K or V), Block, N for token, Head. Default "LPBNH".
    const char *axes;
    uint32_t block_tokens; // default 4
    uint32_t page_padding_bytes;
    uint32_t misalignment_bytes;
    uint32_t rank;
    uint32_t rank_count;
    uint32_t first_layer;
    uint32_t layer_count; // default: all
    uint32_t max_tokens;
    bool on_host;       // even when the tests run on a GPU
    kvf_client *client; // default: world.client
};

struct rank {
    const struct model *model;
    struct layout layout;
    kvf_layer_pages layers[MAX_TEST_LAYERS];
    int32_t *blocks[TEST_TABLES];
    kvf_block_table tables[TEST_TABLES];
    size_t size_bytes;
    uint8_t *memory;
    uint8_t *image; // what the memory should hold, on the host
    kvf_pages *pages;
};

struct rank *make_rank(const struct model *model, struct layout layout);

// Sets the image to poison, but for the text's KV in the transfer's tokens and layers.
void rank_imagine(struct rank *rank, const struct text *text, const kvf_transfer_params *range);
bool rank_matches_image(const struct rank *rank);

// The caller frees it.
uint8_t *rank_snapshot(const struct rank *rank);
void rank_poison(struct rank *rank);
void rank_fill(struct rank *rank, const struct text *text);

// Whether the memory has the text's first tokens, and poison elsewhere.
bool rank_holds(struct rank *rank, const struct text *text, uint32_t end_token);

// As an engine does with the blocks that lie behind a window.
void rank_drop_sliding_blocks(struct rank *rank, uint32_t end_token);

// For the whole text.
kvf_transfer_params transfer_of(const struct rank *rank, const struct text *text);

// Submit and wait.
kvf_status run_store(struct rank *rank, kvf_transfer_params params);
kvf_status run_load(struct rank *rank, kvf_transfer_params params);

// Fills the pages and stores them, waiting for room.
void store_text(struct rank *rank, const struct text *text);

kvf_match look_up(kvf_client *client, const struct text *text);

// How many tokens a lookup finds.
uint32_t held_tokens(const struct text *text);

// Poisons the pages and loads all of the text. If that succeeds, the bytes must be right.
kvf_status load_text(struct rank *rank, const struct text *text);

// Loads what a lookup finds, which must succeed and be right. Returns how many tokens that was.
uint32_t restore_text(struct rank *rank, const struct text *text);

#endif
