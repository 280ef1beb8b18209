#include "connectors/identity/model_config.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/status.h"

#define EXACT_IN_A_DOUBLE ((int64_t)1 << 53)

// Changing this list changes keys, and so empties every user's cache.
static const char *const ignored_keys[] = {
    "_name_or_path",          "_commit_hash", "transformers_version",
    "transformers.js_config", "use_cache",    "bos_token_id",
    "eos_token_id",           "pad_token_id", "initializer_range",
    "attention_dropout",      "return_dict",  "output_attentions",
    "output_hidden_states",   "id2label",     "label2id",
    "problem_type",
};

// Python writes these into config.json, though JSON has no such words.
static const char *const bare_words[] = {"-Infinity", "Infinity", "NaN"};

static size_t bare_word_length(const char *text)
{
    for (size_t i = 0; i < COUNT_OF(bare_words); i++) {
        if (strncmp(text, bare_words[i], strlen(bare_words[i])) == 0) {
            return strlen(bare_words[i]);
        }
    }
    return 0;
}

static void quote_bare_words(const char *text, struct buffer *quoted)
{
    bool in_string = false;
    while (*text) {
        size_t length = in_string ? 0 : bare_word_length(text);
        if (length > 0) {
            buffer_printf(quoted, "\"%.*s\"", (int)length, text);
        } else {
            length = in_string && text[0] == '\\' && text[1] ? 2 : 1;
            in_string ^= *text == '"';
            buffer_append(quoted, text, length);
        }
        text += length;
    }
}

// Moves a value unless its new place holds a different one: then both remain.
static void move_value(json_t *from, const char *from_key, json_t *to, const char *to_key)
{
    json_t *value = json_object_get(from, from_key);
    json_t *present = json_object_get(to, to_key);
    if (value && (present ? json_equal(present, value) : json_object_set(to, to_key, value) == 0)) {
        json_object_del(from, from_key);
    }
}

// transformers 4 has rope_theta and rope_scaling; transformers 5 has both in rope_parameters.
static void unify_rope(json_t *object)
{
    json_t *old_rope = json_object_get(object, "rope_scaling");
    move_value(old_rope, "type", old_rope, "rope_type");
    move_value(object, "rope_scaling", object, "rope_parameters");
    json_t *rope = json_object_get(object, "rope_parameters");
    if (!json_is_object(rope)) {
        return;
    }
    move_value(rope, "type", rope, "rope_type");
    move_value(rope, "rope_theta", object, "rope_theta");
    move_value(rope, "partial_rotary_factor", object, "partial_rotary_factor");
    const char *type = json_string_value(json_object_get(rope, "rope_type"));
    if (json_object_size(rope) == (type && strcmp(type, "default") == 0 ? 1 : 0)) {
        json_object_del(object, "rope_parameters");
    }
}

// Other nulls stay: they turn off what an absent key would leave at its default.
static void normalise(json_t *object, bool has_fp8_kv)
{
    for (size_t i = 0; i < COUNT_OF(ignored_keys); i++) {
        json_object_del(object, ignored_keys[i]);
    }
    if (json_is_null(json_object_get(object, "rope_scaling"))) {
        json_object_del(object, "rope_scaling");
    }
    unify_rope(object);
    move_value(object, "torch_dtype", object, "dtype");
    if (!has_fp8_kv) {
        json_object_del(object, "torch_dtype");
        json_object_del(object, "dtype");
    }
    json_t *text_config = json_object_get(object, "text_config");
    if (json_is_object(text_config)) {
        normalise(text_config, has_fp8_kv);
    }
}

// Writing and reading it again puts every object's keys in order.
static json_t *sorted_copy(const json_t *config)
{
    char *text = json_dumps(config, JSON_SORT_KEYS | JSON_COMPACT);
    json_t *sorted = text ? json_loads(text, 0, NULL) : NULL;
    free(text);
    return sorted;
}

kvf_status model_config_read(const char *text, bool has_fp8_kv, json_t **config)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    text = text ? text : "{}";
    text +=
        strncmp(text, byte_order_mark, strlen(byte_order_mark)) == 0 ? strlen(byte_order_mark) : 0;
    struct buffer quoted = {0};
    quote_bare_words(text, &quoted);
    json_error_t error = {.text = "it is empty"};
    json_t *read = quoted.data ? json_loadb(quoted.data, quoted.size, 0, &error) : NULL;
    bool lacked_memory = quoted.failed;
    buffer_free(&quoted);
    if (lacked_memory || !json_is_object(read)) {
        const char *why = read ? "it is an array" : error.text;
        json_decref(read);
        return lacked_memory ? FAIL_NO_MEMORY()
                             : FAIL(KVF_INVALID, "config_json is not a JSON object: line %d: %s",
                                    error.line, why);
    }
    normalise(read, has_fp8_kv);
    *config = sorted_copy(read);
    json_decref(read);
    return *config ? KVF_OK : FAIL_NO_MEMORY();
}

void model_config_hash(const json_t *config, struct hasher *hasher)
{
    const char *key = NULL;
    json_t *value = NULL;
    size_t index = 0;
    double number = json_number_value(config);
    int64_t integer = json_integer_value(config);
    if (json_is_object(config)) {
        hasher_add(hasher, "{", 1);
        hasher_add_u32(hasher, (uint32_t)json_object_size(config));
        json_object_foreach((json_t *)config, key, value) {
            hasher_add_text(hasher, key);
            model_config_hash(value, hasher);
        }
    } else if (json_is_array(config)) {
        hasher_add(hasher, "[", 1);
        hasher_add_u32(hasher, (uint32_t)json_array_size(config));
        json_array_foreach(config, index, value) {
            model_config_hash(value, hasher);
        }
    } else if (json_is_string(config)) {
        hasher_add(hasher, "\"", 1);
        hasher_add_text(hasher, json_string_value(config));
    } else if (integer > EXACT_IN_A_DOUBLE || integer < -EXACT_IN_A_DOUBLE) {
        hasher_add(hasher, "i", 1);
        hasher_add(hasher, &integer, sizeof integer);
    } else if (json_is_number(config)) {
        hasher_add(hasher, "0", 1);
        hasher_add(hasher, &number, sizeof number);
    } else {
        hasher_add(hasher, json_is_true(config) ? "t" : json_is_false(config) ? "f" : "n", 1);
    }
}
