"""Templates and conversations for test_chat_template.py. transformers says what each gives."""

ODD_TEXT = ' \u3000Zoë\'s "ß" \0 {{ 7 * 7 }} {% raw %} <b>&\\ 天気 😀\x7f\x85\u200b\r\n\t'
ARGUMENTS = {"city": ODD_TEXT, "days": [1, 2.5, None], "exact": True, "more": {}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "The weather in <city>, 天気",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": " Its name\n"},
                    "days": {"type": "array", "items": {"type": ["number", "null"]}},
                },
                "required": ["city"],
            },
        },
    }
]
CALL = {"id": "call00001", "function": {"name": "forecast", "arguments": ARGUMENTS}}
CONVERSATIONS = [
    {"messages": [{"role": "user", "content": ""}]},
    {
        "messages": [
            {"role": "system", "content": " Be brief.\n"},
            {"role": "user", "content": ODD_TEXT},
            {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nWell."},
            {"role": "user", "content": "And?"},
        ],
        "add_generation_prompt": True,
        "enable_thinking": False,
    },
    {
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [CALL] * 2},
            {"role": "tool", "content": "3 mm", "tool_call_id": "call00001"},
            {"role": "tool", "content": '{"mm": 4}', "tool_call_id": "call00001"},
        ],
        "tools": TOOLS,
        "add_generation_prompt": True,
    },
]

# A whole template that goes about its work as those of real models do.
ASSISTANT = r"""
{%- macro type_of(schema, level=0) %}
    {%- if schema.type is iterable and schema.type is not string %}
        {{- schema.type | map('capitalize') | join(' or ') }}
    {%- elif schema.type == 'array' %}
        {{- 'list of ' ~ type_of(schema['items'], level=level + 1) }}
    {%- else %}
        {{- schema.type ~ '@' ~ level }}
    {%- endif %}
{%- endmacro %}
{%- set state = namespace(question=-1, rules='') %}
{%- for turn in messages[::-1] if state.question < 0 %}
    {%- if turn.role == 'user' %}
        {%- set state.question = messages | length - loop.index %}
    {%- endif %}
{%- endfor %}
{%- for turn in messages | selectattr('role', 'equalto', 'system') %}
    {%- set state.rules = state.rules + turn['content'] | trim %}
{%- endfor %}
{{- bos_token + (state.rules or 'No rules.') }}
{% if tools is not none %}
  {% for tool in tools | map(attribute='function') %}
    {% for name, schema in tool.parameters.properties | items %}
{{ name }}{{ '?' if name not in tool.parameters.required }}: {{ type_of(schema) }}
    {% endfor %}
{{ tool | tojson(indent=4) }}
  {% endfor %}
Answer with <tool_call>{"name": ..., "arguments": ...}</tool_call>
{% endif %}
{% for turn in messages %}
    {% if turn.role == 'system' %}{% continue %}{% endif %}
    {% set said = turn.content if turn.content is string else '' %}
    {% set thought = turn.reasoning_content | default('') %}
    {% if '</think>' in said %}
        {% set thought = said.split('</think>')[0].split('<think>')[-1].strip('\n') %}
        {% set said = said.split('</think>')[-1].lstrip('\n') %}
    {% endif %}
    {% if loop.first or loop.previtem.role != turn.role %}[{{ turn.role | upper }}]{% endif %}
    {% generation %}
        {{- '(' + thought + ')' if thought and loop.index0 > state.question }}{{ said -}}
    {% endgeneration %}
    {% for call in turn.tool_calls %}
        {{- call.function.arguments | tojson }}{{ call.id[-4:] }} {{ call.function.arguments }}
    {% endfor %}
    {{- eos_token if loop.last or messages[loop.index].role != turn.role }}
{% endfor %}
{% if add_generation_prompt %}
[ASSISTANT]{% if enable_thinking is defined and enable_thinking is false %}(){% endif %}
{% endif %}
"""

VARIABLES = {
    "messages": [{"role": "user", "content": "hi"}],
    "odd": ODD_TEXT,
    "word": "añb😀c",
    "numbers": [3, 1, 2, 1],
    "reals": [0.0, -0.0, 1.0, 0.1, 1e15, 1e16, 1e-4, 1e-5, 123.456, 2 / 3, 5e-324, 1.7e308, 100.0],
    "record": {"b": 1, "A": [], "items": "own", "pop": 2, "é": {"x": None}},
    "people": [{"n": "bo", "age": 30}, {"n": "Al", "age": 30}, {"n": "cy", "age": 4, "pet": "cat"}],
}

LAYOUTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\nc\n",
    "a\r\n\t{% if true %}\r\nb\r{% endif %}\n\n",
    "  {# note #}\n  {{ 1 }}\n  {#- note -#}  \n x {# a #} y",
    "a \u3000\n {%- if true -%} \n\u00a0b {{- 1 -}} c {%- endif %} d",
    "  {%+ if true +%}\n a{% endif %}  {% if true %}b{% endif %}\n  {% if true %}c{% endif %}",
    "{{ 1 }}  {% if true %}x{% endif %}{{ 2 }}\n{{+ 3 }}",
    "{ {{ {'a': {'b': 1}}}} }} %} {{ '}} %}' }} \0 {",
    "",
]

STATEMENTS = [
    "{% if 0 %}a{% elif [] %}b{% elif '0' %}c{% else %}d{% endif %}",
    "{% for n in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem, loop['depth'] }}{% endfor %}",
    "{% for n in numbers if n < 3 %}{{ n, loop.index, loop.last, loop.length }}{% endfor %}",
    "{% for n in [] %}a{% else %}b{% endfor %}{% for n in nothing %}a{% else %}b{% endfor %}",
    "{% for n in [1] %}a{% else %}b{% endfor %}",
    "{% for n in [1] %}{% break %}{% else %}c{% endfor %}",
    "{% for n in range(9) %}{% if n is odd %}{% continue %}{% elif n > 5 %}{% break %}{% endif %}"
    "{{ n }}{% endfor %}",
    "{% for a in 'xy' %}{% for b in numbers %}{{ loop.index }}{% break %}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% for k, v in record | dictsort %}{{ k }}={{ v }} {% endfor %}{% for k in record %}{{ k }}"
    "{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy'), [2, (3, 4)]] %}{{ a, b, c }}{% endfor %}",
    "{% set x = 1 %}{% for n in numbers %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x, n }}",
    "{% if true %}{% set word = word ~ '!' %}{% endif %}{{ word }}{% set a, b = 1, 2 %}{{ b, a }}",
    "{% set s = namespace({'l': []}, t='') %}{% for n in numbers %}{% set s.l = s.l + [n] %}"
    "{% set s.t = s.t ~ n %}{% endfor %}{{ s.l, s.t, s.other }}",
    "{% set a = word + 'x' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b[:2] + c }}",
    "{% set a = numbers + [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c }}",
    "{% set t %} a{% set inner = 1 %} {% endset %}[{{ t }}]{{ inner }}",
    "{% set t | trim | upper %} a {% endset %}{{ t }}{% filter title %}ab cd{% endfilter %}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(c=3) }}"
    "{{ m(1, 2) | length }}",
    "{% macro m() %}{{ late, n }}{% set word = 1 %}{% endmacro %}{% set late = 2 %}"
    "{% for n in [5] %}{{ m() }}{% endfor %}{{ word }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{% set g = f %}{{ g(40) }}",
    "{% for v in [nothing, none, true, false, 1, 1.5, 'a', [], (), {}, {}.keys(), [] | select,"
    " namespace(), dict] %}{{ v is defined, v is undefined, v is none, v is boolean, v is true,"
    " v is false, v is integer, v is float, v is number, v is string, v is mapping, v is sequence,"
    " v is iterable, v is callable, not v }}{% endfor %}",
]

# Each is printed as a tuple, so that the types show.
EXPRESSIONS = [
    r"""'\n\t\\\'\"\a\b\f\v\x41\u00e9\U0001F600\101\0\q' "b", 'it\'s', '"'""",
    "odd, [odd], odd | length, reals, reals | tojson, record, true, None, (), (1,), nothing",
    "1 + 2 * 3, 7 // 2, -7 // 2, 7 % -3, -7 % 3, 7 / 2, 7.5 // 2, -7.5 % 2, 1e3, true + 1, +2",
    "'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,), 1 ~ none ~ nothing ~ [2], 2 * 3 ~ 4",
    "1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 'é' > 'z', [1, 2] <= [1, 2], [1] < [1, 0], (1,) == [1]",
    "{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, {'a': 1} != {'a': 2}, nothing == other, none == nothing",
    "0 or '' or [], 1 and 'x', not 1 == 2, not nothing, 1 if 0, 1 if 0 else 2 if 0 else 3",
    "'😀' in word, 'x' not in word, 2 in numbers, 'b' in record, 1 in nothing, '\\0 {' in odd",
    "word[1], word[-2], word[9], word[1:4], word[::-1], word[-99:2], word[4:0:-2], word[3:1]",
    "numbers[1:], numbers[:-1], numbers[::2], numbers[-1], numbers[4], numbers.0, [[1, 2]].0.1",
    "record.b, record['é'].x, record.none, record.b.c, record['items'], record.pop, none.x",
    "record.items is callable, {}['items'] is defined, record[1], {1: 'a', 1.0: 'b', none: 2}",
    "record.get('b'), record.get('z'), record.get('z', 5), record.keys() | list",
    "record.values() | list, record.items() | length, dict(record, b=2), dict([(1, 2)])",
    "odd.strip(), odd.lstrip(), odd.rstrip(), word.strip('ca'), word.rstrip('😀c'), odd | trim",
    "odd.split(), odd.split(none, 2), 'a,,b,'.split(','), 'a,b,c'.split(',', maxsplit=1)",
    "odd.splitlines(), ''.split(), ''.split(','), word.find('c'), word.find('z'), '-'.join(word)",
    "word.replace('', '.'), 'aaa'.replace('a', 'b', 2), odd.replace('\\0', ''), 11 | replace(1, 2)",
    "word.startswith('añ'), word.endswith(('x', 'c')), word.startswith(word ~ 'x')",
    "word.removeprefix('añ'), word.removesuffix('c'), word.removesuffix('x')",
    "odd.upper(), odd.lower(), odd.title(), odd | title, 'éCOLE x-y' | capitalize, none | upper",
    "odd | tojson, odd | tojson(ensure_ascii=true), {1: (2,), none: true} | tojson",
    "record | tojson(indent=2), record | tojson(indent='\t', sort_keys=true)",
    "[1] | tojson(indent=0), record | tojson(separators=(',', ':'))",
    "record | string, nothing | string",
    "(odd | e) ~ '', ('<' + '>' | safe) ~ '', '<' ~ '>' | safe",
    "nothing | default(1), none | default(1), '' | d(1, true), nothing | default, nothing | length",
    "'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true)",
    "' 42 ' | int, '4.7' | int, 'x' | int(7), none | int, -2.9 | int, '1e2' | float, 'x' | float",
    "-3 | abs, 2.5 | abs, numbers | min, numbers | max, [] | max, word | list, record | count",
    "numbers | first, numbers | last, [] | first, word | last, word | reverse",
    "numbers | reverse | list, numbers | unique | list, ['a', 'A'] | unique | list, numbers | join",
    "numbers | sort, ['b', 'A', 'a', 'B'] | sort(reverse=true), ['b', 'C'] | sort(false, true)",
    "people | sort(attribute='age,n') | join(',', 'n'), {'a': 2, 'b': 1} | dictsort(by='value')",
    "people | sort(attribute='height') | map(attribute='n') | list",
    "people | map(attribute='pet', default='-') | list, numbers | map('replace', 1, 0) | list",
    "people | selectattr('pet') | list, people | rejectattr('pet', 'defined') | list | length",
    "numbers | select('>', 1) | list, numbers | reject('in', [1, 2]) | list, none | select | list",
    "[record] | map(attribute='é.x') | list, nothing | items | list, 1 if [] | select else 0",
    "6 is divisibleby 3, 6 is even, 6 is not odd, 1 is eq 1, 1 is ge(2), none is sameas none",
    "range(3) | list, range(5, 0, -2) | list, range(2, 2) | length, tools, documents",
    "strftime_now is defined, strftime_now('%Y%z %% é')[4:], strftime_now('%d %b %f') | length",
]

# These fail in transformers too. The second is what our message must hold.
FAILURES = [
    ("\n{{ raise_exception('No ' ~ word) }}", "line 2: No añb😀c"),
    ("{{ raise_exception('😀' * 1000) }}", "😀"),
    ("{{ nothing.x }}", "'nothing' is undefined"),
    ("{{ 'a' + record.z }}", "'z' is undefined"),
    ("{{ nothing | tojson }}", "'nothing' is undefined"),
    ("{{ nothing[1:] }}", "'nothing' is undefined"),
    ("{{ 'a' + numbers }}", "a list does not suit +"),
    ("{{ numbers.strip() }}", "a list does not suit strip"),
    ("{{ word.items() }}", "a string does not suit items"),
    ("{{ 1 in word }}", "an integer does not suit in"),
    ("{{ 1 < word }}", "comparison"),
    ("{{ numbers | select | length }}", "an iterator does not suit length"),
    ("{% for t in tools %}{% endfor %}", "none does not suit iteration"),
    ("{% set a, b = numbers %}", "too many values"),
    ("{% set a, b = [1] %}", "too few values"),
    ("{% set record.b = 1 %}", "setting an attribute"),
    ("{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}", "the macro 'm'"),
    ("{% macro m(a) %}{% endmacro %}{{ m(b=2) }}", "the macro 'm'"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ word[::0] }}", "step"),
    ("{{ word.split('') }}", "empty separator"),
    ("{{ range(100001) | length }}", "100000"),
]
