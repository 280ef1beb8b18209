#include "engine/template/chat.h"

#include <stdlib.h>

#include "engine/template/jinja/jinja.h"
#include "engine/template/sources.h"
#include "engine/template/variables.h"

struct chat_template {
    struct work work; // holds both templates
    struct jinja usual;
    struct jinja with_tools; // the same, unless the model has one named tool_use
    json_t *special_tokens;
};

struct parsing {
    const struct buffer *source;
    struct jinja *jinja;
};

struct rendering {
    const struct chat_template *chat;
    const json_t *variables;
    struct buffer *text;
};

static void run_parser(struct work *work, void *context)
{
    const struct parsing *parsing = context;
    *parsing->jinja = jinja_parse(work, value_bytes(parsing->source->data, parsing->source->size));
}

static kvf_status parse(struct work *work, const struct template_source *source,
                        struct jinja *jinja)
{
    struct parsing parsing = {.source = &source->text, .jinja = jinja};
    kvf_status status = work_run(work, run_parser, &parsing);
    if (status != KVF_OK) {
        return FAIL(status, "the chat template in %s: %s", source->origin.text, kvf_last_error());
    }
    return KVF_OK;
}

static kvf_status load(struct chat_template *chat, const struct template_sources *sources)
{
    chat->special_tokens = json_incref(sources->special_tokens);
    TRY(parse(&chat->work, &sources->usual, &chat->usual));
    chat->with_tools = chat->usual;
    bool has_tool_use = sources->tool_use.origin.text[0] != '\0';
    return has_tool_use ? parse(&chat->work, &sources->tool_use, &chat->with_tools) : KVF_OK;
}

kvf_status chat_template_open(const char *folder, const char *override_path,
                              struct chat_template **chat)
{
    struct chat_template *opened = calloc(1, sizeof *opened);
    if (!opened) {
        return FAIL_NO_MEMORY();
    }
    struct template_sources sources = {0};
    kvf_status status = template_sources_read(folder, override_path, &sources);
    if (status == KVF_OK) {
        status = load(opened, &sources);
    }
    template_sources_free(&sources);
    if (status != KVF_OK) {
        chat_template_close(opened);
        return status;
    }
    *chat = opened;
    return KVF_OK;
}

void chat_template_close(struct chat_template *chat)
{
    if (chat) {
        work_free(&chat->work);
        json_decref(chat->special_tokens);
        free(chat);
    }
}

bool chat_template_takes_tools(const struct chat_template *chat)
{
    return jinja_reads(&chat->with_tools, "tools");
}

// Other formats use the same tag around XML, and so lack the JSON key.
bool chat_template_has_hermes_calls(const struct chat_template *chat)
{
    return jinja_says(&chat->with_tools, "<tool_call>") &&
           jinja_says(&chat->with_tools, "\"arguments\":");
}

static void run_renderer(struct work *work, void *context)
{
    const struct rendering *rendering = context;
    const struct chat_template *chat = rendering->chat;
    struct dict *variables = template_variables(work, chat->special_tokens, rendering->variables);
    const json_t *tools = json_object_get(rendering->variables, "tools");
    bool has_tools = tools && !json_is_null(tools);
    struct value text = jinja_render(work, has_tools ? &chat->with_tools : &chat->usual, variables);
    buffer_append(rendering->text, text.bytes, text.size);
    buffer_printf(rendering->text, "%s", "");
}

kvf_status chat_template_render(const struct chat_template *chat, const json_t *variables,
                                struct buffer *text)
{
    if (!json_is_object(variables)) {
        return FAIL(KVF_INVALID, "a chat template's variables must be an object");
    }
    struct rendering rendering = {.chat = chat, .variables = variables, .text = text};
    struct work work = {0};
    kvf_status status = work_run(&work, run_renderer, &rendering);
    work_free(&work);
    if (status != KVF_OK) {
        return FAIL(status, "the chat template failed: %s", kvf_last_error());
    }
    return text->failed ? FAIL_NO_MEMORY() : KVF_OK;
}
