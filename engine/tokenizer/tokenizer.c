#include "engine/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "base/status.h"
#include "engine/checkpoint/json_file.h"
#include "engine/tokenizer/fields.h"
#include "engine/tokenizer/parts.h"
#include "engine/tokenizer/settings.h"

// One call of tokenizer_encode. Each stage hands its pieces to the next as it finds them.
struct encoding {
    const struct tokenizer *tokenizer;
    struct steps_run normalizer;
    struct steps_run pre_tokenizer;
    struct bpe_scratch scratch;
    struct buffer *tokens;
};

static kvf_status read_input_side(struct tokenizer *tokenizer,
                                  const struct description *description)
{
    const json_t *root = description->root;
    TRY(bpe_read(&tokenizer->model, description));
    TRY(steps_read_normalizer(&tokenizer->normalizer, setting(root, "normalizer")));
    TRY(steps_read_pre_tokenizer(&tokenizer->pre_tokenizer, setting(root, "pre_tokenizer")));
    json_t *list = NULL;
    if (setting(root, "added_tokens")) {
        TRY(field_list(root, "added_tokens", &list));
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        TRY(added_read(&tokenizer->added, &tokenizer->model.vocabulary, json_array_get(list, i)));
    }
    return KVF_OK;
}

// These parts need every token to be known.
static kvf_status read_output_side(struct tokenizer *tokenizer, const json_t *root)
{
    TRY(added_finish(&tokenizer->added, &tokenizer->normalizer));
    TRY(decoder_read(&tokenizer->decoder, setting(root, "decoder"), &tokenizer->model.vocabulary,
                     &tokenizer->added));
    return post_processor_read(&tokenizer->post_processor, setting(root, "post_processor"),
                               tokenizer_size(tokenizer));
}

static kvf_status in_file(const char *folder, const char *name, kvf_status status)
{
    return status == KVF_OK ? KVF_OK : FAIL(status, "%s/%s: %s", folder, name, kvf_last_error());
}

// The caller frees the two documents, whatever is returned.
static kvf_status read_folder(struct tokenizer *tokenizer, const char *folder,
                              struct description *description, json_t **settings)
{
    TRY(description_read(description, folder));
    TRY(read_tokenizer_config(folder, settings));
    TRY(settings_apply_spacing(*settings, folder, description->root));
    TRY(in_file(folder, "tokenizer.json", read_input_side(tokenizer, description)));
    TRY(in_file(folder, "tokenizer_config.json",
                settings_add_tokens(*settings, &tokenizer->model.vocabulary, &tokenizer->added)));
    return in_file(folder, "tokenizer.json", read_output_side(tokenizer, description->root));
}

kvf_status tokenizer_open(const char *folder, struct tokenizer **tokenizer)
{
    struct tokenizer *opened = calloc(1, sizeof *opened);
    if (!opened) {
        return FAIL_NO_MEMORY();
    }
    struct description description = {0};
    json_t *settings = NULL;
    kvf_status status = read_folder(opened, folder, &description, &settings);
    description_free(&description);
    json_decref(settings);
    if (status != KVF_OK) {
        tokenizer_close(opened);
        return status;
    }
    *tokenizer = opened;
    return KVF_OK;
}

void tokenizer_close(struct tokenizer *tokenizer)
{
    if (!tokenizer) {
        return;
    }
    added_free(&tokenizer->added);
    steps_free(&tokenizer->normalizer);
    steps_free(&tokenizer->pre_tokenizer);
    bpe_free(&tokenizer->model);
    post_processor_free(&tokenizer->post_processor);
    decoder_free(&tokenizer->decoder);
    free(tokenizer);
}

uint32_t tokenizer_size(const struct tokenizer *tokenizer)
{
    return tokenizer->decoder.size;
}

bool tokenizer_find(const struct tokenizer *tokenizer, const char *spelling, uint32_t *token)
{
    const struct added_token *added = added_find(&tokenizer->added, spelling);
    uint32_t found =
        added ? added->id : vocabulary_find(&tokenizer->model.vocabulary, span_of_string(spelling));
    if (found != NO_TOKEN) {
        *token = found;
    }
    return found != NO_TOKEN;
}

static kvf_status encode_word(void *context, struct span word, bool opens_text)
{
    (void)opens_text;
    struct encoding *encoding = context;
    return bpe_encode(&encoding->tokenizer->model, word, &encoding->scratch, encoding->tokens);
}

static kvf_status run_steps(void *run, struct span piece, bool opens_text)
{
    return steps_run(run, piece, opens_text);
}

static kvf_status encode_normalized(void *context, struct span piece, bool opens_text)
{
    struct encoding *encoding = context;
    return added_split(&encoding->tokenizer->added.normalized, piece, opens_text, encoding->tokens,
                       run_steps, &encoding->pre_tokenizer);
}

static kvf_status encode_text(const struct tokenizer *tokenizer, struct span text,
                              struct buffer *tokens)
{
    struct encoding encoding = {
        .tokenizer = tokenizer,
        .normalizer = {.steps = &tokenizer->normalizer,
                       .handle = encode_normalized,
                       .context = &encoding},
        .pre_tokenizer = {.steps = &tokenizer->pre_tokenizer,
                          .handle = encode_word,
                          .context = &encoding},
        .tokens = tokens,
    };
    kvf_status status =
        added_split(&tokenizer->added.raw, text, true, tokens, run_steps, &encoding.normalizer);
    steps_run_free(&encoding.normalizer);
    steps_run_free(&encoding.pre_tokenizer);
    bpe_scratch_free(&encoding.scratch);
    return status;
}

kvf_status tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size_bytes,
                            bool add_special, struct buffer *tokens)
{
    struct span whole = {text, size_bytes};
    size_t valid_bytes = utf8_valid_size(whole);
    if (valid_bytes < size_bytes) {
        return FAIL(KVF_INVALID, "the text is not UTF-8 at byte %zu", valid_bytes);
    }
    const struct post_processor *around = &tokenizer->post_processor;
    size_t size_before = tokens->size;
    buffer_append(tokens, around->before.data, add_special ? around->before.size : 0);
    kvf_status status = encode_text(tokenizer, whole, tokens);
    buffer_append(tokens, around->after.data, add_special ? around->after.size : 0);
    if (status == KVF_OK && tokens->failed) {
        status = FAIL_NO_MEMORY();
    }
    if (status != KVF_OK) {
        tokens->size = size_before;
    }
    return status;
}

const char *tokenizer_bytes(const struct tokenizer *tokenizer, uint32_t token, size_t *size_bytes)
{
    const struct decoder *decoder = &tokenizer->decoder;
    struct extent extent =
        token < decoder->size ? decoder->tokens[token].within_text : (struct extent){0};
    struct span bytes = decoder_bytes(decoder, extent);
    *size_bytes = bytes.size;
    return bytes.text;
}
