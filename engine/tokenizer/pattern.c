#include "engine/tokenizer/pattern.h"

#include "base/status.h"
#include "engine/tokenizer/dialect.h"

static kvf_status fail_with_pcre2(kvf_status status, const char *what, int error)
{
    PCRE2_UCHAR message[128] = {0};
    pcre2_get_error_message(error, message, sizeof message);
    return FAIL(status, "%s: %s", what, (const char *)message);
}

kvf_status pattern_from_literal(struct pattern *pattern, struct span literal)
{
    if (literal.size == 0) {
        return FAIL(KVF_UNSUPPORTED, "an empty pattern is not supported");
    }
    buffer_append(&pattern->literal, literal.text, literal.size);
    return pattern->literal.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status compile(struct pattern *pattern, struct span expression)
{
    int error = 0;
    PCRE2_SIZE offset = 0;
    pattern->code = pcre2_compile((PCRE2_SPTR)expression.text, expression.size,
                                  PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, NULL);
    if (!pattern->code) {
        return fail_with_pcre2(KVF_CORRUPT, "a regular expression is malformed", error);
    }
    // Where the system forbids generated code, the interpreter gives the same matches.
    pattern->has_machine_code = pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE) == 0;
    pattern->limits = pcre2_match_context_create(NULL);
    if (!pattern->limits) {
        return FAIL_NO_MEMORY();
    }
    // Backing out of a long run of spaces counts once for each, which the default would not allow.
    pcre2_set_match_limit(pattern->limits, UINT32_MAX);
    pcre2_set_depth_limit(pattern->limits, UINT32_MAX);
    return KVF_OK;
}

kvf_status pattern_from_regex(struct pattern *pattern, struct span expression)
{
    struct buffer translated = {0};
    buffer_printf(&translated, "(*LF)"); // what ends a line is otherwise the packager's choice
    kvf_status status = dialect_translate(expression, &translated);
    if (status == KVF_OK) {
        status = compile(pattern, span_of_buffer(&translated));
    }
    buffer_free(&translated);
    return status;
}

void pattern_free(struct pattern *pattern)
{
    buffer_free(&pattern->literal);
    pcre2_code_free(pattern->code);
    pcre2_match_context_free(pattern->limits);
}

kvf_status search_begin(struct search *search, const struct pattern *pattern, struct span text)
{
    search->start = 0;
    search->end = 0;
    search->pattern = pattern;
    search->subject = text;
    search->has_matched = false;
    if (!pattern->code) {
        return KVF_OK;
    }
    if (!search->match) {
        search->match = pcre2_match_data_create(1, NULL);
    }
    search->subject = unicode_with_stand_ins(text, &search->stand_ins);
    return !search->match || search->stand_ins.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status find_literal(struct search *search)
{
    const struct buffer *literal = &search->pattern->literal;
    struct span rest = span_part(search->subject, search->end, search->subject.size);
    const char *found = memmem(rest.text, rest.size, literal->data, literal->size);
    if (!found) {
        return KVF_MISS;
    }
    search->start = found - search->subject.text;
    search->end = search->start + literal->size;
    return KVF_OK;
}

static kvf_status find_regex(struct search *search, size_t from)
{
    const struct pattern *pattern = search->pattern;
    PCRE2_SPTR subject = (PCRE2_SPTR)search->subject.text;
    int result = PCRE2_ERROR_JIT_STACKLIMIT;
    if (pattern->has_machine_code) {
        result = pcre2_jit_match(pattern->code, subject, search->subject.size, from, 0,
                                 search->match, pattern->limits);
    }
    // A group that repeats outgrows the small stack. The interpreter backtracks on the heap.
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
        result = pcre2_match(pattern->code, subject, search->subject.size, from,
                             PCRE2_NO_JIT | PCRE2_NO_UTF_CHECK, search->match, pattern->limits);
    }
    if (result == PCRE2_ERROR_NOMATCH) {
        return KVF_MISS;
    }
    if (result < 0) {
        return fail_with_pcre2(KVF_INVALID, "the tokenizer cannot split this text", result);
    }
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(search->match);
    search->start = bounds[0];
    search->end = bounds[1];
    return KVF_OK;
}

kvf_status search_next(struct search *search)
{
    if (!search->pattern->code) {
        return find_literal(search);
    }
    size_t from = search->end;
    TRY(find_regex(search, from));
    // An empty match counts, unless it touches the match before.
    if (search->has_matched && search->end == from) {
        if (from == search->subject.size) {
            return KVF_MISS;
        }
        TRY(find_regex(search, from + utf8_size(search->subject.text[from])));
    }
    search->has_matched = true;
    return KVF_OK;
}

void search_free(struct search *search)
{
    buffer_free(&search->stand_ins);
    pcre2_match_data_free(search->match);
}
