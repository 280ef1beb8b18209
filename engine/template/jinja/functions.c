// The global functions: Jinja's own, and those that transformers adds.
#include <stdio.h>
#include <time.h>

#include "base/clock.h"
#include "engine/template/jinja/builtins.h"
#include "engine/template/jinja/print.h"
#include "engine/template/jinja/strings.h"

enum {
    MAX_RANGE = 100000, // as in Jinja's sandbox
    DATE_BYTES = 1024,
};

static struct value range(const struct call *call)
{
    bool has_start = value_is_given(call->arguments[1]);
    int64_t at = has_start ? call_integer(call, call->arguments[0], 0) : 0;
    int64_t stop = call_integer(call, call->arguments[has_start], 0);
    int64_t step = call_integer(call, call->arguments[2], 1);
    if (step == 0) {
        WORK_FAIL(call->work, "the step of a range is 0");
    }
    struct value result = {.kind = VALUE_VIEW};
    while (step < 0 ? at > stop : at < stop) {
        if (result.size == MAX_RANGE) {
            WORK_FAIL(call->work, "a range has more than %d items", MAX_RANGE);
        }
        list_push(call->work, &result, value_integer(at));
        if (__builtin_add_overflow(at, step, &at)) {
            break;
        }
    }
    return result;
}

static void add_pairs(const struct call *call, struct dict *dict, struct value source)
{
    struct value pairs = source.kind == VALUE_DICT ? dict_pairs(call->work, source.dict)
                                                   : value_iterate(call->work, source);
    for (size_t i = 0; i < pairs.size; i++) {
        struct value pair = value_iterate(call->work, pairs.items[i]);
        if (pair.size != 2) {
            WORK_FAIL(call->work, "%s needs pairs", call->builtin->name);
        }
        dict_set(call->work, dict, pair.items[0], pair.items[1]);
    }
}

static struct value make_mapping(const struct call *call)
{
    struct value result = dict_new(call->work);
    for (size_t i = 0; i < call->positional.size; i++) {
        add_pairs(call, result.dict, call->positional.items[i]);
    }
    add_pairs(call, result.dict, call->named);
    result.kind = call->builtin->variant;
    return result;
}

static struct value raise_exception(const struct call *call)
{
    struct value message = value_to_string(call->work, call->arguments[0]);
    WORK_FAIL(call->work, "%.*s", STRING_ARGUMENTS(message));
}

// Python's time has microseconds and no zone. The C library knows the other directives.
static struct value strftime_now(const struct call *call)
{
    struct value format = call_string(call, call->arguments[0]);
    uint64_t now_us = clock_wall_us();
    time_t seconds = (time_t)(now_us / 1000000);
    struct tm local;
    localtime_r(&seconds, &local);

    char piece[DATE_BYTES];
    struct value portable = EMPTY_STRING;
    for (size_t at = 0, size = 1; at < format.size; at += size) {
        size = format.bytes[at] == '%' && at + 1 < format.size ? 2 : 1;
        struct value directive = string_part(format, at, at + size);
        if (value_is_string(directive, "%f")) {
            snprintf(piece, sizeof piece, "%06u", (unsigned)(now_us % 1000000));
            string_append(call->work, &portable, value_string(piece));
        } else if (!value_is_string(directive, "%z") && !value_is_string(directive, "%Z")) {
            string_append(call->work, &portable, directive);
        }
    }
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" // it takes no arguments that could mismatch
    size_t size = strftime(piece, sizeof piece, string_terminated(call->work, portable), &local);
#pragma GCC diagnostic pop
    if (size == 0 && portable.size > 0) {
        WORK_FAIL(call->work, "a date takes more than %d bytes", DATE_BYTES - 1);
    }
    struct value date = EMPTY_STRING;
    string_append(call->work, &date, value_bytes(piece, size));
    return date;
}

const struct builtin jinja_functions[] = {
    {"range", "start stop step", range, 0},
    {"dict", ANY_ARGUMENTS, make_mapping, VALUE_DICT},
    {"namespace", ANY_ARGUMENTS, make_mapping, VALUE_NAMESPACE},
    {"raise_exception", "message", raise_exception, 0},
    {"strftime_now", "format", strftime_now, 0},
    {0},
};
