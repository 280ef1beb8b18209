#include "engine/tokenizer/dialect.h"

#include <ctype.h>

#include "base/status.h"
#include "engine/tokenizer/fields.h"

// Unicode's White_Space. PCRE2's own \s also takes U+180E.
#define SPACES                                                                                     \
    "\\x{20}\\x{85}\\x{a0}\\x{1680}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"                  \
    "\\x{2000}-\\x{200a}\\t-\\r"

struct translation {
    const char *next; // ends with a NUL
    bool in_class;
    struct buffer *out;
};

static const char *const shared_groups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static kvf_status refuse(const struct translation *translation, size_t size)
{
    struct span construct = {translation->next, strnlen(translation->next, size)};
    return FAIL(KVF_UNSUPPORTED, "%.*s in a regular expression is not supported",
                SPAN_SHOWN(construct));
}

static kvf_status keep(struct translation *translation, size_t size)
{
    buffer_append(translation->out, translation->next, size);
    translation->next += size;
    return KVF_OK;
}

static kvf_status rewrite(struct translation *translation, size_t size, const char *text)
{
    buffer_append(translation->out, text, strlen(text));
    translation->next += size;
    return KVF_OK;
}

// \p{Lu} or \x{a0}. Of the properties only general categories pass: scripts have other extents.
static kvf_status translate_braced(struct translation *translation)
{
    const char *escape = translation->next;
    size_t end = strcspn(escape, "}");
    bool is_category = end <= strlen("\\p{Lu") && escape[2] == '{' && escape[3] != '\0' &&
                       strchr("LMNPSZC", escape[3]);
    if (escape[2] != '{' || escape[end] != '}') {
        return refuse(translation, 2);
    }
    return escape[1] == 'x' || is_category ? keep(translation, end + 1)
                                           : refuse(translation, end + 1);
}

static kvf_status translate_escape(struct translation *translation)
{
    const char *escape = translation->next;
    switch (escape[1]) {
    case 's':
        return rewrite(translation, 2, translation->in_class ? SPACES : "[" SPACES "]");
    case 'S':
        return translation->in_class ? refuse(translation, 2)
                                     : rewrite(translation, 2, "[^" SPACES "]");
    case 'v':
        return rewrite(translation, 2, "\\x{b}");
    case 'u':
        if (strspn(escape + 2, "0123456789abcdefABCDEF") < 4) {
            return refuse(translation, 2);
        }
        buffer_printf(translation->out, "\\x{%.4s}", escape + 2);
        return rewrite(translation, strlen("\\u0000"), "");
    case 'x':
        // Above \x7f Oniguruma means a byte, and PCRE2 a character.
        if (escape[2] >= '0' && escape[2] <= '7' && isxdigit((uint8_t)escape[3])) {
            return keep(translation, strlen("\\x00"));
        }
        return translate_braced(translation);
    case 'p':
    case 'P':
        return translate_braced(translation);
    default:
        if (escape[1] == '\0' || (isalnum((uint8_t)escape[1]) && !strchr("dDfnrtAz", escape[1]))) {
            return refuse(translation, 2);
        }
        return keep(translation, 2);
    }
}

static kvf_status translate_in_class(struct translation *translation)
{
    // To Oniguruma these are a class within a class, and an intersection.
    if (*translation->next == '[' || starts_with(translation->next, "&&")) {
        return refuse(translation, 2);
    }
    translation->in_class = *translation->next != ']';
    return keep(translation, 1);
}

static kvf_status translate_group(struct translation *translation)
{
    for (size_t i = 0; i < COUNT_OF(shared_groups); i++) {
        if (starts_with(translation->next, shared_groups[i])) {
            return keep(translation, strlen(shared_groups[i]));
        }
    }
    bool is_plain = translation->next[1] != '?' && translation->next[1] != '*';
    return is_plain ? keep(translation, 1) : refuse(translation, 3);
}

// Oniguruma has {,n}, and takes the + of {n,m}+ and the ? of {n}? for a second repetition.
static kvf_status translate_count(struct translation *translation)
{
    const char *count = translation->next;
    size_t end = 1 + strspn(count + 1, "0123456789,");
    if (count[end] != '}') {
        return rewrite(translation, 1, "\\{");
    }
    bool is_repeated = count[end + 1] == '+' || (count[end + 1] == '?' && !memchr(count, ',', end));
    if (count[1] == ',' || is_repeated) {
        return refuse(translation, end + 1 + is_repeated);
    }
    return keep(translation, end + 1);
}

static kvf_status translate_next(struct translation *translation)
{
    const char *next = translation->next;
    if (*next == '\\') {
        return translate_escape(translation);
    }
    if (translation->in_class) {
        return translate_in_class(translation);
    }
    if (*next == '[') {
        size_t size = next[1] == '^' ? 2 : 1;
        translation->in_class = true;
        return keep(translation, size + (next[size] == ']'));
    }
    if (*next == '(') {
        return translate_group(translation);
    }
    return *next == '{' ? translate_count(translation) : keep(translation, 1);
}

kvf_status dialect_translate(struct span expression, struct buffer *translated)
{
    struct buffer terminated = {0};
    for (size_t i = 0; i < expression.size; i++) {
        bool is_nul = expression.text[i] == '\0';
        buffer_append(&terminated, is_nul ? "\\x00" : expression.text + i, is_nul ? 4 : 1);
    }
    buffer_append(&terminated, "", 1);
    struct translation translation = {.next = terminated.data, .out = translated};
    kvf_status status = terminated.failed ? FAIL_NO_MEMORY() : KVF_OK;
    while (status == KVF_OK && *translation.next) {
        status = translate_next(&translation);
    }
    buffer_free(&terminated);
    return status == KVF_OK && translated->failed ? FAIL_NO_MEMORY() : status;
}
