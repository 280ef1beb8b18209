// The filters that work on one value.
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "engine/template/jinja/builtins.h"
#include "engine/template/jinja/print.h"
#include "engine/template/jinja/strings.h"

enum {
    DEFAULT_INDENT = 4
};

static struct value to_string(const struct call *call)
{
    return value_to_string(call->work, call->self);
}

static struct value mark_safe(const struct call *call)
{
    struct value string = to_string(call);
    string.is_markup = true;
    return string;
}

static struct value escape(const struct call *call)
{
    return string_escape(call->work, to_string(call));
}

static struct value trim(const struct call *call)
{
    return string_strip(call->work, to_string(call), call_optional_string(call, call->arguments[0]),
                        SIDE_BOTH);
}

static struct value change_case(const struct call *call)
{
    return string_change_case(call->work, to_string(call), call->builtin->variant);
}

static struct value replace(const struct call *call)
{
    struct work *work = call->work;
    return string_replace(work, to_string(call), value_to_string(work, call->arguments[0]),
                          value_to_string(work, call->arguments[1]),
                          call_integer(call, call->arguments[2], -1));
}

static struct value or_default(const struct call *call)
{
    bool is_missing = call->self.kind == VALUE_UNDEFINED ||
                      (value_is_true(call->arguments[1]) && !value_is_true(call->self));
    if (!is_missing) {
        return call->self;
    }
    return value_is_given(call->arguments[0]) ? call->arguments[0] : EMPTY_STRING;
}

// `width` is a string, or a number of spaces.
static struct value indentation(const struct call *call, struct value width)
{
    if (width.kind == VALUE_STRING) {
        return width;
    }
    struct value spaces = EMPTY_STRING;
    for (int64_t count = call_integer(call, width, DEFAULT_INDENT); count > 0; count--) {
        string_append(call->work, &spaces, value_string(" "));
    }
    return spaces;
}

static struct value indent(const struct call *call)
{
    struct value prefix = indentation(call, call->arguments[0]);
    struct value string = call_string(call, call->self);
    string_append(call->work, &string, value_string("\n"));
    struct value lines = string_lines(call->work, string);
    struct value result = EMPTY_STRING;
    for (size_t i = 0; i < lines.size; i++) {
        bool indents = i == 0 ? value_is_true(call->arguments[1])
                              : lines.items[i].size > 0 || value_is_true(call->arguments[2]);
        string_append(call->work, &result, value_string(i > 0 ? "\n" : ""));
        string_append(call->work, &result, indents ? prefix : EMPTY_STRING);
        string_append(call->work, &result, lines.items[i]);
    }
    return result;
}

// As transformers has it: json.dumps, with nothing escaped for HTML.
static struct value to_json(const struct call *call)
{
    struct value width = call->arguments[1];
    struct print_style style = {.is_json = true,
                                .is_ascii = value_is_true(call->arguments[0]),
                                .sorts_keys = value_is_true(call->arguments[3]),
                                .item_separator = value_string(", "),
                                .key_separator = value_string(": ")};
    if (value_is_given(width) && width.kind != VALUE_NONE) {
        style.indent = indentation(call, width);
        style.item_separator = value_string(",");
    }
    if (value_is_true(call->arguments[2])) {
        struct value separators = value_iterate(call->work, call->arguments[2]);
        if (separators.size != 2) {
            WORK_FAIL(call->work, "tojson needs two separators");
        }
        style.item_separator = call_string(call, separators.items[0]);
        style.key_separator = call_string(call, separators.items[1]);
    }
    return value_print(call->work, call->self, &style);
}

// None for a string that is no number.
static struct value read_number(struct work *work, struct value string)
{
    string = string_strip(work, string, NONE_VALUE, SIDE_BOTH);
    const char *text = string_terminated(work, string);
    if (string.size == 0 || strpbrk(text, "xX(")) { // C reads more than Python does
        return NONE_VALUE;
    }
    char *end = NULL;
    errno = 0;
    int64_t integer = strtoll(text, &end, 10);
    if (errno == 0 && end == text + string.size) {
        return value_integer(integer);
    }
    double real = strtod(text, &end);
    return end == text + string.size ? value_real(real) : NONE_VALUE;
}

static struct value to_number(const struct call *call)
{
    bool wants_real = call->builtin->variant == VALUE_REAL;
    struct value number = call->self;
    if (number.kind == VALUE_UNDEFINED) {
        value_reject(call->work, number, call->builtin->name);
    }
    if (number.kind == VALUE_STRING) {
        number = read_number(call->work, number);
    }
    if (!value_is_number(number) || (!wants_real && !isfinite(value_as_real(number)))) {
        if (value_is_given(call->arguments[0])) {
            return call->arguments[0];
        }
        number = value_integer(0);
    }
    if (wants_real) {
        return value_real(value_as_real(number));
    }
    if (number.kind == VALUE_REAL && fabs(number.real) >= (double)INT64_MAX) {
        WORK_FAIL(call->work, "an integer exceeds 64 bits");
    }
    return value_integer(number.kind == VALUE_REAL ? (int64_t)number.real : number.integer);
}

static struct value absolute(const struct call *call)
{
    bool is_negative = value_is_number(call->self) && signbit(value_as_real(call->self));
    struct call sign = *call;
    sign.builtin =
        builtin_find(jinja_operators, value_string(is_negative ? "a minus sign" : "a plus sign"));
    return sign.builtin->run(&sign);
}

const struct builtin jinja_filters[] = {
    {"string", "", to_string, 0},
    {"safe", "", mark_safe, 0},
    {"escape", "", escape, 0},
    {"e", "", escape, 0},
    {"trim", "chars", trim, 0},
    {"lower", "", change_case, CASE_LOWER},
    {"upper", "", change_case, CASE_UPPER},
    {"capitalize", "", change_case, CASE_CAPITALIZE},
    {"title", "", change_case, CASE_TITLE_FILTER},
    {"replace", "old new count", replace, 0},
    {"default", "default_value boolean", or_default, 0},
    {"d", "default_value boolean", or_default, 0},
    {"indent", "width first blank", indent, 0},
    {"tojson", "ensure_ascii indent separators sort_keys", to_json, 0},
    {"int", "default", to_number, VALUE_INTEGER},
    {"float", "default", to_number, VALUE_REAL},
    {"abs", "", absolute, 0},
    {0},
};
