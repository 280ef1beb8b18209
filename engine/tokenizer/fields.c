#include "engine/tokenizer/fields.h"

#include "base/status.h"

enum {
    MAX_SHOWN_BYTES = 60
};

bool field_is(const json_t *object, const char *name, const char *expected)
{
    return span_is(span_of_json(setting(object, name)), expected);
}

kvf_status field_text(const json_t *object, const char *name, struct span *text)
{
    json_t *value = setting(object, name);
    *text = span_of_json(value);
    return json_is_string(value) ? KVF_OK : FAIL(KVF_CORRUPT, "\"%s\" must be a string", name);
}

kvf_status field_list(const json_t *object, const char *name, json_t **list)
{
    *list = setting(object, name);
    return json_is_array(*list) ? KVF_OK : FAIL(KVF_CORRUPT, "\"%s\" must be a list", name);
}

kvf_status refuse_type(const json_t *object, const char *role)
{
    struct span type = span_of_json(setting(object, "type"));
    if (type.size == 0) {
        return FAIL(KVF_CORRUPT, "a %s has no \"type\"", role);
    }
    return FAIL(KVF_UNSUPPORTED, "the %s %.*s is not supported", role, SPAN_SHOWN(type));
}

int span_shown_size(struct span text)
{
    return (int)utf8_valid_size(span_part(text, 0, MIN(text.size, MAX_SHOWN_BYTES)));
}
