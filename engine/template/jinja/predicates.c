// Jinja's tests, which follow `is`, and the comparisons.
#include "engine/template/jinja/builtins.h"
#include "engine/template/jinja/strings.h"

#define KIND(name) (1 << VALUE_##name)

enum {
    NUMBERS = KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL),
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(ITERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION),
};

enum {
    LESS = 1,
    EQUAL = 2,
    GREATER = 4,
};

static struct value is_kind(const struct call *call)
{
    return value_boolean(call->builtin->variant & (1 << call->self.kind));
}

static struct value is_truth(const struct call *call)
{
    return value_boolean(call->self.kind == VALUE_BOOLEAN &&
                         call->self.integer == call->builtin->variant);
}

static struct value is_equal(const struct call *call)
{
    bool equal = value_equal(call->work, call->self, call->arguments[0]);
    return value_boolean(equal == call->builtin->variant);
}

static struct value is_same(const struct call *call)
{
    struct value a = call->self;
    struct value b = call->arguments[0];
    return value_boolean(a.kind == b.kind && a.size == b.size && a.integer == b.integer);
}

static struct value is_ordered(const struct call *call)
{
    int accepted = call->builtin->variant;
    struct value a = accepted & LESS ? call->self : call->arguments[0];
    struct value b = accepted & LESS ? call->arguments[0] : call->self;
    return value_boolean(value_less(call->work, a, b) ||
                         ((accepted & EQUAL) && value_equal(call->work, a, b)));
}

static struct value is_in(const struct call *call)
{
    struct value container = call->arguments[0];
    if (container.kind == VALUE_STRING) {
        struct value part = call_string(call, call->self);
        return value_boolean(string_find(call->work, container, part, 0) != NOT_FOUND);
    }
    if (container.kind == VALUE_DICT) {
        return value_boolean(dict_find(call->work, container.dict, call->self));
    }
    struct value list = value_iterate(call->work, container);
    bool found = false;
    for (size_t i = 0; !found && i < list.size; i++) {
        found = value_equal(call->work, list.items[i], call->self);
    }
    return value_boolean(found);
}

// The variant is the remainder to look for, and the divisor is 2 unless one is given.
static struct value leaves_remainder(const struct call *call)
{
    struct call division = *call;
    division.builtin = builtin_find(jinja_operators, value_string("%"));
    if (!*call->builtin->parameters) {
        division.arguments[0] = value_integer(2);
    }
    return value_boolean(value_as_real(division.builtin->run(&division)) == call->builtin->variant);
}

const struct builtin jinja_tests[] = {
    {"==", "other", is_equal, true},
    {"eq", "other", is_equal, true},
    {"equalto", "other", is_equal, true},
    {"!=", "other", is_equal, false},
    {"ne", "other", is_equal, false},
    {"<", "other", is_ordered, LESS},
    {"lt", "other", is_ordered, LESS},
    {"lessthan", "other", is_ordered, LESS},
    {"<=", "other", is_ordered, LESS | EQUAL},
    {"le", "other", is_ordered, LESS | EQUAL},
    {">", "other", is_ordered, GREATER},
    {"gt", "other", is_ordered, GREATER},
    {"greaterthan", "other", is_ordered, GREATER},
    {">=", "other", is_ordered, GREATER | EQUAL},
    {"ge", "other", is_ordered, GREATER | EQUAL},
    {"in", "seq", is_in, 0},
    {"sameas", "other", is_same, 0},
    {"defined", "", is_kind, ~KIND(UNDEFINED)},
    {"undefined", "", is_kind, KIND(UNDEFINED)},
    {"none", "", is_kind, KIND(NONE)},
    {"boolean", "", is_kind, KIND(BOOLEAN)},
    {"integer", "", is_kind, KIND(INTEGER)},
    {"float", "", is_kind, KIND(REAL)},
    {"number", "", is_kind, NUMBERS},
    {"string", "", is_kind, KIND(STRING)},
    {"mapping", "", is_kind, KIND(DICT)},
    {"sequence", "", is_kind, SEQUENCES},
    {"iterable", "", is_kind, ITERABLES},
    {"callable", "", is_kind, CALLABLES},
    {"true", "", is_truth, true},
    {"false", "", is_truth, false},
    {"even", "", leaves_remainder, 0},
    {"odd", "", leaves_remainder, 1},
    {"divisibleby", "num", leaves_remainder, 0},
    {0},
};
