// The part of Jinja that chat templates use, set up as transformers sets it up.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_JINJA_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_JINJA_H

#include "engine/template/jinja/value.h"

// It lives in the work that parsed it. Rendering does not change it.
struct jinja {
    const struct lexeme *lexemes;
    const struct node *body;
    const struct dict *names_read;
};

// Refuses any tag, filter, test, method or function that rendering would not know.
struct jinja jinja_parse(struct work *work, struct value source);

// Whether one of the template's own texts or strings holds `text`.
bool jinja_says(const struct jinja *jinja, const char *text);
bool jinja_reads(const struct jinja *jinja, const char *variable);

struct value jinja_render(struct work *work, const struct jinja *jinja,
                          const struct dict *variables);

#endif
