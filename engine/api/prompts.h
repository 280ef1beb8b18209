// Prompts that come as text or as token ids.
#ifndef KVFERRY_ENGINE_API_PROMPTS_H
#define KVFERRY_ENGINE_API_PROMPTS_H

#include "engine/api/request.h"

// Each reads the last of a body's fields, and refuses the rest before it does any real work.
void read_prompts(struct request *request, const struct served_model *model, struct fields *fields);
void read_tokens_to_spell(struct request *request, const struct served_model *model,
                          struct fields *fields);

// Whether the field `prompt` holds several, and not one as text or ids.
bool is_prompt_list(const json_t *prompt);

// Gives the request `count` empty prompts. False if there is a problem, new or old.
bool make_prompts(struct request *request, size_t count, struct problem *problem);

// `name` is the field that the text came from.
void tokenize_prompt(struct prompt *prompt, const struct served_model *model, const char *text,
                     size_t size_bytes, bool add_special, const char *name,
                     struct problem *problem);

#endif
