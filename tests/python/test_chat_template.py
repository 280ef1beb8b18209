"""The engine's chat templates, held against transformers' own renderer."""

import json
import shutil
import subprocess
from pathlib import Path

import jinja2
import pytest
import tokenizers
import transformers

import kvferry
import template_cases as cases
from models import SMOLLM2, hub_file

HELLO = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture(scope="module")
def probe():
    """Asks tests/probes/template.c."""
    command = Path(kvferry.command_path()).with_name("probe_template")
    with subprocess.Popen([command], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(folder, variables, override=None):
            request = {"folder": folder, "variables": variables, "override": override}
            process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())


def load_tokenizer(folder):
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def apply(tokenizer, variables, **options):
    rest = dict(variables)
    return tokenizer.apply_chat_template(rest.pop("messages"), tokenize=False, **rest, **options)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_files(folder, {"tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"}})
    return folder


@pytest.fixture(scope="module")
def ours(probe, checkpoint):
    def render(template, variables=cases.VARIABLES):
        write_files(checkpoint, {"given.jinja": template})
        return probe(checkpoint, variables, checkpoint / "given.jinja")

    return render


@pytest.fixture(scope="module")
def theirs(checkpoint):
    tokenizer = load_tokenizer(checkpoint)

    def render(template, variables=cases.VARIABLES):
        return apply(tokenizer, variables, chat_template=template)

    return render


def text_of(answer):
    assert "error" not in answer
    return answer["text"]


@pytest.mark.parametrize(
    "templates",
    [cases.LAYOUTS, cases.STATEMENTS, ["{{ (" + text + ",) }}" for text in cases.EXPRESSIONS]],
    ids=["white space", "statements", "expressions"],
)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_constructs_render_as_in_transformers(ours, theirs, templates):
    for template in templates:
        assert text_of(ours(template)) == theirs(template), template


@pytest.mark.parametrize("template", [cases.ASSISTANT, "{{ messages }}"], ids=["whole", "messages"])
def test_conversations_render_as_in_transformers(ours, theirs, template):
    for conversation in cases.CONVERSATIONS:
        assert text_of(ours(template, conversation)) == theirs(template, conversation)


def test_what_fails_in_transformers_fails_with_its_cause(ours, theirs):
    for template, cause in cases.FAILURES:
        with pytest.raises((jinja2.TemplateError, TypeError, ValueError, ArithmeticError)):
            theirs(template)
        answer = ours(template)
        assert (answer["stage"], answer["status"]) == ("render", "invalid"), template
        assert cause in answer["error"]


def test_smollm2_renders_as_in_transformers(probe, tmp_path):
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(hub_file(SMOLLM2, name), tmp_path / name)
    tokenizer = load_tokenizer(tmp_path)
    for conversation in cases.CONVERSATIONS[:2]:
        assert text_of(probe(tmp_path, conversation)) == apply(tokenizer, conversation)


@pytest.mark.parametrize(
    ("construct", "name"),
    [
        ("{% include 'other' %}", "the tag 'include'"),
        ("{% for x in y recursive %}{% endfor %}", "'recursive'"),
        ("{{ x | wordwrap }}", "the filter 'wordwrap'"),
        ("{{ x | map('wordwrap') }}", "the filter 'wordwrap'"),
        ("{{ x | map(y) }}", "a computed name in 'map'"),
        ("{{ x is escaped }}", "the test 'escaped'"),
        ("{{ x | selectattr('a', 'escaped') }}", "the test 'escaped'"),
        ("{{ x.zfill(3) }}", "the method 'zfill'"),
        ("{{ x.find('a', 3) }}", "argument 2 of 'find'"),
        ("{{ x | int(base=2) }}", "the argument 'base' of 'int'"),
        ("{{ lipsum() }}", "'lipsum'"),
        ("{{ x[0]() }}", "calling"),
        ("{% macro m() %}{{ varargs }}{% endmacro %}", "'varargs'"),
        ("{{ '%s' % x }}", "formatting"),
        ("{{ x ** 2 }}", "'**'"),
        ("{{ dict(**x) }}", "unpacking"),
    ],
)
def test_an_unknown_construct_is_refused_at_open_even_in_a_dead_branch(ours, construct, name):
    answer = ours("{# one\ntwo #}{% if false -%}\n" + construct + "\n{% endif %}")
    assert (answer["stage"], answer["status"]) == ("open", "unsupported")
    assert "given.jinja: line 3: " in answer["error"]
    assert name in answer["error"]


def test_bad_syntax_is_refused_at_open(ours):
    for template, cause in [
        ("{% if x %}", "expected endif"),
        ("{% for x in y %}{% endif %}", "expected endfor"),
        ("\n{% endif %}", "line 2: expected a tag that opens a block, but found endif"),
        ("{% break %}", "no loop"),
        ("{{ 1 + }}", "expected an expression"),
        ("{{ x", "'}}' is missing"),
        ("{# x", "'#}' is missing"),
        ("{{ 'x }}", "not closed"),
        (r"{{ '\ud800' }}", "bad escape"),
        ("{{ é }}", "'é' is unexpected"),
        ("{{ " + "(" * 10000 + ")" * 10000 + " }}", "deep"),
        ("{% if x %}" * 10000, "deep"),
    ]:
        answer = ours(template)
        assert (answer["stage"], answer["status"]) == ("open", "invalid"), template
        assert cause in answer["error"]


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deep"),
        ("{% for i in range(999) %}{% set s.x = [s.x] %}{% endfor %}{{ s.x }}", "deep"),
        ("{% for i in range(9999) %}{{ 'y' in big }}{% endfor %}", "steps"),
        ("{% for i in range(9999) %}{% set copy = 'y' + big %}{% endfor %}", "memory"),
        ("{{ big * 9999 }}", "a text of more than 64 MiB"),
        ("{{ 9223372036854775807 + 1 }}", "64 bits"),
    ],
)
def test_rendering_is_bounded(ours, template, limit):
    answer = ours("{% set s = namespace(x=0) %}{% set big = 'x' * 1000 * 1000 %}" + template)
    assert (answer["stage"], answer["status"]) == ("render", "invalid")
    assert limit in answer["error"]


def test_a_long_conversation_stays_within_the_bounds(ours):
    """Copying the total, the list or the slice at each turn would exceed them."""
    template = (
        "{% set s = namespace(text='', seen=[]) %}{% for m in messages %}"
        "{% set s.text = s.text + messages[loop.index0:][0].content %}"
        "{% set s.seen = s.seen + [m] %}{% endfor %}{{ s.text }}{{ s.seen | length }}"
    )
    messages = [{"role": "user", "content": f"{n:40}"} for n in range(20000)]
    expected = "".join(message["content"] for message in messages) + "20000"
    assert text_of(ours(template, {"messages": messages})) == expected


def test_messages_must_be_a_list_of_objects(ours):
    for variables in [{}, {"messages": []}, {"messages": "hi"}, {"messages": ["hi"]}]:
        assert "messages" in ours("x", variables)["error"]


TOKENS = "{{ bos_token, eos_token, pad_token, image_token, marker, add_bos_token }}"
NAMED = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
OLD_TOKENS = {"bos_token": {"content": "<old>"}, "pad_token": "<pad>"}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": NAMED}},
        {"tokenizer_config.json": {"chat_template": NAMED}, "chat_template.jinja": "file"},
        {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"},
        {
            "tokenizer_config.json": {"chat_template": "config"},
            "chat_template.json": {"chat_template": "processor"},
        },
        {
            "tokenizer_config.json": {
                "chat_template": TOKENS,
                "bos_token": {"__type": "AddedToken", "content": "<s>"},
                "eos_token": "</s>",
                "pad_token": None,
                "image_token": "<image>",
                "extra_special_tokens": {"marker": "<mark>"},
                "add_bos_token": True,
                "added_tokens_decoder": {},
            },
            "special_tokens_map.json": OLD_TOKENS,
        },
        {
            "tokenizer_config.json": {"chat_template": TOKENS, "bos_token": "a", "eos_token": "b"},
            "special_tokens_map.json": OLD_TOKENS,
        },
        {
            "tokenizer_config.json": {"chat_template": TOKENS, "bos_token": "a", "eos_token": "b"},
            "special_tokens_map.json": {"bos_token": None},
        },
    ],
)
def test_templates_and_tokens_come_from_where_transformers_takes_them(probe, tmp_path, files):
    write_files(tmp_path, files)
    tokenizer = load_tokenizer(tmp_path)
    for extra in [{}, {"tools": None}, {"tools": []}, {"tools": cases.TOOLS}, {"eos_token": "own"}]:
        assert text_of(probe(tmp_path, HELLO | extra)) == apply(tokenizer, HELLO | extra)


def test_missing_and_broken_sources_are_told_apart(probe, tmp_path):
    assert probe(tmp_path, HELLO)["status"] == "miss"
    assert probe(tmp_path, HELLO, tmp_path / "absent.jinja")["status"] == "invalid"
    write_files(tmp_path, {"chat_template.json": {"chat_template": "processor"}})
    assert text_of(probe(tmp_path, HELLO)) == "processor"
    for broken in ["{", {"chat_template": 7}, {"chat_template": [{"name": "default"}]}]:
        write_files(tmp_path, {"tokenizer_config.json": broken})
        answer = probe(tmp_path, HELLO)
        assert answer["status"] == "corrupt"
        assert "tokenizer_config.json" in answer["error"]
    (tmp_path / "chat_template.jinja").write_bytes(b"a\n\xff")
    assert "line 2: the template is not UTF-8" in probe(tmp_path, HELLO)["error"]


def test_a_template_says_whether_it_takes_tools_and_how_they_are_called(ours):
    for template, expected in [
        (cases.ASSISTANT, (True, True)),
        (r'{{ tools ~ "<tool_call>{\"arguments\": " }}', (True, True)),
        ("{{ tools }}<tool_call><function=name>", (True, False)),
        ('tools {{ messages[0].tools }}{# <tool_call> "arguments": #}', (False, False)),
    ]:
        answer = ours(template, HELLO)
        assert (answer["takes_tools"], answer["hermes"]) == expected
