#include "engine/api/fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

// Labels and hints, at any value.
static const char *const harmless[] = {
    "include_obfuscation",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
};

// What OpenAI or vLLM has and we lack, with the value that asks for nothing.
static const struct {
    const char *name;
    const char *neutral; // JSON
} unsupported[] = {
    {"allowed_token_ids", "null"},
    {"audio", "null"},
    {"bad_words", "[]"},
    {"chat_template", "null"},
    {"continue_final_message", "false"},
    {"documents", "[]"},
    {"echo", "false"},
    {"function_call", "\"none\""},
    {"functions", "[]"},
    {"guided_choice", "null"},
    {"guided_grammar", "null"},
    {"guided_json", "null"},
    {"guided_regex", "null"},
    {"length_penalty", "1"},
    {"logits_processors", "[]"},
    {"mm_processor_kwargs", "{}"},
    {"modalities", "[\"text\"]"},
    {"prompt_embeds", "null"},
    {"prompt_logprobs", "null"},
    {"reasoning_effort", "null"},
    {"response_format", "{\"type\":\"text\"}"},
    {"return_token_strs", "false"},
    {"return_tokens_as_token_ids", "false"},
    {"spaces_between_special_tokens", "true"},
    {"structured_outputs", "{}"},
    {"suffix", "\"\""},
    {"truncate_prompt_tokens", "null"},
    {"use_beam_search", "false"},
    {"verbosity", "\"medium\""},
    {"web_search_options", "null"},
};

struct field_name field_name_format(const char *format, ...)
{
    struct field_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

struct field_name field_name(const struct fields *fields, const char *name)
{
    return fields->path ? field_name_format("%s.%s", fields->path, name)
                        : field_name_format("%s", name);
}

json_t *field_any(struct fields *fields, const char *name)
{
    json_t *value = json_object_get(fields->object, name);
    if (!value || json_is_null(value)) {
        return NULL;
    }
    ASSERT(fields->read_count < MAX_FIELDS_READ);
    fields->read[fields->read_count++] = name;
    return value;
}

bool check_type(const json_t *value, json_type type, const char *name, struct problem *problem)
{
    static const char *const words[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "an array", [JSON_STRING] = "a string"};
    if (json_typeof(value) != type) {
        problem_set(problem, PROBLEM_BAD_TYPE, name, "must be %s", words[type]);
        return false;
    }
    return true;
}

json_t *field_typed(struct fields *fields, const char *name, json_type type)
{
    json_t *value = field_any(fields, name);
    return value && check_type(value, type, field_name(fields, name).text, fields->problem) ? value
                                                                                            : NULL;
}

json_t *field_required(struct fields *fields, const char *name, json_type type)
{
    json_t *value = field_typed(fields, name, type);
    if (!value) {
        problem_set(fields->problem, PROBLEM_MISSING, field_name(fields, name).text, "is required");
    }
    return value;
}

json_t *field_array(struct fields *fields, const char *name, size_t max_count)
{
    json_t *array = field_typed(fields, name, JSON_ARRAY);
    if (json_array_size(array) > max_count) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE, field_name(fields, name).text,
                    "may have at most %zu items", max_count);
        return NULL;
    }
    return array;
}

const char *field_string(struct fields *fields, const char *name)
{
    json_t *value = field_typed(fields, name, JSON_STRING);
    if (value && strlen(json_string_value(value)) != json_string_length(value)) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE, field_name(fields, name).text,
                    "may not hold a NUL character");
        return NULL;
    }
    return json_string_value(value);
}

bool field_bool(struct fields *fields, const char *name, bool fallback)
{
    json_t *value = field_any(fields, name);
    if (value && !json_is_boolean(value)) {
        problem_set(fields->problem, PROBLEM_BAD_TYPE, field_name(fields, name).text,
                    "must be true or false");
    }
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

int64_t field_integer(struct fields *fields, const char *name, int64_t low, int64_t high,
                      int64_t fallback)
{
    json_t *value = field_any(fields, name);
    if (!value) {
        return fallback;
    }
    // Some clients can write 5 only as 5.0.
    double real = json_real_value(value);
    bool is_whole = json_is_real(value) && real == trunc(real) && fabs(real) <= 0x1p53;
    int64_t integer = is_whole ? (int64_t)real : json_integer_value(value);
    bool is_integer = is_whole || json_is_integer(value);
    if (!is_integer || integer < low || integer > high) {
        problem_set(fields->problem, is_integer ? PROBLEM_BAD_VALUE : PROBLEM_BAD_TYPE,
                    field_name(fields, name).text,
                    "must be an integer from %" PRId64 " to %" PRId64, low, high);
        return fallback;
    }
    return integer;
}

float field_number(struct fields *fields, const char *name, double low, double high, float fallback)
{
    json_t *value = field_any(fields, name);
    if (!value) {
        return fallback;
    }
    double number = json_number_value(value);
    if (!json_is_number(value) || number < low || number > high) {
        problem_set(fields->problem, json_is_number(value) ? PROBLEM_BAD_VALUE : PROBLEM_BAD_TYPE,
                    field_name(fields, name).text, "must be a number from %g to %g", low, high);
        return fallback;
    }
    return (float)number;
}

void read_token_ids(const json_t *array, const char *name, uint32_t vocabulary_size,
                    struct buffer *tokens, struct problem *problem)
{
    size_t count = json_array_size(array);
    uint32_t *ids = buffer_extend(tokens, count * sizeof *ids);
    if (!ids) {
        problem_set_no_memory(problem);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_array_get(array, i);
        json_int_t id = json_integer_value(item);
        if (!json_is_integer(item) || id < 0 || id >= vocabulary_size) {
            problem_set(problem, json_is_integer(item) ? PROBLEM_BAD_VALUE : PROBLEM_BAD_TYPE, name,
                        "must hold token ids from 0 to %u, and item %zu is not one",
                        vocabulary_size - 1, i);
            tokens->size -= count * sizeof *ids;
            return;
        }
        ids[i] = (uint32_t)id;
    }
}

static bool is_among(const char *name, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(name, names[i]) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_neutral(const json_t *value, const char *neutral_text)
{
    json_t *neutral = json_loads(neutral_text, JSON_DECODE_ANY, NULL);
    bool is_equal = json_is_number(value) && json_is_number(neutral)
                        ? json_number_value(value) == json_number_value(neutral)
                        : json_equal(value, neutral);
    json_decref(neutral);
    return is_equal;
}

static void refuse_unless_neutral(struct fields *fields, const char *name, const json_t *value)
{
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        if (strcmp(name, unsupported[i].name) != 0) {
            continue;
        }
        if (!is_neutral(value, unsupported[i].neutral)) {
            problem_set(fields->problem, PROBLEM_UNSUPPORTED, field_name(fields, name).text,
                        "is not supported: leave it out, or send %s", unsupported[i].neutral);
        }
        return;
    }
    problem_set(fields->problem, PROBLEM_UNKNOWN_FIELD, field_name(fields, name).text,
                "is not a parameter of this route");
}

void fields_refuse_rest(struct fields *fields)
{
    const char *name;
    json_t *value;
    json_object_foreach(fields->object, name, value) {
        if (fields->problem->kind == PROBLEM_NONE && !json_is_null(value) &&
            !is_among(name, fields->read, fields->read_count) &&
            !is_among(name, harmless, COUNT_OF(harmless))) {
            refuse_unless_neutral(fields, name, value);
        }
    }
}
