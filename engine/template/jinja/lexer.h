// Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_LEXER_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_LEXER_H

#include "engine/template/jinja/value.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT, // outside the tags
    LEXEME_NAME,
    LEXEME_STRING, // with its escapes resolved
    LEXEME_NUMBER,
    LEXEME_SYMBOL, // an operator, a bracket, or one of {{ }} {% %}
};

struct lexeme {
    enum lexeme_kind kind;
    unsigned line;
    struct value value;
    const struct lexeme *next; // LEXEME_END is followed by itself
};

// The result does not point into `source`.
const struct lexeme *jinja_lex(struct work *work, struct value source);

#endif
