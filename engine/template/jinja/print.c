#include "engine/template/jinja/print.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "engine/template/jinja/strings.h"

enum {
    PIECE_BYTES = 40,
    FORMAT_COST_BYTES = 256, // what a call of snprintf is charged as
    FIRST_PLAIN_EXPONENT = -4,
    LAST_PLAIN_EXPONENT = 15,
};

struct printer {
    struct work *work;
    const struct print_style *style;
    struct value text;
    unsigned level;
};

static void print(struct printer *printer, struct value value);

static void put(struct printer *printer, const char *text)
{
    string_append(printer->work, &printer->text, value_string(text));
}

// The fewest digits that read back as the same number.
static void print_real(struct printer *printer, double real)
{
    bool is_json = printer->style->is_json;
    if (isnan(real)) {
        put(printer, is_json ? "NaN" : "nan");
        return;
    }
    if (isinf(real)) {
        put(printer, real < 0 ? "-" : "");
        put(printer, is_json ? "Infinity" : "inf");
        return;
    }
    char piece[PIECE_BYTES];
    int decimals = -1;
    do {
        work_step(printer->work, FORMAT_COST_BYTES);
        snprintf(piece, sizeof piece, "%.*e", ++decimals, real);
    } while (decimals < DBL_DECIMAL_DIG - 1 && strtod(piece, NULL) != real);
    int exponent = (int)strtol(strchr(piece, 'e') + 1, NULL, 10);
    if (exponent >= FIRST_PLAIN_EXPONENT && exponent <= LAST_PLAIN_EXPONENT) {
        snprintf(piece, sizeof piece, "%.*f", MAX(decimals - exponent, 1), real);
    }
    put(printer, piece);
}

static bool needs_escape(const struct print_style *style, int32_t code, char quote)
{
    if (code < ' ' || code == quote || code == '\\') {
        return true;
    }
    if (code <= '~' || style->is_json) {
        return code > '~' && style->is_ascii;
    }
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_CN || category >= UTF8PROC_CATEGORY_ZS; // Z* and C*
}

static void print_escape(struct printer *printer, uint32_t code)
{
    static const char characters[] = "\\'\"\n\r\t\b\f";
    static const char letters[] = "\\'\"nrtbf";
    bool is_json = printer->style->is_json;
    bool has_letter = code > 0 && code < 0x80 && (is_json || (code != '\b' && code != '\f'));
    const char *known = has_letter ? strchr(characters, (int)code) : NULL;
    char piece[PIECE_BYTES];
    if (known) {
        snprintf(piece, sizeof piece, "\\%c", letters[known - characters]);
    } else if (code <= 0xff && !is_json) {
        snprintf(piece, sizeof piece, "\\x%02x", code);
    } else if (code <= 0xffff) {
        snprintf(piece, sizeof piece, "\\u%04x", code);
    } else if (is_json) {
        code -= 0x10000; // as a surrogate pair
        snprintf(piece, sizeof piece, "\\u%04x\\u%04x", 0xd800 + code / 1024, 0xdc00 + code % 1024);
    } else {
        snprintf(piece, sizeof piece, "\\U%08x", code);
    }
    put(printer, piece);
}

static void print_quoted(struct printer *printer, struct value string)
{
    bool is_double = printer->style->is_json || (memchr(string.bytes, '\'', string.size) &&
                                                 !memchr(string.bytes, '"', string.size));
    const char *quote = is_double ? "\"" : "'";
    size_t copied = 0;
    put(printer, quote);
    for (size_t at = 0, next = 0; at < string.size; at = next) {
        int32_t code = string_next(printer->work, string, &next);
        if (needs_escape(printer->style, code, *quote)) {
            string_append(printer->work, &printer->text, string_part(string, copied, at));
            print_escape(printer, (uint32_t)code);
            copied = next;
        }
    }
    string_append(printer->work, &printer->text, string_part(string, copied, string.size));
    put(printer, quote);
}

static void break_line(struct printer *printer)
{
    if (printer->style->indent.kind == VALUE_STRING) {
        put(printer, "\n");
        for (unsigned i = 0; i < printer->level; i++) {
            string_append(printer->work, &printer->text, printer->style->indent);
        }
    }
}

static void print_key(struct printer *printer, struct value key)
{
    bool needs_quotes = printer->style->is_json && key.kind != VALUE_STRING;
    if (needs_quotes && key.kind == VALUE_TUPLE) {
        value_reject(printer->work, key, "JSON as a key");
    }
    put(printer, needs_quotes ? "\"" : "");
    print(printer, key);
    put(printer, needs_quotes ? "\"" : "");
    string_append(printer->work, &printer->text, printer->style->key_separator);
}

// `keys` is NULL but for a dict.
static void print_items(struct printer *printer, const char *opening, const struct value *keys,
                        struct value values, const char *closing)
{
    bool sorts = keys && printer->style->sorts_keys;
    struct value order = sorts ? list_order(printer->work, *keys, false) : EMPTY_LIST;
    work_enter(printer->work);
    put(printer, opening);
    printer->level++;
    for (size_t i = 0; i < values.size; i++) {
        size_t position = sorts ? (size_t)order.items[i].integer : i;
        if (i > 0) {
            string_append(printer->work, &printer->text, printer->style->item_separator);
        }
        break_line(printer);
        if (keys) {
            print_key(printer, keys->items[position]);
        }
        print(printer, values.items[position]);
    }
    printer->level--;
    if (values.size > 0) {
        break_line(printer);
    }
    put(printer, closing);
    work_leave(printer->work);
}

static void print(struct printer *printer, struct value value)
{
    static const char *const truths[2][2] = {{"False", "True"}, {"false", "true"}};
    bool is_json = printer->style->is_json;
    if (value.kind == VALUE_STRING) {
        print_quoted(printer, value);
    } else if (value.kind == VALUE_NONE) {
        put(printer, is_json ? "null" : "None");
    } else if (value.kind == VALUE_BOOLEAN) {
        put(printer, truths[is_json][value.integer]);
    } else if (value.kind == VALUE_INTEGER) {
        char piece[PIECE_BYTES];
        snprintf(piece, sizeof piece, "%" PRId64, value.integer);
        put(printer, piece);
    } else if (value.kind == VALUE_REAL) {
        print_real(printer, value.real);
    } else if (value.kind == VALUE_DICT) {
        print_items(printer, "{", &value.dict->keys, value.dict->values, "}");
    } else if (value.kind == VALUE_TUPLE && !is_json) {
        print_items(printer, "(", NULL, value, value.size == 1 ? ",)" : ")");
    } else if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE) {
        print_items(printer, "[", NULL, value, "]");
    } else if (value.kind == VALUE_UNDEFINED && !is_json) {
        put(printer, "Undefined");
    } else {
        value_reject(printer->work, value, is_json ? "JSON" : "printing");
    }
}

struct value value_print(struct work *work, struct value value, const struct print_style *style)
{
    struct printer printer = {.work = work, .style = style, .text = EMPTY_STRING};
    print(&printer, value);
    return printer.text;
}

struct value value_to_string(struct work *work, struct value value)
{
    if (value.kind == VALUE_STRING) {
        return value;
    }
    if (value.kind == VALUE_UNDEFINED) {
        return EMPTY_STRING;
    }
    struct print_style python = {.item_separator = value_string(", "),
                                 .key_separator = value_string(": ")};
    return value_print(work, value, &python);
}
