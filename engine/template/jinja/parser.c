#include "engine/template/jinja/parser.h"

#include "engine/template/jinja/print.h"

bool lexeme_is(const struct lexeme *lexeme, const char *word)
{
    return (lexeme->kind == LEXEME_NAME || lexeme->kind == LEXEME_SYMBOL) &&
           value_is_string(lexeme->value, word);
}

struct value parser_take(struct parser *parser)
{
    const struct lexeme *taken = parser->at;
    parser->work->line = taken->line;
    parser->at = taken->next;
    return taken->value;
}

bool parser_skip(struct parser *parser, const char *word)
{
    bool found = lexeme_is(parser->at, word);
    if (found) {
        parser_take(parser);
    }
    return found;
}

void parser_fail(struct parser *parser, const char *expected)
{
    struct value found = value_to_string(parser->work, parser_take(parser));
    WORK_FAIL(parser->work, "expected %s, but found %.*s", expected, STRING_ARGUMENTS(found));
}

void parser_expect(struct parser *parser, const char *word)
{
    if (!parser_skip(parser, word)) {
        parser_fail(parser, word);
    }
}

struct value parser_name(struct parser *parser)
{
    if (parser->at->kind != LEXEME_NAME) {
        parser_fail(parser, "a name");
    }
    return parser_take(parser);
}

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *subject)
{
    struct node *node = work_allocate(parser->work, sizeof *node);
    *node = (struct node){.kind = kind, .line = parser->work->line, .subject = subject};
    return node;
}

struct node *parser_constant(struct parser *parser, struct value value)
{
    struct node *node = parser_node(parser, NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

struct node *parser_apply(struct parser *parser, const struct builtin *builtin,
                          struct node *subject, struct node *arguments)
{
    struct node *node = parser_node(parser, NODE_BUILTIN, subject);
    node->builtin = builtin;
    node->arguments = arguments;
    size_t position = 0;
    for (struct node *at = arguments; at && builtin->parameters; at = at->next) {
        at->slot = builtin_slot(parser->work, builtin, at->keyword, position++);
    }
    return node;
}

struct node *parser_operate(struct parser *parser, const char *name, struct node *subject,
                            struct node *arguments)
{
    return parser_apply(parser, builtin_find(jinja_operators, value_string(name)), subject,
                        arguments);
}

struct node *parser_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *))
{
    struct node *last = parse_item(parser);
    if (!lexeme_is(parser->at, ",")) {
        return last;
    }
    struct node *tuple = parser_node(parser, NODE_TUPLE, NULL);
    tuple->arguments = last;
    while (parser_skip(parser, ",") && !lexeme_is(parser->at, ")") &&
           !lexeme_is(parser->at, "}}") && !lexeme_is(parser->at, "%}")) {
        last->next = parse_item(parser);
        last = last->next;
    }
    return tuple;
}
