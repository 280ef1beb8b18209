#include "base/status.h"
#include "engine/tokenizer/fields.h"
#include "engine/tokenizer/steps.h"

// ByteLevel has GPT-2's pattern built in.
#define BYTE_LEVEL_WORDS                                                                           \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

// Digits goes by Unicode 17, a version later than the package's patterns.
#define DIGIT "[\\p{N}\\x{11de0}-\\x{11de9}\\x{16ff4}-\\x{16ff6}]"

static const char *const behavior_names[] = {
    [SPLIT_REMOVED] = "Removed",
    [SPLIT_ISOLATED] = "Isolated",
    [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
    [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
    [SPLIT_CONTIGUOUS] = "Contiguous",
};

static const struct span no_text = {"", 0};
static const struct span space = {" ", 1};

static kvf_status add_step(struct steps *steps, enum step_kind kind, struct span text)
{
    if (steps->count == MAX_STEPS) {
        return FAIL(KVF_UNSUPPORTED, "a Sequence of over %d steps is not supported", MAX_STEPS);
    }
    struct step *step = &steps->items[steps->count++];
    step->kind = kind;
    buffer_append(&step->text, text.text, text.size);
    return step->text.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static struct step *last_step(struct steps *steps)
{
    return &steps->items[steps->count - 1];
}

static kvf_status add_split(struct steps *steps, enum split_behavior behavior)
{
    TRY(add_step(steps, STEP_SPLIT, no_text));
    last_step(steps)->behavior = behavior;
    return KVF_OK;
}

static kvf_status read_pattern(struct pattern *pattern, const json_t *object)
{
    const json_t *choice = setting(object, "pattern");
    if (json_is_string(json_object_get(choice, "String"))) {
        return pattern_from_literal(pattern, span_of_json(setting(choice, "String")));
    }
    if (json_is_string(json_object_get(choice, "Regex"))) {
        return pattern_from_regex(pattern, span_of_json(setting(choice, "Regex")));
    }
    return FAIL(KVF_CORRUPT, "\"pattern\" must hold a String or a Regex");
}

static kvf_status read_sequence(struct steps *steps, const json_t *object, const char *name,
                                kvf_status (*read)(struct steps *, const json_t *))
{
    json_t *list = NULL;
    TRY(field_list(object, name, &list));
    for (size_t i = 0; i < json_array_size(list); i++) {
        TRY(read(steps, json_array_get(list, i)));
    }
    return KVF_OK;
}

kvf_status steps_read_normalizer(struct steps *steps, const json_t *object)
{
    struct span text;
    if (!object) {
        return KVF_OK;
    }
    if (field_is(object, "type", "Sequence")) {
        return read_sequence(steps, object, "normalizers", steps_read_normalizer);
    }
    if (field_is(object, "type", "NFC")) {
        return add_step(steps, STEP_NFC, no_text);
    }
    if (field_is(object, "type", "Prepend")) {
        TRY(field_text(object, "prepend", &text));
        return add_step(steps, STEP_PREPEND, text);
    }
    if (field_is(object, "type", "Replace")) {
        TRY(field_text(object, "content", &text));
        TRY(add_step(steps, STEP_REPLACE, text));
        return read_pattern(&last_step(steps)->pattern, object);
    }
    return refuse_type(object, "normalizer");
}

static kvf_status read_split(struct steps *steps, const json_t *object)
{
    for (size_t i = 0; i < COUNT_OF(behavior_names); i++) {
        if (field_is(object, "behavior", behavior_names[i])) {
            TRY(add_split(steps, (enum split_behavior)i));
            TRY(setting_switch(object, "invert", &last_step(steps)->inverts));
            return read_pattern(&last_step(steps)->pattern, object);
        }
    }
    struct span behavior;
    TRY(field_text(object, "behavior", &behavior));
    return FAIL(KVF_UNSUPPORTED, "the Split behavior %.*s is not supported", SPAN_SHOWN(behavior));
}

static kvf_status read_digits(struct steps *steps, const json_t *object)
{
    bool is_individual = false;
    TRY(setting_switch(object, "individual_digits", &is_individual));
    TRY(add_split(steps, is_individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS));
    return pattern_from_regex(&last_step(steps)->pattern, span_of_string(DIGIT));
}

static kvf_status read_byte_level(struct steps *steps, const json_t *object)
{
    bool adds_space = true;
    bool splits = true;
    TRY(setting_switch(object, "add_prefix_space", &adds_space));
    TRY(setting_switch(object, "use_regex", &splits));
    if (adds_space) {
        TRY(add_step(steps, STEP_ENSURE_PREFIX, space));
    }
    if (splits) {
        TRY(add_split(steps, SPLIT_ISOLATED));
        TRY(pattern_from_regex(&last_step(steps)->pattern, span_of_string(BYTE_LEVEL_WORDS)));
    }
    return add_step(steps, STEP_BYTE_LEVEL, no_text);
}

static kvf_status read_prepend_scheme(struct steps *steps, const json_t *object, struct span mark)
{
    bool adds_space = true; // what files said before there were schemes
    TRY(setting_switch(object, "add_prefix_space", &adds_space));
    if (!adds_space || field_is(object, "prepend_scheme", "never")) {
        return KVF_OK;
    }
    if (!setting(object, "prepend_scheme") || field_is(object, "prepend_scheme", "always")) {
        return add_step(steps, STEP_ENSURE_PREFIX, mark);
    }
    if (field_is(object, "prepend_scheme", "first")) {
        return add_step(steps, STEP_ENSURE_OPENING, mark);
    }
    return FAIL(KVF_UNSUPPORTED, "\"prepend_scheme\" must be always, first or never");
}

static kvf_status read_metaspace(struct steps *steps, const json_t *object)
{
    struct span mark;
    bool splits = true;
    TRY(field_text(object, "replacement", &mark));
    TRY(setting_switch(object, "split", &splits));
    if (mark.size != utf8_size(mark.text[0])) {
        return FAIL(KVF_CORRUPT, "\"replacement\" must be one character");
    }
    TRY(add_step(steps, STEP_REPLACE, mark));
    TRY(pattern_from_literal(&last_step(steps)->pattern, space));
    TRY(read_prepend_scheme(steps, object, mark));
    if (!splits) {
        return KVF_OK;
    }
    TRY(add_split(steps, SPLIT_MERGED_WITH_NEXT));
    return pattern_from_literal(&last_step(steps)->pattern, mark);
}

kvf_status steps_read_pre_tokenizer(struct steps *steps, const json_t *object)
{
    if (!object) {
        return KVF_OK;
    }
    if (field_is(object, "type", "Sequence")) {
        return read_sequence(steps, object, "pretokenizers", steps_read_pre_tokenizer);
    }
    if (field_is(object, "type", "Split")) {
        return read_split(steps, object);
    }
    if (field_is(object, "type", "Digits")) {
        return read_digits(steps, object);
    }
    if (field_is(object, "type", "ByteLevel")) {
        return read_byte_level(steps, object);
    }
    if (field_is(object, "type", "Metaspace")) {
        return read_metaspace(steps, object);
    }
    return refuse_type(object, "pre-tokenizer");
}

void steps_free(struct steps *steps)
{
    for (size_t i = 0; i < steps->count; i++) {
        pattern_free(&steps->items[i].pattern);
        buffer_free(&steps->items[i].text);
    }
}
