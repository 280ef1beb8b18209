// A parsed template.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_SYNTAX_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_SYNTAX_H

#include "engine/template/jinja/builtins.h"

// Each kind names the fields that it uses.
enum node_kind {
    NODE_CONSTANT,  // value
    NODE_VARIABLE,  // value is the name
    NODE_LIST,      // arguments
    NODE_TUPLE,     // arguments
    NODE_DICT,      // arguments: a key, its value, the next key
    NODE_ATTRIBUTE, // subject.value
    NODE_ITEM,      // subject[arguments]
    NODE_BUILTIN,   // builtin, subject, arguments
    NODE_CALL,      // subject(arguments), where subject is a variable
    NODE_AND,       // subject and arguments
    NODE_OR,        // subject or arguments
    NODE_CHOICE,    // subject if condition else otherwise
    NODE_CAPTURE,   // the text that body gives, in a scope of its own

    NODE_PRINT, // subject
    NODE_IF,    // condition, body, otherwise
    NODE_FOR,   // for target in subject if condition: body, otherwise
    NODE_SET,   // target = subject
    NODE_MACRO, // value is the name; arguments are variables, with the default as subject; body
    NODE_BREAK,
    NODE_CONTINUE,
};

struct node {
    enum node_kind kind;
    unsigned line;
    struct value value;
    const struct builtin *builtin;
    struct node *subject;
    struct node *arguments;
    struct node *target; // a variable, a tuple of targets, or a namespace's attribute
    struct node *condition;
    struct node *body;
    struct node *otherwise;

    // Its place in a list of statements or arguments.
    struct node *next;
    struct value keyword; // a string if it is passed by name
    size_t slot;          // among a builtin's arguments
};

#endif
