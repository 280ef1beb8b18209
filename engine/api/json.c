#include "engine/api/json.h"

#include <string.h>

#include <utf8proc.h>

#include "base/status.h"

enum {
    FLOAT_DIGITS = 9 // enough to tell any two floats apart
};

static kvf_status check_shape(const char *text, size_t size_bytes)
{
    int64_t depth = 0;
    size_t container_count = 0;
    bool is_in_string = false;
    for (size_t at = 0; at < size_bytes; at++) {
        char byte = text[at];
        if (byte == '"') {
            is_in_string = !is_in_string;
        } else if (is_in_string) {
            at += byte == '\\';
        } else if (byte == ']' || byte == '}') {
            depth--;
        } else if (byte == '[' || byte == '{') {
            if (++depth > MAX_JSON_DEPTH) {
                return FAIL(KVF_INVALID, "it is nested more than %d deep", MAX_JSON_DEPTH);
            }
            if (++container_count > MAX_JSON_CONTAINERS) {
                return FAIL(KVF_INVALID, "it has more than %d arrays and objects",
                            MAX_JSON_CONTAINERS);
            }
        }
    }
    return KVF_OK;
}

kvf_status read_json_object(const char *text, size_t size_bytes, json_t **object)
{
    if (size_bytes == 0) {
        return FAIL(KVF_INVALID, "it is empty");
    }
    TRY(check_shape(text, size_bytes));
    json_error_t error;
    json_t *value = json_loadb(text, size_bytes, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (!value) {
        bool is_utf8 = json_error_code(&error) != json_error_invalid_utf8;
        return FAIL(KVF_INVALID, "%s, at byte %d", is_utf8 ? error.text : "it is not UTF-8",
                    error.position);
    }
    if (!json_is_object(value)) {
        json_decref(value);
        return FAIL(KVF_INVALID, "it is another kind of value");
    }
    *object = value;
    return KVF_OK;
}

static int append_dumped(const char *bytes, size_t size, void *out)
{
    buffer_append(out, bytes, size);
    return 0;
}

static void write_with(json_t *value, size_t flags, struct buffer *out)
{
    if (!value || json_dump_callback(value, append_dumped, out, JSON_COMPACT | flags) != 0) {
        out->failed = true;
    }
    json_decref(value);
}

void write_json(json_t *value, struct buffer *out)
{
    write_with(value, JSON_REAL_PRECISION(FLOAT_DIGITS), out);
}

void write_json_exactly(json_t *value, struct buffer *out)
{
    write_with(value, 0, out);
}

json_t *text_to_json(const void *text, size_t size_bytes)
{
    json_t *string = json_stringn(size_bytes > 0 ? text : "", size_bytes);
    if (string) {
        return string;
    }
    static const char replacement[] = "\xef\xbf\xbd";
    const uint8_t *bytes = text;
    struct buffer mended = {0};
    for (size_t at = 0; at < size_bytes;) {
        utf8proc_int32_t character = 0;
        utf8proc_ssize_t length = utf8proc_iterate(bytes + at, size_bytes - at, &character);
        if (length > 0) {
            buffer_append(&mended, bytes + at, length);
        } else {
            buffer_append(&mended, replacement, strlen(replacement));
        }
        at += MAX(length, 1);
    }
    string = mended.failed ? NULL : json_stringn(mended.data, mended.size);
    buffer_free(&mended);
    return string;
}

bool json_is_text(const json_t *value, const char *text)
{
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

json_t *with_member(json_t *object, const char *name, json_t *value)
{
    if (json_object_set_new(object, name, value) != 0) {
        json_decref(object);
        return NULL;
    }
    return object;
}

json_t *with_item(json_t *array, json_t *value)
{
    if (json_array_append_new(array, value) != 0) {
        json_decref(array);
        return NULL;
    }
    return array;
}
