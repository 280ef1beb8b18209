// A model's own chat template: messages in, prompt text out, as transformers renders it.
#ifndef KVFERRY_ENGINE_TEMPLATE_CHAT_H
#define KVFERRY_ENGINE_TEMPLATE_CHAT_H

#include <jansson.h>

#include "base/buffer.h"
#include "kvferry.h"

// Immutable, so any number of threads may use it at once.
struct chat_template;

// Reads the template and the special tokens of a checkpoint folder. `override_path`, if not NULL,
// is a file of Jinja to use in its place. A model that has none gives KVF_MISS. A construct that
// is not implemented is refused here, by name and line.
kvf_status chat_template_open(const char *folder, const char *override_path,
                              struct chat_template **chat);
void chat_template_close(struct chat_template *chat);

// Whether the template reads the variable `tools`, and whether it asks for Hermes-style calls.
bool chat_template_takes_tools(const struct chat_template *chat);
bool chat_template_has_hermes_calls(const struct chat_template *chat);

// `variables` holds messages, add_generation_prompt, and any others, such as tools. A template that
// raises, or exceeds the limits on time and size, gives KVF_INVALID. The prompt is appended to
// `text`, with a NUL behind it; it may hold NULs of its own.
kvf_status chat_template_render(const struct chat_template *chat, const json_t *variables,
                                struct buffer *text);

#endif
