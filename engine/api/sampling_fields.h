// The fields that say how tokens are drawn, and which of them end an answer.
#ifndef KVFERRY_ENGINE_API_SAMPLING_FIELDS_H
#define KVFERRY_ENGINE_API_SAMPLING_FIELDS_H

#include "engine/api/request.h"

void read_sampling_fields(struct request *request, const struct served_model *model,
                          struct fields *fields);

#endif
