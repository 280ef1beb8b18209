// What the parsers of statements and of expressions share.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_PARSER_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_PARSER_H

#include "engine/template/jinja/lexer.h"
#include "engine/template/jinja/syntax.h"

struct parser {
    struct work *work;
    const struct lexeme *at;
    bool in_loop;
    bool in_macro;
    struct dict *names_read;
    struct dict *names_bound;
    struct dict *names_needed; // with their lines: the template must bind these itself
};

// `word` is a name or a symbol.
bool lexeme_is(const struct lexeme *lexeme, const char *word);
struct value parser_take(struct parser *parser);
bool parser_skip(struct parser *parser, const char *word);
void parser_expect(struct parser *parser, const char *word);
struct value parser_name(struct parser *parser);
__attribute__((noreturn)) void parser_fail(struct parser *parser, const char *expected);
struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *subject);
struct node *parser_constant(struct parser *parser, struct value value);

// These refuse an argument that the builtin lacks. `name` is that of an operator.
struct node *parser_apply(struct parser *parser, const struct builtin *builtin,
                          struct node *subject, struct node *arguments);
struct node *parser_operate(struct parser *parser, const char *name, struct node *subject,
                            struct node *arguments);

// `parser_expression` takes `a if b else c`, and `parser_condition` stops before the `if`.
struct node *parser_expression(struct parser *parser);
struct node *parser_condition(struct parser *parser);
struct node *parser_operand(struct parser *parser);

// One item, or a tuple of them if there is a comma.
struct node *parser_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *));

// One filter, from its name on.
struct node *parser_filter(struct parser *parser, struct node *subject);

#endif
