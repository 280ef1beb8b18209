// Parses an operand: a literal or a variable, with its subscripts, calls, filters and tests.
#include "engine/template/jinja/parser.h"

// From after the opening bracket, up to and including `closing`.
static struct node *parse_items(struct parser *parser, const char *closing)
{
    struct node *first = NULL;
    struct node **tail = &first;
    while (!parser_skip(parser, closing)) {
        struct value keyword = NONE_VALUE;
        if (lexeme_is(parser->at, "*") || lexeme_is(parser->at, "**")) {
            WORK_REFUSE(parser->work, "unpacking with '%.*s'", STRING_ARGUMENTS(parser->at->value));
        }
        if (*closing == ')' && lexeme_is(parser->at->next, "=")) {
            keyword = parser_name(parser);
            parser_take(parser);
        }
        *tail = parser_expression(parser);
        (*tail)->keyword = keyword;
        tail = &(*tail)->next;
        if (*closing == '}') {
            parser_expect(parser, ":");
            *tail = parser_expression(parser);
            tail = &(*tail)->next;
        }
        if (!parser_skip(parser, ",") && !lexeme_is(parser->at, closing)) {
            parser_fail(parser, closing);
        }
    }
    return first;
}

static struct node *parse_variable(struct parser *parser)
{
    struct value name = parser_take(parser);
    if (value_is_string(name, "true") || value_is_string(name, "True")) {
        return parser_constant(parser, value_boolean(true));
    }
    if (value_is_string(name, "false") || value_is_string(name, "False")) {
        return parser_constant(parser, value_boolean(false));
    }
    if (value_is_string(name, "none") || value_is_string(name, "None")) {
        return parser_constant(parser, NONE_VALUE);
    }
    struct node *node = parser_node(parser, NODE_VARIABLE, NULL);
    node->value = name;
    dict_set(parser->work, parser->names_read, name, NONE_VALUE);
    bool is_special = value_is_string(name, "varargs") || value_is_string(name, "kwargs");
    bool is_called = lexeme_is(parser->at, "(");
    if ((is_special && parser->in_macro) || (is_called && !builtin_find(jinja_functions, name))) {
        dict_set(parser->work, parser->names_needed, name, value_integer(node->line));
    }
    return node;
}

static struct node *parse_primary(struct parser *parser)
{
    if (parser->at->kind == LEXEME_NAME) {
        return parse_variable(parser);
    }
    if (parser->at->kind == LEXEME_NUMBER) {
        return parser_constant(parser, parser_take(parser));
    }
    if (parser->at->kind == LEXEME_STRING) {
        struct value string = parser_take(parser);
        while (parser->at->kind == LEXEME_STRING) {
            string_append(parser->work, &string, parser_take(parser));
        }
        return parser_constant(parser, value_bytes(string.bytes, string.size)); // without its room
    }
    if (parser_skip(parser, "(")) {
        struct node *node = lexeme_is(parser->at, ")") ? parser_node(parser, NODE_TUPLE, NULL)
                                                       : parser_tuple(parser, parser_expression);
        parser_expect(parser, ")");
        return node;
    }
    bool is_list = parser_skip(parser, "[");
    if (!is_list && !parser_skip(parser, "{")) {
        parser_fail(parser, "an expression");
    }
    struct node *node = parser_node(parser, is_list ? NODE_LIST : NODE_DICT, NULL);
    node->arguments = parse_items(parser, is_list ? "]" : "}");
    return node;
}

static struct node *parse_bound(struct parser *parser)
{
    bool is_empty = lexeme_is(parser->at, ":") || lexeme_is(parser->at, "]");
    return is_empty ? parser_constant(parser, NONE_VALUE) : parser_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *subject)
{
    struct node *key = lexeme_is(parser->at, ":") ? parse_bound(parser) : parser_expression(parser);
    for (struct node *last = key; parser_skip(parser, ":"); last = last->next) {
        last->next = parse_bound(parser);
    }
    parser_expect(parser, "]");
    if (key->next) {
        return parser_operate(parser, "a slice", subject, key);
    }
    struct node *node = parser_node(parser, NODE_ITEM, subject);
    node->arguments = key;
    return node;
}

static struct node *parse_attribute(struct parser *parser, struct node *subject)
{
    if (parser->at->kind == LEXEME_NAME && lexeme_is(parser->at->next, "(")) {
        const struct builtin *method = builtin_method(parser->work, parser_take(parser));
        parser_take(parser);
        return parser_apply(parser, method, subject, parse_items(parser, ")"));
    }
    struct node *node = parser_node(parser, NODE_ATTRIBUTE, subject);
    node->value = parser->at->kind == LEXEME_NUMBER ? parser_take(parser) : parser_name(parser);
    return node;
}

static struct node *parse_postfix(struct parser *parser)
{
    struct node *node = parse_primary(parser);
    for (;;) {
        if (parser_skip(parser, ".")) {
            node = parse_attribute(parser, node);
        } else if (parser_skip(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (!parser_skip(parser, "(")) {
            return node;
        } else if (node->kind == NODE_VARIABLE) {
            node = parser_node(parser, NODE_CALL, node);
            node->arguments = parse_items(parser, ")");
        } else {
            WORK_REFUSE(parser->work, "calling %s", "the result of an expression");
        }
    }
}

// map, select and their like take the name of a filter or a test, which must be known too.
static void check_named_builtin(struct parser *parser, const struct node *filter)
{
    const char *own_name = filter->builtin->name;
    const struct node *name = filter->arguments;
    if (name && strstr(own_name, "attr")) {
        name = name->next;
    }
    if (!name || name->keyword.kind == VALUE_STRING) {
        return;
    }
    if (name->kind != NODE_CONSTANT) {
        WORK_REFUSE(parser->work, "a computed name in '%s'", own_name);
    }
    bool is_map = strcmp(own_name, "map") == 0;
    struct node inner = {.arguments = name->next};
    inner.builtin = (is_map ? builtin_filter : builtin_test)(parser->work, name->value);
    parser_apply(parser, inner.builtin, NULL, inner.arguments);
    if (!inner.builtin->parameters) {
        work_enter(parser->work);
        check_named_builtin(parser, &inner);
        work_leave(parser->work);
    }
}

struct node *parser_filter(struct parser *parser, struct node *subject)
{
    const struct builtin *filter = builtin_filter(parser->work, parser_name(parser));
    struct node *arguments = parser_skip(parser, "(") ? parse_items(parser, ")") : NULL;
    struct node *node = parser_apply(parser, filter, subject, arguments);
    if (!filter->parameters) {
        check_named_builtin(parser, node);
    }
    return node;
}

// A test takes one argument without brackets, as in `x is divisibleby 3`.
static struct node *parse_test(struct parser *parser, struct node *subject)
{
    bool is_negated = parser_skip(parser, "not");
    const struct builtin *test = builtin_test(parser->work, parser_name(parser));
    struct node *arguments = NULL;
    if (parser_skip(parser, "(")) {
        arguments = parse_items(parser, ")");
    } else if (*test->parameters) {
        arguments = parse_postfix(parser);
    }
    struct node *node = parser_apply(parser, test, subject, arguments);
    return is_negated ? parser_operate(parser, "not", node, NULL) : node;
}

static struct node *parse_signed(struct parser *parser)
{
    bool is_negative = parser_skip(parser, "-");
    if (!is_negative && !parser_skip(parser, "+")) {
        return parse_postfix(parser);
    }
    work_enter(parser->work);
    struct node *operand = parse_signed(parser);
    work_leave(parser->work);
    return parser_operate(parser, is_negative ? "a minus sign" : "a plus sign", operand, NULL);
}

struct node *parser_operand(struct parser *parser)
{
    struct node *node = parse_signed(parser);
    for (;;) {
        if (parser_skip(parser, "|")) {
            node = parser_filter(parser, node);
        } else if (parser_skip(parser, "is")) {
            node = parse_test(parser, node);
        } else if (parser_skip(parser, "**")) {
            WORK_REFUSE(parser->work, "the operator '%s'", "**");
        } else {
            return node;
        }
    }
}
