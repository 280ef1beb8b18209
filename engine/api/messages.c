#include "engine/api/messages.h"

#include "engine/api/prompts.h"

// Steals `value`.
static void replace(struct fields *fields, const char *name, json_t *value)
{
    if (json_object_set_new(fields->object, name, value) != 0) {
        problem_set_no_memory(fields->problem);
    }
}

// The object's other fields go to the template as they are.
static bool open_object(struct fields *fields, json_t *value, const char *path,
                        struct problem *problem)
{
    *fields = (struct fields){.object = value, .path = path, .problem = problem};
    return problem->kind == PROBLEM_NONE && check_type(value, JSON_OBJECT, path, problem);
}

static void join_parts(struct fields *message, const json_t *parts)
{
    struct buffer text = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        struct field_name path = field_name_format("%s.content[%zu]", message->path, i);
        struct fields part;
        if (!open_object(&part, json_array_get(parts, i), path.text, message->problem)) {
            break;
        }
        json_t *type = field_required(&part, "type", JSON_STRING);
        if (type && !json_is_text(type, "text")) {
            problem_set(part.problem, PROBLEM_UNSUPPORTED, field_name(&part, "type").text,
                        "is '%.40s', but only 'text' is supported", json_string_value(type));
        }
        json_t *piece = field_required(&part, "text", JSON_STRING);
        buffer_append(&text, "\n", i > 0 ? 1 : 0);
        buffer_append(&text, json_string_value(piece), json_string_length(piece));
    }
    replace(message, "content", text.failed ? NULL : text_to_json(text.data, text.size));
    buffer_free(&text);
}

// Clients send arguments as JSON text, and templates expect an object.
static void parse_arguments(struct fields *function)
{
    json_t *arguments = field_any(function, "arguments");
    struct field_name name = field_name(function, "arguments");
    if (json_is_object(arguments) ||
        (arguments && !check_type(arguments, JSON_STRING, name.text, function->problem))) {
        return;
    }
    json_t *parsed = NULL;
    size_t size_bytes = json_string_length(arguments);
    if (size_bytes == 0) {
        replace(function, "arguments", json_object());
    } else if (read_json_object(json_string_value(arguments), size_bytes, &parsed) == KVF_OK) {
        replace(function, "arguments", parsed);
    } else {
        problem_set(function->problem, PROBLEM_BAD_VALUE, name.text,
                    "is not a valid JSON object: %s", kvf_last_error());
    }
}

// A tool and a call to it are both {"type": "function", "function": {"name", ...}}.
static void for_each_function(struct fields *owner, const char *name, const json_t *items,
                              void (*visit)(struct fields *function))
{
    for (size_t i = 0; i < json_array_size(items); i++) {
        struct field_name path = field_name_format("%s[%zu]", field_name(owner, name).text, i);
        struct fields item;
        if (!open_object(&item, json_array_get(items, i), path.text, owner->problem)) {
            return;
        }
        json_t *type = field_any(&item, "type");
        if (type && !json_is_text(type, "function")) {
            problem_set(item.problem, PROBLEM_UNSUPPORTED, field_name(&item, "type").text,
                        "must be 'function'");
        }
        json_t *object = field_required(&item, "function", JSON_OBJECT);
        struct field_name function_path = field_name(&item, "function");
        struct fields function;
        if (object && open_object(&function, object, function_path.text, item.problem)) {
            field_required(&function, "name", JSON_STRING);
            visit(&function);
        }
    }
}

// Templates leave out a message whose role they do not know, so a typing error would be silent.
static void read_role(struct fields *message)
{
    json_t *role = field_required(message, "role", JSON_STRING);
    if (json_is_text(role, "developer")) {
        replace(message, "role", json_string("system"));
    } else if (!json_is_text(role, "system") && !json_is_text(role, "user") &&
               !json_is_text(role, "assistant") && !json_is_text(role, "tool")) {
        problem_set(message->problem, PROBLEM_BAD_VALUE, field_name(message, "role").text,
                    "must be 'system', 'developer', 'user', 'assistant' or 'tool'");
    }
}

static void read_content(struct fields *message)
{
    json_t *content = field_any(message, "content");
    if (json_is_array(content)) {
        join_parts(message, content);
    } else if (!content && json_is_text(field_any(message, "role"), "assistant")) {
        replace(message, "content", json_string(""));
    } else if (!json_is_string(content)) {
        problem_set(message->problem, content ? PROBLEM_BAD_TYPE : PROBLEM_MISSING,
                    field_name(message, "content").text, "must be a string or an array of parts");
    }
}

static void read_message(struct fields *message)
{
    read_role(message);
    read_content(message);
    static const char *const refused[] = {"audio", "function_call"};
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        if (field_any(message, refused[i])) {
            problem_set(message->problem, PROBLEM_UNSUPPORTED, field_name(message, refused[i]).text,
                        "is not supported");
        }
    }
    json_t *calls = field_typed(message, "tool_calls", JSON_ARRAY);
    for_each_function(message, "tool_calls", calls, parse_arguments);

    // Templates ask whether the field is there, and some clients always send it.
    if (json_array_size(calls) == 0) {
        json_object_del(message->object, "tool_calls");
    }
}

static void check_tool(struct fields *function)
{
    if (field_bool(function, "strict", false)) {
        problem_set(function->problem, PROBLEM_UNSUPPORTED, field_name(function, "strict").text,
                    "is not supported: nothing holds the model's arguments to the schema");
    }
}

// NULL if there are none.
static json_t *read_tools(struct request *request, const struct served_model *model,
                          struct fields *fields)
{
    json_t *tools = field_typed(fields, "tools", JSON_ARRAY);
    for_each_function(fields, "tools", tools, check_tool);
    json_t *choice = field_any(fields, "tool_choice");
    if (choice && !json_is_text(choice, "auto") && !json_is_text(choice, "none")) {
        problem_set(fields->problem, PROBLEM_UNSUPPORTED, "tool_choice",
                    "must be 'auto' or 'none': the model cannot be made to call a tool");
    }
    request->ends_at_first_call = !field_bool(fields, "parallel_tool_calls", true);
    if (json_array_size(tools) == 0) {
        return NULL;
    }
    if (!chat_template_takes_tools(model->chat)) {
        problem_set(fields->problem, PROBLEM_UNSUPPORTED, "tools",
                    "would never reach the model: its chat template does not read them");
    }
    request->parses_calls =
        chat_template_has_hermes_calls(model->chat) && !json_is_text(choice, "none");
    return tools;
}

static json_t *read_variables(struct request *request, const struct served_model *model,
                              struct fields *fields)
{
    json_t *messages = field_required(fields, "messages", JSON_ARRAY);
    if (json_array_size(messages) == 0) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE, "messages", "may not be empty");
    }
    for (size_t i = 0; i < json_array_size(messages); i++) {
        struct field_name path = field_name_format("messages[%zu]", i);
        struct fields message;
        if (!open_object(&message, json_array_get(messages, i), path.text, fields->problem)) {
            break;
        }
        read_message(&message);
    }
    json_t *tools = read_tools(request, model, fields);
    bool adds_prompt = field_bool(fields, "add_generation_prompt", true);
    json_t *extra = field_typed(fields, "chat_template_kwargs", JSON_OBJECT);
    static const char *const ours[] = {"messages", "tools", "add_generation_prompt"};
    for (size_t i = 0; i < COUNT_OF(ours); i++) {
        if (json_object_get(extra, ours[i])) {
            problem_set(fields->problem, PROBLEM_BAD_VALUE, "chat_template_kwargs",
                        "may not set '%s', which is a field of the request", ours[i]);
        }
    }
    json_t *variables = extra ? json_copy(extra) : json_object();
    variables = with_member(variables, "messages", json_incref(messages));
    variables = with_member(variables, "add_generation_prompt", json_boolean(adds_prompt));
    return tools ? with_member(variables, "tools", json_incref(tools)) : variables;
}

void read_messages(struct request *request, const struct served_model *model, struct fields *fields)
{
    struct problem *problem = fields->problem;
    if (!model->chat || !model->tokenizer) {
        problem_set(problem, PROBLEM_UNSUPPORTED, "messages", "needs %s: use /v1/completions%s",
                    model->tokenizer ? "a chat template, and this model has none"
                                     : "a tokenizer, and this server has none",
                    model->tokenizer ? ", or serve it with --chat-template" : " with token ids");
        return;
    }
    bool add_special = field_bool(fields, "add_special_tokens", false);
    json_t *variables = read_variables(request, model, fields);
    fields_refuse_rest(fields);
    struct buffer text = {0};
    if (make_prompts(request, 1, problem)) {
        kvf_status status =
            variables ? chat_template_render(model->chat, variables, &text) : KVF_NO_MEMORY;
        if (status == KVF_NO_MEMORY || text.failed) {
            problem_set_no_memory(problem);
        } else if (status != KVF_OK) {
            problem_set(problem, PROBLEM_BAD_VALUE, "messages",
                        "was refused by the chat template: %s", kvf_last_error());
        } else {
            tokenize_prompt(request->prompts, model, text.data, text.size, add_special, "messages",
                            problem);
        }
    }
    buffer_free(&text);
    json_decref(variables);
}
