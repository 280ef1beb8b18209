#include <string.h>

#include "base/status.h"
#include "engine/tokenizer/bpe.h"

// A word is a linked list within an array. A merge keeps the left symbol's place.
struct symbol {
    uint32_t token;
    uint32_t previous; // UINT32_MAX for the first
    uint32_t next;     // the count for the last
    uint32_t rank;     // of the merge with the next, or 0
    uint32_t merged;   // what that would give
};

struct word {
    const struct bpe *bpe;
    struct symbol *symbols;
    uint32_t count;

    // A min-heap of rank << 32 | place. An entry is stale if its symbol's rank is now another.
    uint64_t *queue;
    size_t queued;
};

static uint32_t character_token(const struct bpe *bpe, const char *character)
{
    int32_t code = utf8_read(character);
    if (code < TABLED_CHARACTERS) {
        return bpe->character_tokens[code];
    }
    return vocabulary_find(&bpe->vocabulary, (struct span){character, utf8_size(*character)});
}

static void add_symbol(struct word *word, uint32_t token)
{
    uint32_t place = word->count++;
    word->symbols[place] =
        (struct symbol){.token = token, .previous = place - 1, .next = place + 1};
}

static bool add_as_bytes(struct word *word, const char *character)
{
    uint32_t count_before = word->count;
    for (size_t i = 0; i < utf8_size(*character); i++) {
        uint32_t token = word->bpe->byte_tokens[(uint8_t)character[i]];
        if (token == NO_TOKEN) {
            word->count = count_before;
            return false;
        }
        add_symbol(word, token);
    }
    return true;
}

// As in the package, an unknown character's token waits for the next known character, and without
// an unk_token the character is dropped.
static void add_characters(struct word *word, struct span text)
{
    const struct bpe *bpe = word->bpe;
    bool owes_unknown = false;
    for (size_t at = 0; at < text.size; at += utf8_size(text.text[at])) {
        uint32_t token = character_token(bpe, text.text + at);
        if (token == NO_TOKEN && add_as_bytes(word, text.text + at)) {
            continue;
        }
        if (owes_unknown && (token != NO_TOKEN || !bpe->fuses_unknown)) {
            add_symbol(word, bpe->unknown);
        }
        if (token != NO_TOKEN) {
            add_symbol(word, token);
        }
        owes_unknown = token == NO_TOKEN && bpe->unknown != NO_TOKEN;
    }
    if (owes_unknown) {
        add_symbol(word, bpe->unknown);
    }
}

static void queue_push(struct word *word, uint64_t entry)
{
    size_t hole = word->queued++;
    while (hole > 0 && word->queue[(hole - 1) / 2] > entry) {
        word->queue[hole] = word->queue[(hole - 1) / 2];
        hole = (hole - 1) / 2;
    }
    word->queue[hole] = entry;
}

static uint64_t queue_pop(struct word *word)
{
    uint64_t *queue = word->queue;
    uint64_t least = queue[0];
    uint64_t last = queue[--word->queued];
    size_t hole = 0;
    for (size_t child = 1; child < word->queued; child = 2 * hole + 1) {
        child += queue[child + 1] < queue[child]; // `last` still lies behind the heap
        if (queue[child] >= last) {
            break;
        }
        queue[hole] = queue[child];
        hole = child;
    }
    queue[hole] = last;
    return least;
}

static void offer_merge(struct word *word, uint32_t place)
{
    struct symbol *symbol = &word->symbols[place];
    symbol->rank = 0;
    if (symbol->next == word->count) {
        return;
    }
    const struct merge *merge =
        bpe_merge_of(word->bpe, symbol->token, word->symbols[symbol->next].token);
    if (merge->rank != 0) {
        symbol->rank = merge->rank;
        symbol->merged = merge->token;
        queue_push(word, (uint64_t)merge->rank << 32 | place);
    }
}

static void merge_symbols(struct word *word)
{
    for (uint32_t place = 0; place < word->count; place++) {
        offer_merge(word, place);
    }
    while (word->queued > 0) {
        uint64_t entry = queue_pop(word);
        uint32_t place = (uint32_t)entry;
        struct symbol *symbol = &word->symbols[place];
        if (symbol->rank != entry >> 32) {
            continue;
        }
        struct symbol *absorbed = &word->symbols[symbol->next];
        absorbed->rank = 0;
        symbol->token = symbol->merged;
        symbol->next = absorbed->next;
        if (symbol->next < word->count) {
            word->symbols[symbol->next].previous = place;
        }
        offer_merge(word, place);
        if (place > 0) {
            offer_merge(word, symbol->previous);
        }
    }
}

static kvf_status encode_part(const struct bpe *bpe, struct span text, struct bpe_scratch *scratch,
                              struct buffer *tokens)
{
    uint32_t whole = vocabulary_find(&bpe->vocabulary, text);
    if (whole != NO_TOKEN && atomic_load_explicit(&bpe->is_reached[whole], memory_order_relaxed)) {
        BUFFER_PUSH(tokens, whole);
        return KVF_OK;
    }
    if (text.size >= UINT32_MAX) {
        return FAIL(KVF_INVALID, "a word of %zu bytes is too long to tokenize", text.size);
    }
    buffer_clear(&scratch->symbols);
    buffer_clear(&scratch->queue);
    // There is at most a symbol a byte. Each may start a merge, and a merge adds one entry net.
    struct word word = {
        .bpe = bpe,
        .symbols = buffer_extend(&scratch->symbols, text.size * sizeof *word.symbols),
        .queue = buffer_extend(&scratch->queue, 2 * text.size * sizeof *word.queue),
    };
    if (!word.symbols || !word.queue) {
        return FAIL_NO_MEMORY();
    }
    add_characters(&word, text);
    merge_symbols(&word);
    for (uint32_t place = 0; place < word.count; place = word.symbols[place].next) {
        BUFFER_PUSH(tokens, word.symbols[place].token);
    }
    if (word.count > 0 && word.symbols[0].token == whole && word.symbols[0].next == word.count) {
        atomic_store_explicit(&bpe->is_reached[whole], true, memory_order_relaxed);
    }
    return KVF_OK;
}

// The first place after `start` that no merge can cross, or the end. SentencePiece's models get a
// whole text as one word, and this takes it apart at most of its spaces.
static size_t next_cut(const struct bpe *bpe, struct span word, size_t start)
{
    const size_t mark_size = strlen(SPACE_MARK);
    for (size_t at = start + 1; bpe->has_space_mark && at + mark_size <= word.size; at++) {
        if (memcmp(word.text + at, SPACE_MARK, mark_size) == 0 &&
            !bpe->merges_before_space[(uint8_t)word.text[at - 1]] &&
            character_token(bpe, word.text + utf8_previous(word.text, at)) != NO_TOKEN) {
            return at;
        }
    }
    return word.size;
}

kvf_status bpe_encode(const struct bpe *bpe, struct span word, struct bpe_scratch *scratch,
                      struct buffer *tokens)
{
    uint32_t whole = bpe->ignores_merges ? vocabulary_find(&bpe->vocabulary, word) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        BUFFER_PUSH(tokens, whole);
        return KVF_OK;
    }
    for (size_t start = 0, end = 0; start < word.size; start = end) {
        end = next_cut(bpe, word, start);
        TRY(encode_part(bpe, span_part(word, start, end), scratch, tokens));
    }
    return KVF_OK;
}

void bpe_scratch_free(struct bpe_scratch *scratch)
{
    buffer_free(&scratch->symbols);
    buffer_free(&scratch->queue);
}
