// A conversation and its tools, made into a prompt by the chat template.
#ifndef KVFERRY_ENGINE_API_MESSAGES_H
#define KVFERRY_ENGINE_API_MESSAGES_H

#include "engine/api/request.h"

// Reads the last of a body's fields, and refuses the rest before it renders. It changes the body.
void read_messages(struct request *request, const struct served_model *model,
                   struct fields *fields);

#endif
