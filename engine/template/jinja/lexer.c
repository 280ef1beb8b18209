#include "engine/template/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "engine/template/jinja/strings.h"

struct lexer {
    struct work *work;
    const char *start;
    const char *at;
    const char *end;     // where a NUL follows the source
    const char *counted; // work->line is the line of this byte
    const struct lexeme **tail;
};

static void count_lines(struct lexer *lexer)
{
    for (; lexer->counted < lexer->at; lexer->counted++) {
        lexer->work->line += *lexer->counted == '\n';
    }
}

static struct lexeme *emit(struct lexer *lexer, enum lexeme_kind kind, struct value value)
{
    struct lexeme *lexeme = work_allocate(lexer->work, sizeof *lexeme);
    value.room = NULL; // renderings share it, so none may grow it in place
    *lexeme = (struct lexeme){.kind = kind, .line = lexer->work->line, .value = value};
    *lexer->tail = lexeme;
    lexer->tail = &lexeme->next;
    return lexeme;
}

static struct value rest(const struct lexer *lexer)
{
    return value_bytes(lexer->at, lexer->end - lexer->at);
}

static bool skip(struct lexer *lexer, const char *text)
{
    bool found = strncmp(lexer->at, text, strlen(text)) == 0;
    lexer->at += found ? strlen(text) : 0;
    return found;
}

static void skip_space(struct lexer *lexer)
{
    lexer->at = string_strip(lexer->work, rest(lexer), NONE_VALUE, SIDE_LEFT).bytes;
}

// `closing` is }}, %} or #}. Takes it with its sign, and the white space that goes with it.
static bool skip_closing(struct lexer *lexer, const char *closing)
{
    const char *before = lexer->at;
    bool is_block = *closing != '}';
    bool strips = skip(lexer, "-");
    bool keeps = !strips && is_block && skip(lexer, "+");
    if (!skip(lexer, closing)) {
        lexer->at = before;
        return false;
    }
    if (strips) {
        skip_space(lexer);
    } else if (is_block && !keeps) {
        skip(lexer, "\n");
    }
    return true;
}

static int32_t read_code(struct lexer *lexer, int base, int min_digits, int max_digits)
{
    static const char digits[] = "0123456789abcdef";
    int64_t code = 0;
    int count = 0;
    for (; count < max_digits; count++, lexer->at++) {
        const char *digit = memchr(digits, tolower((unsigned char)*lexer->at), base);
        if (!digit) {
            break;
        }
        code = code * base + (digit - digits);
    }
    if (count < min_digits || code > INT32_MAX || !utf8proc_codepoint_valid((int32_t)code)) {
        WORK_FAIL(lexer->work, "a string has a bad escape");
    }
    return (int32_t)code;
}

// After the backslash, which stays if it starts no escape.
static int32_t read_escape(struct lexer *lexer)
{
    static const char letters[] = "\\'\"abfnrtv";
    static const char characters[] = "\\'\"\a\b\f\n\r\t\v";
    const char *letter = memchr(letters, *lexer->at, sizeof letters - 1);
    if (letter) {
        lexer->at++;
        return characters[letter - letters];
    }
    int hex_digits = skip(lexer, "x") ? 2 : skip(lexer, "u") ? 4 : skip(lexer, "U") ? 8 : 0;
    if (hex_digits > 0) {
        return read_code(lexer, 16, hex_digits, hex_digits);
    }
    if (*lexer->at == 'N') {
        WORK_REFUSE(lexer->work, "the escape '%s'", "\\N");
    }
    return *lexer->at >= '0' && *lexer->at <= '7' ? read_code(lexer, 8, 1, 3) : '\\';
}

static void lex_string(struct lexer *lexer)
{
    char quote = *lexer->at++;
    struct value string = EMPTY_STRING;
    while (*lexer->at != quote) {
        if (lexer->at == lexer->end) {
            WORK_FAIL(lexer->work, "a string is not closed");
        }
        if (!skip(lexer, "\\")) {
            string_append(lexer->work, &string, value_bytes(lexer->at++, 1));
        } else if (!skip(lexer, "\n")) {
            string_append_code_point(lexer->work, &string, read_escape(lexer));
        }
    }
    lexer->at++;
    emit(lexer, LEXEME_STRING, string);
}

static void lex_number(struct lexer *lexer)
{
    bool is_index = lexer->at[-1] == '.'; // as in pairs.0.1
    char *end = NULL;
    errno = 0;
    struct value number = value_integer(strtoll(lexer->at, &end, 10));
    if (!is_index &&
        ((*end == '.' && isdigit((unsigned char)end[1])) || *end == 'e' || *end == 'E')) {
        char *real_end = NULL;
        double real = strtod(lexer->at, &real_end);
        number = real_end > end ? value_real(real) : number;
        end = real_end;
    }
    if (number.kind == VALUE_INTEGER && errno != 0) {
        WORK_FAIL(lexer->work, "an integer exceeds 64 bits");
    }
    lexer->at = end;
    emit(lexer, LEXEME_NUMBER, number);
}

static void lex_name(struct lexer *lexer)
{
    const char *start = lexer->at;
    while (isalnum((unsigned char)*lexer->at) || *lexer->at == '_') {
        lexer->at++;
    }
    emit(lexer, LEXEME_NAME, value_bytes(start, lexer->at - start));
}

// Returns how it changes the number of open brackets.
static int lex_symbol(struct lexer *lexer)
{
    static const char *const symbols[] = {"==", "!=", "<=", ">=", "//", "**", "+", "-", "*",
                                          "/",  "%",  "~",  "<",  ">",  "=",  ".", ",", ":",
                                          "|",  "(",  ")",  "[",  "]",  "{",  "}"};
    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        if (skip(lexer, symbols[i])) {
            emit(lexer, LEXEME_SYMBOL, value_string(symbols[i]));
            return (strchr("([{", *symbols[i]) != NULL) - (strchr(")]}", *symbols[i]) != NULL);
        }
    }
    size_t size = 0;
    string_next(lexer->work, rest(lexer), &size);
    WORK_FAIL(lexer->work, "'%.*s' is unexpected", (int)size, lexer->at);
}

static void lex_tag(struct lexer *lexer, const char *opening, const char *closing)
{
    emit(lexer, LEXEME_SYMBOL, value_string(opening));
    for (int brackets = 0;;) {
        skip_space(lexer);
        if (lexer->at == lexer->end) {
            WORK_FAIL(lexer->work, "'%s' is missing", closing);
        }
        count_lines(lexer);
        unsigned char first = *lexer->at;
        if (brackets <= 0 && skip_closing(lexer, closing)) {
            emit(lexer, LEXEME_SYMBOL, value_string(closing));
            return;
        }
        if (first == '"' || first == '\'') {
            lex_string(lexer);
        } else if (isdigit(first)) {
            lex_number(lexer);
        } else if (isalpha(first) || first == '_') {
            lex_name(lexer);
        } else {
            brackets += lex_symbol(lexer);
        }
    }
}

static void skip_comment(struct lexer *lexer)
{
    while (!skip_closing(lexer, "#}")) {
        if (lexer->at++ == lexer->end) {
            WORK_FAIL(lexer->work, "'#}' is missing");
        }
    }
}

// Drops the white space between the start of a line and a block.
static struct value strip_indent(const struct lexer *lexer, struct value text)
{
    const char *newline = memrchr(text.bytes, '\n', text.size);
    size_t start = newline ? (size_t)(newline + 1 - text.bytes) : 0;
    bool starts_line = newline || text.bytes == lexer->start || text.bytes[-1] == '\n';
    bool is_blank = string_strip(lexer->work, text, NONE_VALUE, SIDE_RIGHT).size <= start;
    return starts_line && is_blank ? string_part(text, 0, start) : text;
}

// Up to the next tag and past its opening. Returns the character after the brace, or else 0.
static char lex_text(struct lexer *lexer)
{
    const char *start = lexer->at;
    char tag = 0;
    while (lexer->at < lexer->end && !tag) {
        if (*lexer->at++ == '{' && *lexer->at && strchr("{%#", *lexer->at)) {
            tag = *lexer->at++;
        }
    }
    struct value text = value_bytes(start, lexer->at - start - (tag ? 2 : 0));
    if (tag && skip(lexer, "-")) {
        text = string_strip(lexer->work, text, NONE_VALUE, SIDE_RIGHT);
    } else if (tag && !skip(lexer, "+") && tag != '{') {
        text = strip_indent(lexer, text);
    }
    if (text.size > 0) {
        emit(lexer, LEXEME_TEXT, text);
    }
    count_lines(lexer);
    return tag;
}

// Jinja takes every kind of line ending as \n, and drops the last.
static struct value normalise(struct work *work, struct value source)
{
    work->line = 1;
    for (size_t offset = 0; offset < source.size;) {
        int32_t code = string_next(work, source, &offset);
        if (code < 0) {
            WORK_FAIL(work, "the template is not UTF-8");
        }
        work->line += code == '\n';
    }
    work->line = 1;
    source = string_replace(work, source, value_string("\r\n"), value_string("\n"), -1);
    source = string_replace(work, source, value_string("\r"), value_string("\n"), -1);
    source.size -= source.size > 0 && source.bytes[source.size - 1] == '\n';
    return source;
}

const struct lexeme *jinja_lex(struct work *work, struct value source)
{
    source = normalise(work, source);
    const char *text = string_terminated(work, source);
    const struct lexeme *first = NULL;
    struct lexer lexer = {.work = work,
                          .start = text,
                          .at = text,
                          .end = text + source.size,
                          .counted = text,
                          .tail = &first};
    for (char tag = 0; (tag = lex_text(&lexer));) {
        if (tag == '#') {
            skip_comment(&lexer);
        } else {
            lex_tag(&lexer, tag == '{' ? "{{" : "{%", tag == '{' ? "}}" : "%}");
        }
    }
    struct lexeme *last = emit(&lexer, LEXEME_END, value_string("the end"));
    last->next = last;
    return first;
}
