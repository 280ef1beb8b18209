// Parses tags, and whole templates.
#include "engine/template/jinja/jinja.h"
#include "engine/template/jinja/parser.h"

static struct node *parse_statements(struct parser *parser);

// From the %} that opens a body to the name in the tag that ends it, which is left to the caller.
static struct node *parse_body(struct parser *parser, bool in_loop)
{
    bool was_in_loop = parser->in_loop;
    parser_expect(parser, "%}");
    parser->in_loop = in_loop;
    struct node *body = parse_statements(parser);
    parser->in_loop = was_in_loop;
    parser_skip(parser, "{%");
    return body;
}

static struct node *parse_binding(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_VARIABLE, NULL);
    node->value = parser_name(parser);
    dict_set(parser->work, parser->names_bound, node->value, NONE_VALUE);
    return node;
}

static struct node *parse_target(struct parser *parser)
{
    if (parser_skip(parser, "(")) {
        work_enter(parser->work);
        struct node *tuple = parser_tuple(parser, parse_target);
        work_leave(parser->work);
        parser_expect(parser, ")");
        return tuple;
    }
    struct node *node = parse_binding(parser);
    if (parser_skip(parser, ".")) {
        node = parser_node(parser, NODE_ATTRIBUTE, node);
        node->value = parser_name(parser);
    }
    return node;
}

static struct node *parse_if(struct parser *parser)
{
    struct node *first = NULL;
    struct node **tail = &first;
    do {
        struct node *node = parser_node(parser, NODE_IF, NULL);
        node->condition = parser_tuple(parser, parser_condition);
        node->body = parse_body(parser, parser->in_loop);
        *tail = node;
        tail = &node->otherwise;
    } while (parser_skip(parser, "elif"));
    if (parser_skip(parser, "else")) {
        *tail = parse_body(parser, parser->in_loop);
    }
    parser_expect(parser, "endif");
    return first;
}

static struct node *parse_for(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_FOR, NULL);
    node->target = parser_tuple(parser, parse_target);
    parser_expect(parser, "in");
    node->subject = parser_tuple(parser, parser_condition);
    if (parser_skip(parser, "if")) {
        node->condition = parser_expression(parser);
    }
    if (parser_skip(parser, "recursive")) {
        WORK_REFUSE(parser->work, "a '%s' loop", "recursive");
    }
    node->body = parse_body(parser, true);
    if (parser_skip(parser, "else")) {
        node->otherwise = parse_body(parser, parser->in_loop);
    }
    parser_expect(parser, "endfor");
    return node;
}

// The text of a block, through any filters. `has_filter` says that the first comes with no bar.
static struct node *parse_capture(struct parser *parser, bool has_filter, const char *ending)
{
    struct node *capture = parser_node(parser, NODE_CAPTURE, NULL);
    struct node *node = has_filter ? parser_filter(parser, capture) : capture;
    while (parser_skip(parser, "|")) {
        node = parser_filter(parser, node);
    }
    capture->body = parse_body(parser, false);
    parser_expect(parser, ending);
    return node;
}

static struct node *parse_set(struct parser *parser)
{
    struct node *node = parser_node(parser, NODE_SET, NULL);
    node->target = parser_tuple(parser, parse_target);
    node->subject = parser_skip(parser, "=") ? parser_tuple(parser, parser_expression)
                                             : parse_capture(parser, false, "endset");
    return node;
}

static struct node *parse_macro(struct parser *parser)
{
    struct node *node = parse_binding(parser);
    node->kind = NODE_MACRO;
    parser_expect(parser, "(");
    for (struct node **tail = &node->arguments; !parser_skip(parser, ")"); tail = &(*tail)->next) {
        if (node->arguments) {
            parser_expect(parser, ",");
        }
        *tail = parse_binding(parser);
        (*tail)->subject = parser_skip(parser, "=") ? parser_expression(parser) : NULL;
    }
    bool was_in_macro = parser->in_macro;
    parser->in_macro = true;
    node->body = parse_body(parser, false);
    parser->in_macro = was_in_macro;
    parser_expect(parser, "endmacro");
    return node;
}

static struct node *parse_filter_block(struct parser *parser)
{
    return parser_node(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"));
}

// It marks the assistant's text for training, and changes nothing.
static struct node *parse_generation(struct parser *parser)
{
    return parser_node(parser, NODE_PRINT, parse_capture(parser, false, "endgeneration"));
}

static struct node *parse_tag(struct parser *parser)
{
    static const struct {
        const char *name;
        struct node *(*parse)(struct parser *);
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"filter", parse_filter_block},
        {"generation", parse_generation},
    };
    struct value name = parser_name(parser);
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (value_is_string(name, tags[i].name)) {
            return tags[i].parse(parser);
        }
    }
    bool is_break = value_is_string(name, "break");
    if (!is_break && !value_is_string(name, "continue")) {
        WORK_REFUSE(parser->work, "the tag '%.*s'", STRING_ARGUMENTS(name));
    }
    if (!parser->in_loop) {
        WORK_FAIL(parser->work, "'%.*s' has no loop to leave", STRING_ARGUMENTS(name));
    }
    return parser_node(parser, is_break ? NODE_BREAK : NODE_CONTINUE, NULL);
}

static struct node *parse_statement(struct parser *parser)
{
    if (parser_skip(parser, "{%")) {
        struct node *node = parse_tag(parser);
        parser_expect(parser, "%}");
        return node;
    }
    bool is_text = parser->at->kind == LEXEME_TEXT;
    struct value text = parser_take(parser);
    struct node *node = parser_node(parser, NODE_PRINT, NULL);
    if (is_text) {
        node->subject = parser_constant(parser, text);
    } else {
        node->subject = parser_tuple(parser, parser_expression);
        parser_expect(parser, "}}");
    }
    return node;
}

static bool ends_body(const struct lexeme *lexeme)
{
    static const char *const endings[] = {"elif",   "else",     "endif",     "endfor",
                                          "endset", "endmacro", "endfilter", "endgeneration"};
    for (size_t i = 0; lexeme_is(lexeme, "{%") && i < COUNT_OF(endings); i++) {
        if (lexeme_is(lexeme->next, endings[i])) {
            return true;
        }
    }
    return lexeme->kind == LEXEME_END;
}

static struct node *parse_statements(struct parser *parser)
{
    struct node *first = NULL;
    work_enter(parser->work);
    for (struct node **tail = &first; !ends_body(parser->at); tail = &(*tail)->next) {
        *tail = parse_statement(parser);
    }
    work_leave(parser->work);
    return first;
}

struct jinja jinja_parse(struct work *work, struct value source)
{
    const struct lexeme *lexemes = jinja_lex(work, source);
    struct parser parser = {.work = work,
                            .at = lexemes,
                            .names_read = dict_new(work).dict,
                            .names_bound = dict_new(work).dict,
                            .names_needed = dict_new(work).dict};
    const struct node *body = parse_statements(&parser);
    if (parser_skip(&parser, "{%")) {
        parser_fail(&parser, "a tag that opens a block");
    }
    for (size_t i = 0; i < parser.names_needed->keys.size; i++) {
        struct value name = parser.names_needed->keys.items[i];
        if (!dict_find(work, parser.names_bound, name)) {
            work->line = (unsigned)parser.names_needed->values.items[i].integer;
            WORK_REFUSE(work, "the function or special name '%.*s'", STRING_ARGUMENTS(name));
        }
    }
    return (struct jinja){.lexemes = lexemes, .body = body, .names_read = parser.names_read};
}

bool jinja_says(const struct jinja *jinja, const char *text)
{
    for (const struct lexeme *at = jinja->lexemes; at->kind != LEXEME_END; at = at->next) {
        if ((at->kind == LEXEME_TEXT || at->kind == LEXEME_STRING) &&
            memmem(at->value.bytes, at->value.size, text, strlen(text))) {
            return true;
        }
    }
    return false;
}

bool jinja_reads(const struct jinja *jinja, const char *variable)
{
    for (size_t i = 0; i < jinja->names_read->keys.size; i++) {
        if (value_is_string(jinja->names_read->keys.items[i], variable)) {
            return true;
        }
    }
    return false;
}
