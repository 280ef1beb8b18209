// Values as text: Python's str() and json.dumps().
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_PRINT_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_PRINT_H

#include "engine/template/jinja/value.h"

struct print_style {
    bool is_json;
    bool is_ascii;
    bool sorts_keys;
    struct value indent; // a string, or else everything goes on one line
    struct value item_separator;
    struct value key_separator;
};

struct value value_print(struct work *work, struct value value, const struct print_style *style);
struct value value_to_string(struct work *work, struct value value);

#endif
