#include <stdio.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "base/status.h"
#include "engine/tokenizer/bpe.h"
#include "engine/tokenizer/fields.h"

static kvf_status check_kind(const json_t *model)
{
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (!json_is_object(model)) {
        return FAIL(KVF_CORRUPT, "\"model\" must be an object");
    }
    if (setting(model, "type") && !field_is(model, "type", "BPE")) {
        return refuse_type(model, "model");
    }
    // Early files name no type, and are told apart by their fields.
    if (!setting(model, "type") && !setting(model, "merges")) {
        bool is_unigram = json_is_array(json_object_get(model, "vocab"));
        return FAIL(KVF_UNSUPPORTED, "the model %s is not supported",
                    is_unigram ? "Unigram" : "WordPiece or WordLevel");
    }
    if (json_number_value(setting(model, "dropout")) != 0) {
        return FAIL(KVF_UNSUPPORTED, "BPE with dropout is not supported");
    }
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        if (!field_is(model, affixes[i], "")) {
            return FAIL(KVF_UNSUPPORTED, "BPE with %s is not supported", affixes[i]);
        }
    }
    json_t *merges = NULL;
    return field_list(model, "merges", &merges);
}

static kvf_status find_listed(const struct bpe *bpe, struct span spelling, uint32_t *token)
{
    *token = vocabulary_find(&bpe->vocabulary, spelling);
    if (*token == NO_TOKEN) {
        return FAIL(KVF_CORRUPT, "\"%.*s\" is not in the vocabulary", SPAN_SHOWN(spelling));
    }
    return KVF_OK;
}

static kvf_status add_merge(struct bpe *bpe, struct span left, struct span right, uint32_t rank,
                            struct buffer *joined)
{
    buffer_clear(joined);
    buffer_append(joined, left.text, left.size);
    buffer_append(joined, right.text, right.size);
    if (joined->failed) {
        return FAIL_NO_MEMORY();
    }
    struct merge merge = {.rank = rank};
    TRY(find_listed(bpe, left, &merge.left));
    TRY(find_listed(bpe, right, &merge.right));
    TRY(find_listed(bpe, span_of_buffer(joined), &merge.token));
    *bpe_merge_of(bpe, merge.left, merge.right) = merge;
    if (span_starts_with(right, span_of_string(SPACE_MARK))) {
        bpe->merges_before_space[(uint8_t)left.text[left.size - 1]] = true;
    }
    return KVF_OK;
}

static kvf_status read_merges(struct bpe *bpe, const struct description *description)
{
    const struct listed_merge *merges = description->merges.data;
    size_t count = BUFFER_COUNT(description->merges, struct listed_merge);
    bpe->merge_mask = slots_for(count) - 1;
    bpe->merges = calloc(bpe->merge_mask + 1, sizeof *bpe->merges);
    if (!bpe->merges) {
        return FAIL_NO_MEMORY();
    }
    struct buffer joined = {0};
    kvf_status status = KVF_OK;
    uint32_t rank = 0;
    while (status == KVF_OK && rank < count) {
        const struct listed_merge *merge = &merges[rank++];
        status = add_merge(bpe, merge->left, merge->right, rank, &joined);
    }
    buffer_free(&joined);
    return status == KVF_OK ? KVF_OK : FAIL(status, "merge %u: %s", rank, kvf_last_error());
}

static void fill_tables(struct bpe *bpe, bool has_byte_fallback)
{
    char text[sizeof "<0x00>"];
    for (int32_t code = 0; code < TABLED_CHARACTERS; code++) {
        struct span spelling = {text, utf8proc_encode_char(code, (uint8_t *)text)};
        bpe->character_tokens[code] = vocabulary_find(&bpe->vocabulary, spelling);
    }
    for (unsigned byte = 0; byte <= UINT8_MAX; byte++) {
        snprintf(text, sizeof text, "<0x%02X>", byte);
        bpe->byte_tokens[byte] =
            has_byte_fallback ? vocabulary_find(&bpe->vocabulary, span_of_string(text)) : NO_TOKEN;
    }
    bpe->has_space_mark = vocabulary_find(&bpe->vocabulary, span_of_string(SPACE_MARK)) != NO_TOKEN;
}

kvf_status bpe_read(struct bpe *bpe, const struct description *description)
{
    const json_t *model = setting(description->root, "model");
    bool has_byte_fallback = false;
    TRY(check_kind(model));
    TRY(setting_switch(model, "byte_fallback", &has_byte_fallback));
    TRY(setting_switch(model, "fuse_unk", &bpe->fuses_unknown));
    TRY(setting_switch(model, "ignore_merges", &bpe->ignores_merges));
    TRY(vocabulary_read(&bpe->vocabulary, description));
    TRY(read_merges(bpe, description));
    fill_tables(bpe, has_byte_fallback);
    bpe->unknown = NO_TOKEN;
    if (setting(model, "unk_token")) {
        struct span unknown;
        TRY(field_text(model, "unk_token", &unknown));
        if (find_listed(bpe, unknown, &bpe->unknown) != KVF_OK) {
            return FAIL(KVF_CORRUPT, "unk_token: %s", kvf_last_error());
        }
    }
    bpe->is_reached = calloc(bpe->vocabulary.size, sizeof *bpe->is_reached);
    return bpe->is_reached ? KVF_OK : FAIL_NO_MEMORY();
}

void bpe_free(struct bpe *bpe)
{
    vocabulary_free(&bpe->vocabulary);
    free(bpe->merges);
    free(bpe->is_reached);
}
