// Renders chat templates. Each line of standard input is {"folder", "override", "variables"}, and
// is answered by a line with the "text", or with the "status" and "error" of the "stage" that
// failed.
#include <stdio.h>
#include <stdlib.h>

#include "engine/template/chat.h"

static json_t *failure(const char *stage, kvf_status status)
{
    return json_pack("{ss ss ss}", "stage", stage, "status", kvf_status_name(status), "error",
                     kvf_last_error());
}

static json_t *render(const struct chat_template *chat, const json_t *variables)
{
    struct buffer text = {0};
    kvf_status status = chat_template_render(chat, variables, &text);
    json_t *answer = status != KVF_OK ? failure("render", status)
                                      : json_pack("{ss% sb sb}", "text", text.data, text.size,
                                                  "takes_tools", chat_template_takes_tools(chat),
                                                  "hermes", chat_template_has_hermes_calls(chat));
    buffer_free(&text);
    return answer;
}

static json_t *answer_request(const json_t *request)
{
    struct chat_template *chat = NULL;
    kvf_status status =
        chat_template_open(json_string_value(json_object_get(request, "folder")),
                           json_string_value(json_object_get(request, "override")), &chat);
    if (status != KVF_OK) {
        return failure("open", status);
    }
    json_t *answer = render(chat, json_object_get(request, "variables"));
    chat_template_close(chat);
    return answer;
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    bool has_answered = true;
    while (has_answered && getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL);
        json_t *answer = request ? answer_request(request) : NULL;
        has_answered = answer && json_dumpf(answer, stdout, JSON_COMPACT) == 0;
        putchar('\n');
        fflush(stdout);
        json_decref(request);
        json_decref(answer);
    }
    free(line);
    return has_answered ? EXIT_SUCCESS : EXIT_FAILURE;
}
