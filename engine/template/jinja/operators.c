// Arithmetic and concatenation. The comparisons are with the tests.
#include <math.h>

#include "engine/template/jinja/builtins.h"
#include "engine/template/jinja/print.h"
#include "engine/template/jinja/strings.h"

enum {
    FLOOR_DIVIDE = 'f' // the other variants are the operators' own characters
};

static bool is_sequence(struct value value)
{
    return value.kind == VALUE_STRING || value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

static struct value join(struct work *work, struct value a, struct value b)
{
    if (a.kind != VALUE_STRING) {
        list_extend(work, &a, b.items, b.size);
        return a;
    }
    if (a.is_markup || b.is_markup) {
        a = string_escape(work, a);
        b = string_escape(work, b);
    }
    string_append(work, &a, b);
    return a;
}

static struct value repeat(struct work *work, struct value sequence, int64_t count)
{
    struct value result = sequence;
    result.size = 0;
    for (int64_t i = 0; i < count && sequence.size > 0; i++) {
        result = join(work, result, sequence);
    }
    return result;
}

// Python's quotient is rounded down, and its remainder has the divisor's sign.
static struct value integer_arithmetic(struct work *work, int operation, int64_t a, int64_t b)
{
    int64_t result = 0;
    bool overflows = false;
    if (operation == '+') {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (operation == '-') {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (operation == '*') {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else if (a == INT64_MIN && b == -1) {
        overflows = true;
    } else {
        bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
        result = operation == '%' ? a % b + (rounds_up ? b : 0) : a / b - rounds_up;
    }
    if (overflows) {
        WORK_FAIL(work, "an integer exceeds 64 bits");
    }
    return value_integer(result);
}

static double real_arithmetic(int operation, double a, double b)
{
    switch (operation) {
    case '+':
        return a + b;
    case '-':
        return a - b;
    case '*':
        return a * b;
    case '/':
        return a / b;
    default:
        break;
    }
    double rest = fmod(a, b);
    rest = copysign(rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest, b);
    return operation == '%' ? rest : round((a - rest) / b);
}

static struct value arithmetic(const struct call *call)
{
    int operation = call->builtin->variant;
    struct value a = call->self;
    struct value b = call->arguments[0];
    if (operation == '+' && a.kind == b.kind && is_sequence(a)) {
        return join(call->work, a, b);
    }
    if (operation == '*' && is_sequence(a) && value_is_integral(b)) {
        return repeat(call->work, a, b.integer);
    }
    if (operation == '*' && is_sequence(b) && value_is_integral(a)) {
        return repeat(call->work, b, a.integer);
    }
    if (!value_is_number(a) || !value_is_number(b)) {
        bool suits = value_is_number(a) || (operation == '+' && is_sequence(a));
        value_reject(call->work, suits ? b : a, call->builtin->name);
    }
    if (!value_is_true(b) && (operation == '/' || operation == '%' || operation == FLOOR_DIVIDE)) {
        WORK_FAIL(call->work, "division by zero");
    }
    if (value_is_integral(a) && value_is_integral(b) && operation != '/') {
        return integer_arithmetic(call->work, operation, a.integer, b.integer);
    }
    return value_real(real_arithmetic(operation, value_as_real(a), value_as_real(b)));
}

static struct value concatenate(const struct call *call)
{
    struct value result = value_to_string(call->work, call->self);
    string_append(call->work, &result, value_to_string(call->work, call->arguments[0]));
    result.is_markup = false;
    return result;
}

static struct value apply_sign(const struct call *call)
{
    int sign = call->builtin->variant;
    if (!value_is_number(call->self)) {
        value_reject(call->work, call->self, call->builtin->name);
    }
    return call->self.kind == VALUE_REAL
               ? value_real(sign * call->self.real)
               : integer_arithmetic(call->work, '*', sign, call->self.integer);
}

static struct value negate(const struct call *call)
{
    return value_boolean(!value_is_true(call->self));
}

const struct builtin jinja_operators[] = {
    {"+", "other", arithmetic, '+'},
    {"-", "other", arithmetic, '-'},
    {"*", "other", arithmetic, '*'},
    {"/", "other", arithmetic, '/'},
    {"//", "other", arithmetic, FLOOR_DIVIDE},
    {"%", "other", arithmetic, '%'},
    {"~", "other", concatenate, 0},
    {"a plus sign", "", apply_sign, 1},
    {"a minus sign", "", apply_sign, -1},
    {"not", "", negate, 0},
    {"a slice", "start stop step", value_slice, 0},
    {0},
};
