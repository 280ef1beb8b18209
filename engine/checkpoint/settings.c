#include "engine/checkpoint/settings.h"

#include <float.h>
#include <math.h>

#include "base/status.h"

enum {
    LARGEST_COUNT = 1 << 24
};

json_t *setting(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

kvf_status setting_count(const json_t *object, const char *key, uint32_t *value)
{
    const json_t *given = setting(object, key);
    double number = json_is_number(given) ? json_number_value(given) : -1;
    if (given && (number < 0 || number > LARGEST_COUNT || number != floor(number))) {
        return FAIL(KVF_CORRUPT, "%s must be a whole number from 0 to %d", key, LARGEST_COUNT);
    }
    *value = given ? (uint32_t)number : *value;
    return KVF_OK;
}

kvf_status setting_size(const json_t *object, const char *key, uint32_t *value)
{
    TRY(setting_count(object, key, value));
    return *value > 0 ? KVF_OK : FAIL(KVF_CORRUPT, "%s is missing or 0", key);
}

kvf_status setting_number(const json_t *object, const char *key, float *value)
{
    const json_t *given = setting(object, key);
    double number = json_is_number(given) ? json_number_value(given) : -1;
    if (given && (number < 0 || number > FLT_MAX)) {
        return FAIL(KVF_CORRUPT, "%s must be a number, and not below 0", key);
    }
    *value = given ? (float)number : *value;
    return KVF_OK;
}

kvf_status setting_switch(const json_t *object, const char *key, bool *value)
{
    const json_t *given = setting(object, key);
    if (given && !json_is_boolean(given)) {
        return FAIL(KVF_CORRUPT, "%s must be true or false", key);
    }
    *value = given ? json_is_true(given) : *value;
    return KVF_OK;
}

kvf_status setting_text(const json_t *object, const char *key, const char **value)
{
    const json_t *given = setting(object, key);
    if (given && !json_is_string(given)) {
        return FAIL(KVF_CORRUPT, "%s must be a string", key);
    }
    *value = given ? json_string_value(given) : *value;
    return KVF_OK;
}
