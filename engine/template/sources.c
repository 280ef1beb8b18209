#include "engine/template/sources.h"

#include <string.h>

#include "base/status.h"
#include "engine/checkpoint/json_file.h"

#define CONFIG_FILE "tokenizer_config.json"
#define PROCESSOR_FILE "chat_template.json"

static kvf_status unless_missing(kvf_status status)
{
    return status == KVF_MISS ? KVF_OK : status;
}

static bool is_found(const struct template_source *source)
{
    return source->origin.text[0] != '\0';
}

// A token is a string, or an object with the string as its `content`.
static kvf_status add_tokens(json_t *tokens, json_t *object, const char *key_suffix)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        size_t stem = strlen(key) - MIN(strlen(key), strlen(key_suffix));
        json_t *text = json_is_object(value) ? json_object_get(value, "content") : value;
        if (strcmp(key + stem, key_suffix) == 0 && json_is_string(text) &&
            json_object_set(tokens, key, text) != 0) {
            return FAIL_NO_MEMORY();
        }
    }
    return KVF_OK;
}

static kvf_status take_tokens(json_t *config, struct template_sources *sources)
{
    sources->special_tokens = json_object();
    TRY(sources->special_tokens ? KVF_OK : FAIL_NO_MEMORY());
    TRY(add_tokens(sources->special_tokens, config, "_token"));
    return add_tokens(sources->special_tokens, json_object_get(config, "extra_special_tokens"), "");
}

static kvf_status read_file(struct path path, struct template_source *source)
{
    TRY(read_whole_file(path.text, &source->text));
    source->origin = path;
    return KVF_OK;
}

static kvf_status take_string(const json_t *text, struct path origin,
                              struct template_source *source)
{
    if (!json_is_string(text)) {
        return FAIL(KVF_CORRUPT, "%s: a chat template is not a string", origin.text);
    }
    source->origin = origin;
    buffer_clear(&source->text);
    buffer_append(&source->text, json_string_value(text), json_string_length(text));
    buffer_printf(&source->text, "%s", "");
    return source->text.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

// `chat_template` is a string, a list of {name, template}, or an object from names to templates.
static kvf_status take_named(const json_t *templates, const char *folder, const char *file,
                             const char *name, struct template_source *source)
{
    const json_t *text = json_object_get(templates, name);
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        const char *entry_name = json_string_value(json_object_get(entry, "name"));
        if (!entry_name || !json_object_get(entry, "template")) {
            return FAIL(KVF_CORRUPT, "%s/%s: a chat template lacks its name or its text", folder,
                        file);
        }
        text = strcmp(entry_name, name) == 0 ? json_object_get(entry, "template") : text;
    }
    return text ? take_string(text, path_format("%s/%s (%s)", folder, file, name), source) : KVF_OK;
}

static kvf_status take_templates(const json_t *object, const char *folder, const char *file,
                                 struct template_sources *sources)
{
    const json_t *templates = json_object_get(object, "chat_template");
    if (!templates || json_is_null(templates)) {
        return KVF_OK;
    }
    if (!json_is_array(templates) && !json_is_object(templates)) {
        return take_string(templates, path_format("%s/%s", folder, file), &sources->usual);
    }
    TRY(take_named(templates, folder, file, "default", &sources->usual));
    return take_named(templates, folder, file, "tool_use", &sources->tool_use);
}

// Files of Jinja come before the config. chat_template.json, which only transformers' processors
// read, is the last resort.
static kvf_status read_templates(const char *folder, const json_t *config,
                                 struct template_sources *sources)
{
    kvf_status status = read_file(path_format("%s/additional_chat_templates/default.jinja", folder),
                                  &sources->usual);
    if (status == KVF_MISS) {
        status = read_file(path_format("%s/chat_template.jinja", folder), &sources->usual);
    }
    TRY(unless_missing(status));
    TRY(unless_missing(read_file(path_format("%s/additional_chat_templates/tool_use.jinja", folder),
                                 &sources->tool_use)));
    if (!is_found(&sources->usual) && !is_found(&sources->tool_use)) {
        TRY(take_templates(config, folder, CONFIG_FILE, sources));
    }
    if (!is_found(&sources->usual)) {
        json_t *processor = NULL;
        TRY(json_file_read_optional(folder, PROCESSOR_FILE, &processor));
        status = take_templates(processor, folder, PROCESSOR_FILE, sources);
        json_decref(processor);
        TRY(status);
    }
    return is_found(&sources->usual) ? KVF_OK
                                     : FAIL(KVF_MISS, "%s has no default chat template", folder);
}

kvf_status template_sources_read(const char *folder, const char *override_path,
                                 struct template_sources *sources)
{
    json_t *config = NULL;
    kvf_status status = read_tokenizer_config(folder, &config);
    status = status == KVF_OK ? take_tokens(config, sources) : status;
    if (status == KVF_OK && override_path) {
        status = read_file(path_format("%s", override_path), &sources->usual);
        status = status == KVF_MISS ? KVF_INVALID : status; // a miss would mean "it has none"
    } else if (status == KVF_OK) {
        status = read_templates(folder, config, sources);
    }
    json_decref(config);
    return status;
}

void template_sources_free(struct template_sources *sources)
{
    buffer_free(&sources->usual.text);
    buffer_free(&sources->tool_use.text);
    json_decref(sources->special_tokens);
}
