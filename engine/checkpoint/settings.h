// Typed values of a config's JSON object. A key that is absent or null leaves `*value` as it is.
#ifndef KVFERRY_ENGINE_CHECKPOINT_SETTINGS_H
#define KVFERRY_ENGINE_CHECKPOINT_SETTINGS_H

#include <jansson.h>

#include "kvferry.h"

// NULL for a null too.
json_t *setting(const json_t *object, const char *key);

// At most 2^24, so that sums of a few cannot overflow.
kvf_status setting_count(const json_t *object, const char *key, uint32_t *value);

// As setting_count, but the value must end up above 0.
kvf_status setting_size(const json_t *object, const char *key, uint32_t *value);

// Not below 0.
kvf_status setting_number(const json_t *object, const char *key, float *value);
kvf_status setting_switch(const json_t *object, const char *key, bool *value);
kvf_status setting_text(const json_t *object, const char *key, const char **value);

#endif
