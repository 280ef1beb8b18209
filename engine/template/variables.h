// What a chat template gets to see, prepared as transformers prepares it.
#ifndef KVFERRY_ENGINE_TEMPLATE_VARIABLES_H
#define KVFERRY_ENGINE_TEMPLATE_VARIABLES_H

#include <jansson.h>

#include "engine/template/jinja/value.h"

// Both are objects, and `request` wins. Their strings are not copied.
struct dict *template_variables(struct work *work, const json_t *special_tokens,
                                const json_t *request);

#endif
