// Parses the operators between operands, with Jinja's precedence.
#include "engine/template/jinja/parser.h"

enum precedence {
    PRECEDENCE_NONE,
    PRECEDENCE_OR,
    PRECEDENCE_AND,
    PRECEDENCE_NOT,
    PRECEDENCE_COMPARISON,
    PRECEDENCE_SUM,
    PRECEDENCE_CONCATENATION,
    PRECEDENCE_PRODUCT,
};

static enum precedence precedence_of(const struct lexeme *lexeme)
{
    static const struct {
        const char *word;
        enum precedence precedence;
    } operators[] = {
        {"or", PRECEDENCE_OR},         {"and", PRECEDENCE_AND},
        {"==", PRECEDENCE_COMPARISON}, {"!=", PRECEDENCE_COMPARISON},
        {"<", PRECEDENCE_COMPARISON},  {"<=", PRECEDENCE_COMPARISON},
        {">=", PRECEDENCE_COMPARISON}, {">", PRECEDENCE_COMPARISON},
        {"in", PRECEDENCE_COMPARISON}, {"+", PRECEDENCE_SUM},
        {"-", PRECEDENCE_SUM},         {"~", PRECEDENCE_CONCATENATION},
        {"*", PRECEDENCE_PRODUCT},     {"/", PRECEDENCE_PRODUCT},
        {"//", PRECEDENCE_PRODUCT},    {"%", PRECEDENCE_PRODUCT},
    };
    if (lexeme_is(lexeme, "not") && lexeme_is(lexeme->next, "in")) {
        return PRECEDENCE_COMPARISON;
    }
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (lexeme_is(lexeme, operators[i].word)) {
            return operators[i].precedence;
        }
    }
    return PRECEDENCE_NONE;
}

static struct node *parse_binary(struct parser *parser, enum precedence lowest);

static struct node *connect(struct parser *parser, enum node_kind kind, struct node *left,
                            struct node *right)
{
    struct node *node = parser_node(parser, kind, left);
    node->arguments = right;
    return node;
}

// `a < b < c` is `a < b and b < c`.
static struct node *parse_comparisons(struct parser *parser, struct node *left)
{
    struct node *all = NULL;
    do {
        bool is_negated = parser_skip(parser, "not");
        const struct builtin *test = builtin_test(parser->work, parser_take(parser));
        struct node *right = parse_binary(parser, PRECEDENCE_SUM);
        struct node *one = parser_apply(parser, test, left, right);
        one = is_negated ? parser_operate(parser, "not", one, NULL) : one;
        all = all ? connect(parser, NODE_AND, all, one) : one;
        left = right;
    } while (precedence_of(parser->at) == PRECEDENCE_COMPARISON);
    return all;
}

static struct node *parse_infix(struct parser *parser, struct node *left, enum precedence own)
{
    struct value word = parser_take(parser);
    if (value_is_string(word, "%") && left->kind == NODE_CONSTANT &&
        left->value.kind == VALUE_STRING) {
        WORK_REFUSE(parser->work, "formatting with '%s'", "%");
    }
    struct node *right = parse_binary(parser, own + 1);
    if (own <= PRECEDENCE_AND) {
        return connect(parser, own == PRECEDENCE_OR ? NODE_OR : NODE_AND, left, right);
    }
    return parser_apply(parser, builtin_find(jinja_operators, word), left, right);
}

static struct node *parse_binary(struct parser *parser, enum precedence lowest)
{
    work_enter(parser->work);
    struct node *node =
        lowest <= PRECEDENCE_NOT && parser_skip(parser, "not")
            ? parser_operate(parser, "not", parse_binary(parser, PRECEDENCE_NOT), NULL)
            : parser_operand(parser);
    for (enum precedence next; (next = precedence_of(parser->at)) >= lowest;) {
        node = next == PRECEDENCE_COMPARISON ? parse_comparisons(parser, node)
                                             : parse_infix(parser, node, next);
    }
    work_leave(parser->work);
    return node;
}

struct node *parser_condition(struct parser *parser)
{
    return parse_binary(parser, PRECEDENCE_OR);
}

struct node *parser_expression(struct parser *parser)
{
    work_enter(parser->work);
    struct node *node = parser_condition(parser);
    while (parser_skip(parser, "if")) {
        node = parser_node(parser, NODE_CHOICE, node);
        node->condition = parser_condition(parser);
        node->otherwise = parser_skip(parser, "else")
                              ? parser_expression(parser)
                              : parser_constant(parser, value_undefined(value_string("else")));
    }
    work_leave(parser->work);
    return node;
}
