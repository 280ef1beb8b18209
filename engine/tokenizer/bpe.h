// Byte-pair encoding: a word starts as characters, and neighbours merge in a learned order.
#ifndef KVFERRY_ENGINE_TOKENIZER_BPE_H
#define KVFERRY_ENGINE_TOKENIZER_BPE_H

#include <stdatomic.h>

#include "engine/tokenizer/vocabulary.h"

// What SentencePiece writes for a space: U+2581.
#define SPACE_MARK "\xe2\x96\x81"

enum {
    TABLED_CHARACTERS = 0x180 // takes in the byte-level alphabet
};

struct merge {
    uint32_t left;
    uint32_t right;
    uint32_t rank; // from 1; 0 in a free slot
    uint32_t token;
};

struct bpe {
    struct vocabulary vocabulary;
    struct merge *merges; // by the hash of their pair, with linear probing
    size_t merge_mask;
    uint32_t character_tokens[TABLED_CHARACTERS]; // NO_TOKEN where there is none, as below
    uint32_t byte_tokens[UINT8_MAX + 1];          // <0x00> to <0xFF>, with byte_fallback
    uint32_t unknown;
    bool fuses_unknown;
    bool ignores_merges; // a word that is a token is that token

    bool has_space_mark;
    bool merges_before_space[UINT8_MAX + 1]; // some merge joins this byte to a SPACE_MARK after it

    // By id: the token's spelling has been seen to merge into it, so need not be merged again.
    // Any thread may set one. Nothing else hangs on it, so the order does not matter.
    atomic_bool *is_reached;
};

// Reads "model" into a zeroed structure. Free it whatever is returned.
kvf_status bpe_read(struct bpe *bpe, const struct description *description);
void bpe_free(struct bpe *bpe);

// The slot that holds a pair, or else the free one where it belongs.
static inline struct merge *bpe_merge_of(const struct bpe *bpe, uint32_t left, uint32_t right)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    for (size_t i = (((uint64_t)left << 24 ^ right) * golden_ratio) >> 32;; i++) {
        struct merge *merge = &bpe->merges[i & bpe->merge_mask];
        if (merge->rank == 0 || (merge->left == left && merge->right == right)) {
            return merge;
        }
    }
}

// One thread's working memory. Starts as {0}.
struct bpe_scratch {
    struct buffer symbols;
    struct buffer queue;
};

// Appends the ids of a word, in O(n log n) however long it is.
kvf_status bpe_encode(const struct bpe *bpe, struct span word, struct bpe_scratch *scratch,
                      struct buffer *tokens);
void bpe_scratch_free(struct bpe_scratch *scratch);

#endif
