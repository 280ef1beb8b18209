#include "engine/tokenizer/settings.h"

#include <stdlib.h>

#include "base/status.h"
#include "engine/checkpoint/json_file.h"
#include "engine/tokenizer/bpe.h"
#include "engine/tokenizer/fields.h"

// In the order in which they get new ids.
static const char *const named_tokens[] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token",
};

struct numbered_token {
    unsigned long id;
    const json_t *object;
};

static bool mentions_byte_level(const json_t *pre_tokenizer)
{
    const json_t *list = setting(pre_tokenizer, "pretokenizers");
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (mentions_byte_level(json_array_get(list, i))) {
            return true;
        }
    }
    return field_is(pre_tokenizer, "type", "ByteLevel");
}

// Byte-level checkpoints and Mistral's name this class too, but transformers leaves their file be.
static kvf_status uses_llama_class(const json_t *settings, const char *folder, const json_t *root,
                                   bool *uses)
{
    *uses = (field_is(settings, "tokenizer_class", "LlamaTokenizer") ||
             field_is(settings, "tokenizer_class", "LlamaTokenizerFast")) &&
            !mentions_byte_level(setting(root, "pre_tokenizer"));
    if (*uses) {
        json_t *config = NULL;
        TRY(json_file_read_optional(folder, "config.json", &config));
        *uses = !field_is(config, "model_type", "mistral");
        json_decref(config);
    }
    return KVF_OK;
}

kvf_status settings_apply_spacing(const json_t *settings, const char *folder, json_t *root)
{
    bool applies = false;
    TRY(uses_llama_class(settings, folder, root, &applies));
    if (!applies) {
        return KVF_OK;
    }
    bool is_legacy = false;
    bool adds_space = true;
    if (setting_switch(settings, "legacy", &is_legacy) != KVF_OK ||
        setting_switch(settings, "add_prefix_space", &adds_space) != KVF_OK) {
        return FAIL(KVF_CORRUPT, "%s/tokenizer_config.json: %s", folder, kvf_last_error());
    }
    const char *scheme = !adds_space ? "never" : is_legacy ? "always" : "first";
    json_t *parts = json_pack(
        "{s:n, s:{ss ss ss sb}, s:{ss s:[{ss s:{ss} ss}, {ss}, {ss}, {ss ss si}]}}", "normalizer",
        "pre_tokenizer", "type", "Metaspace", "replacement", SPACE_MARK, "prepend_scheme", scheme,
        "split", false, "decoder", "type", "Sequence", "decoders", "type", "Replace", "pattern",
        "String", SPACE_MARK, "content", " ", "type", "ByteFallback", "type", "Fuse", "type",
        "Strip", "content", " ", "start", (int)adds_space);
    bool is_applied = json_object_update(root, parts) == 0;
    json_decref(parts);
    return is_applied ? KVF_OK : FAIL_NO_MEMORY();
}

static int compare_ids(const void *left, const void *right)
{
    const struct numbered_token *a = left;
    const struct numbered_token *b = right;
    return (a->id > b->id) - (a->id < b->id);
}

static kvf_status add_numbered(json_t *by_id, const struct vocabulary *vocabulary,
                               struct added_tokens *added)
{
    struct buffer list = {0};
    for (void *at = json_object_iter(by_id); at; at = json_object_iter_next(by_id, at)) {
        struct numbered_token token = {strtoul(json_object_iter_key(at), NULL, 10),
                                       json_object_iter_value(at)};
        BUFFER_PUSH(&list, token);
    }
    struct numbered_token *tokens = list.data;
    size_t count = BUFFER_COUNT(list, struct numbered_token);
    if (count > 0) {
        qsort(tokens, count, sizeof *tokens, compare_ids);
    }
    kvf_status status = list.failed ? FAIL_NO_MEMORY() : KVF_OK;
    for (size_t i = 0; i < count && status == KVF_OK; i++) {
        status = added_read(added, vocabulary, tokens[i].object);
    }
    buffer_free(&list);
    return status;
}

// `value` is a token's content, or an object that describes it. Anything else names no token.
static kvf_status add_special(json_t *value, const struct vocabulary *vocabulary,
                              struct added_tokens *added)
{
    json_t *content = json_is_object(value) ? setting(value, "content") : value;
    if (!json_is_string(content) || added_find(added, json_string_value(content))) {
        return KVF_OK;
    }
    json_t *object = json_is_object(value) ? json_copy(value) : json_pack("{sO}", "content", value);
    kvf_status status = json_object_set_new(object, "special", json_true()) == 0
                            ? added_read(added, vocabulary, object)
                            : FAIL_NO_MEMORY();
    json_decref(object);
    return status;
}

static bool ends_with(const char *text, const char *suffix)
{
    return strlen(text) >= strlen(suffix) &&
           strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

kvf_status settings_add_tokens(json_t *settings, const struct vocabulary *vocabulary,
                               struct added_tokens *added)
{
    if (json_is_true(json_object_get(settings, "split_special_tokens"))) {
        return FAIL(KVF_UNSUPPORTED, "split_special_tokens is not supported");
    }
    TRY(add_numbered(setting(settings, "added_tokens_decoder"), vocabulary, added));
    for (size_t i = 0; i < COUNT_OF(named_tokens); i++) {
        TRY(add_special(setting(settings, named_tokens[i]), vocabulary, added));
    }
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at)) {
        if (ends_with(json_object_iter_key(at), "_token")) {
            TRY(add_special(json_object_iter_value(at), vocabulary, added));
        }
    }
    json_t *extra = setting(settings, "extra_special_tokens"); // a list, or an object of names
    if (json_array_size(extra) + json_object_size(extra) == 0) {
        extra = setting(settings, "additional_special_tokens");
    }
    for (void *at = json_object_iter(extra); at; at = json_object_iter_next(extra, at)) {
        TRY(add_special(json_object_iter_value(at), vocabulary, added));
    }
    for (size_t i = 0; i < json_array_size(extra); i++) {
        TRY(add_special(json_array_get(extra, i), vocabulary, added));
    }
    return KVF_OK;
}
