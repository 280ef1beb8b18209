#include "engine/checkpoint/json_file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/files.h"
#include "base/status.h"
#include "engine/checkpoint/settings.h"

kvf_status read_whole_file(const char *path, struct buffer *text)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    FILE *file = fopen(path, "re");
    if (!file) {
        kvf_status status = errno == ENOENT ? KVF_MISS : KVF_IO_ERROR;
        return FAIL(status, "cannot open %s: %s", path, error_text(errno));
    }
    char piece[64 * KIB];
    for (size_t size = 0; (size = fread(piece, 1, sizeof piece, file)) > 0;) {
        buffer_append(text, piece, size);
    }
    int error = ferror(file) ? errno : 0;
    fclose(file);
    buffer_printf(text, "%s", "");
    if (error != 0) {
        return FAIL(KVF_IO_ERROR, "cannot read %s: %s", path, error_text(error));
    }
    if (text->failed) {
        return FAIL_NO_MEMORY();
    }
    if (strncmp(text->data, byte_order_mark, strlen(byte_order_mark)) == 0) {
        buffer_drop_front(text, strlen(byte_order_mark));
        buffer_printf(text, "%s", "");
    }
    return KVF_OK;
}

// Python writes a tokenizer's "no limit" as 10^30, which jansson takes only as a real.
static json_t *parse(const struct buffer *text, json_error_t *error)
{
    json_t *value = json_loadb(text->data, text->size, JSON_ALLOW_NUL, error);
    if (!value && json_error_code(error) == json_error_numeric_overflow) {
        value = json_loadb(text->data, text->size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, error);
    }
    return value;
}

kvf_status json_file_read_with_text(const char *folder, const char *name, json_t **object,
                                    struct buffer *text)
{
    struct path path = path_format("%s/%s", folder, name);
    TRY(read_whole_file(path.text, text));
    json_error_t error;
    json_t *value = parse(text, &error);
    if (!value) {
        return FAIL(KVF_CORRUPT, "%s is not JSON: line %d: %s", path.text, error.line, error.text);
    }
    if (!json_is_object(value)) {
        json_decref(value);
        return FAIL(KVF_CORRUPT, "%s is not a JSON object", path.text);
    }
    *object = value;
    return KVF_OK;
}

kvf_status json_file_read(const char *folder, const char *name, json_t **object)
{
    struct buffer text = {0};
    kvf_status status = json_file_read_with_text(folder, name, object, &text);
    buffer_free(&text);
    return status;
}

kvf_status json_file_read_optional(const char *folder, const char *name, json_t **object)
{
    *object = NULL;
    kvf_status status = json_file_read(folder, name, object);
    return status == KVF_MISS ? KVF_OK : status;
}

kvf_status read_tokenizer_config(const char *folder, json_t **config)
{
    TRY(json_file_read_optional(folder, "tokenizer_config.json", config));
    if (setting(*config, "added_tokens_decoder")) {
        return KVF_OK;
    }
    json_t *map = NULL;
    TRY(json_file_read_optional(folder, "special_tokens_map.json", &map));
    if (!*config) {
        *config = map;
        return KVF_OK;
    }
    bool is_merged = !map || json_object_update(*config, map) == 0;
    json_decref(map);
    return is_merged ? KVF_OK : FAIL_NO_MEMORY();
}
