// A chat template, its variables, and the files that may hold the template in its place.
#include <string.h>

#include "engine/template/chat.h"
#include "tests/fuzz/fuzz.h"

static bool render(const struct chat_template *chat, struct input json)
{
    json_t *variables = json_loadb((const char *)json.bytes, json.size, JSON_ALLOW_NUL, NULL);
    struct buffer text = {0};
    chat_template_takes_tools(chat);
    chat_template_has_hermes_calls(chat);
    bool is_rendered = is_accepted(chat_template_render(chat, variables, &text));
    ASSERT(!is_rendered || ((const char *)text.data)[text.size] == '\0');
    buffer_free(&text);
    json_decref(variables);
    return is_rendered;
}

static bool run(struct input input)
{
    write_scratch_file("chat_template.jinja", take_part(&input));
    struct input variables = take_part(&input);
    write_scratch_file("tokenizer_config.json", take_part(&input));
    write_scratch_file("special_tokens_map.json", take_part(&input));
    write_scratch_file("chat_template.json", take_part(&input));
    struct chat_template *chat = NULL;
    bool is_sound =
        is_accepted(chat_template_open(scratch_folder(), NULL, &chat)) && render(chat, variables);
    chat_template_close(chat);
    return is_sound;
}

// template_seeds.py has many more, which the tests against transformers run.
static void sow(void)
{
    const char *variables = "{'messages': [{'role': 'user', 'content': ' Añb 😀\\n'}], 'n': -7,"
                            "'x': 2.5, 'tools': [{'function': {'name': 'f', 'b': [1, null]}}]}";
    SEED(ACCEPTED,
         "{%- macro say(m, end='!') %}{{ m.role | upper }}: {{ m['content'].strip() ~ end }}"
         "{% endmacro %}{% set s = namespace(count=0) %}{{ bos_token }}"
         "{% for m in messages[::-1] if m.role != 'system' %}{% set s.count = s.count + 1 %}"
         "{{ say(m) if loop.last else n // 2 * x }}{% else %}none{% endfor %}"
         "{{ tools | map(attribute='function') | list | tojson(indent=2) }}{# done #}",
         variables, "{'bos_token': {'content': '<s>'}, 'extra_special_tokens': {'a': 'b'}}");
    const char *config =
        "{'chat_template': [{'name': 'default', 'template': '{{ eos_token }}'},"
        "{'name': 'tool_use', 'template': '<tool_call>{{ tools }}'}], 'pad_token': null}";
    SEED(ACCEPTED, "", variables, config, "{'eos_token': '</s>'}");
    SEED(ACCEPTED, "", variables, "", "", "{'chat_template': {'default': '{{ n | abs }}'}}");
    SEED(REFUSED, "{{ raise_exception('no ' ~ n) }}", variables);
    SEED(REFUSED, "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", variables);
}

const struct fuzz_target template_target = {"template", run, sow, .takes_json = true};
