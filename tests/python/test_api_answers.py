"""What the routes answer, mostly through OpenAI's own client."""

import json

import openai
import pytest
import torch
import transformers

from api_support import CONTEXT_TOKENS
from api_support import api as api
from api_support import checkpoint as checkpoint
from api_support import server as server
from serving import MODEL_NAME

# The client warns of every use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def complete(api, prompt, **fields):
    return api.completions.create(model=MODEL_NAME, prompt=prompt, extra_body=fields)


def chunks_of(api, prompt, **fields):
    stream = api.completions.create(model=MODEL_NAME, prompt=prompt, stream=True, extra_body=fields)
    return list(stream)


def chat(api, cue, messages=HELLO, **fields):
    fields["chat_template_kwargs"] = {"cue": cue}
    return api.chat.completions.create(model=MODEL_NAME, messages=messages, extra_body=fields)


def chat_streamed(api, cue, **fields):
    """As the client's own helper puts the chunks together."""
    fields["chat_template_kwargs"] = {"cue": cue}
    with api.chat.completions.stream(model=MODEL_NAME, messages=HELLO, extra_body=fields) as stream:
        return stream.until_done().current_completion_snapshot


def test_a_prompt_is_text_or_ids_or_a_list_of_either(api, checkpoint):
    count, euro = (checkpoint.tokenizer.encode(text) for text in ("x@count", "@euro"))
    for prompt in ("x@count", count):
        answer = complete(api, prompt, return_token_ids=True)
        (choice,) = answer.choices
        assert (choice.text, choice.finish_reason) == (" one two three four", "stop")
        assert choice.prompt_token_ids == count
        assert choice.token_ids == checkpoint.tokenizer.encode(choice.text + "<|end|>")
        assert (answer.object, answer.model) == ("text_completion", MODEL_NAME)
    for prompts in (["x@count", "@euro"], [count, euro]):
        answer = complete(api, prompts, n=2, max_tokens=3, echo=True)
        assert [(c.index, c.text, c.finish_reason) for c in answer.choices] == [
            (0, "x@count one two three", "length"),
            (1, "x@count one two three", "length"),
            (2, "@euro€", "length"),
            (3, "@euro€", "length"),
        ]
        usage = answer.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 12, 15)


@pytest.mark.parametrize(
    ("prompt", "fields", "pieces", "reason"),
    [
        ("@count", {"stop": "e tw"}, [" on", ""], "stop"),
        ("@count", {"stop": ["e twice", "four"]}, [" on", "e two", " thre", "e "], "stop"),
        ("@count", {"stop": "two!", "max_tokens": 2}, [" one", " two"], "length"),
        ("@count", {"stop": " t", "min_tokens": 2}, [" one", " two", ""], "stop"),
        ("@count", {"stop": "e t", "include_stop_str_in_output": True}, [" one", " t"], "stop"),
        ("@count", {"echo": True, "max_tokens": 2}, ["@count one", " two"], "length"),
        ("@euro", {}, ["", "", "€", "", "!", ""], "stop"),
        ("@euro", {"max_tokens": 2}, ["", "\ufffd"], "length"),
        ("@euro", {"skip_special_tokens": False}, ["", "", "€", "<|start|>", "!", ""], "stop"),
    ],
)
def test_a_stream_has_a_chunk_for_each_token_and_the_same_text(api, prompt, fields, pieces, reason):
    choices = [chunk.choices[0] for chunk in chunks_of(api, prompt, **fields)]
    assert [choice.text for choice in choices] == pieces
    assert [choice.finish_reason for choice in choices] == [None] * (len(pieces) - 1) + [reason]
    whole = complete(api, prompt, **fields)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("".join(pieces), reason)
    assert whole.usage.completion_tokens == len(pieces)


def test_tokens_can_end_an_answer_or_be_kept_from_ending_it(api, checkpoint):
    two, letter = checkpoint.tokenizer.encode(" twoq")
    assert complete(api, "@count", stop_token_ids=[two]).choices[0].text == " one"
    assert complete(api, "@count", max_tokens=9, ignore_eos=True).usage.completion_tokens == 9
    assert complete(api, "@count", max_tokens=9, min_tokens=9).usage.completion_tokens == 9
    assert complete(api, "@count", max_tokens=3, logit_bias={letter: 100}).choices[0].text == "qqq"


def test_a_seed_repeats_each_choice_and_no_seed_does_not(api):
    def sample(**fields):
        answer = complete(api, "a", ignore_eos=True, return_token_ids=True, **fields)
        return [tuple(choice.token_ids) for choice in answer.choices]

    three = sample(n=3, seed=5)
    assert len(set(three)) == 3
    assert sample(n=2, seed=5) == three[:2]
    assert not set(sample(n=3, seed=6)) & set(three)
    assert sample() != sample()
    assert sample(top_k=1) == sample(temperature=0) == sample(top_p=0) == sample(min_p=1)

    streamed = [(), (), ()]
    for chunk in chunks_of(api, "a", n=3, seed=5, ignore_eos=True, return_token_ids=True):
        streamed[chunk.choices[0].index] += tuple(chunk.choices[0].token_ids)
    assert streamed == three


def test_usage_says_where_the_prompt_came_from(api):
    def usage(**fields):
        options = {"include_usage": True}
        *rest, last = chunks_of(api, "u" * 39 + "@count", stream_options=options, **fields)
        assert last.choices == []
        assert {chunk.usage for chunk in rest} == {None}
        return last.usage

    assert usage().prompt_tokens_details.cached_tokens == 0
    again = usage(n=2)
    assert (again.prompt_tokens, again.completion_tokens) == (40, 10)
    assert again.prompt_tokens_details.model_dump(exclude_none=True) == {
        "cached_tokens": 32,
        "device_tokens": 32,
        "ram_tokens": 0,
        "disk_tokens": 0,
        "peer_tokens": 0,
    }
    assert usage(cache_salt="mine").prompt_tokens_details.cached_tokens == 0
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [c.usage.completion_tokens for c in chunks_of(api, "@count", stream_options=options)]
    assert counts == [1, 2, 3, 4, 5, 5]


def test_logprobs_are_the_models_in_both_shapes(api, checkpoint):
    fields = {"max_tokens": 4, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    answer = chat(api, "", logprobs=True, top_logprobs=3, **fields)
    prompt, tokens = answer.prompt_token_ids, answer.choices[0].token_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder)
    with torch.no_grad():
        rows = model(torch.tensor([prompt + tokens])).logits[0, -5:-1].log_softmax(-1)
    old = complete(api, prompt, logprobs=3, **fields).choices[0].logprobs
    for i, entry in enumerate(answer.choices[0].logprobs.content):
        assert entry.logprob == pytest.approx(rows[i, tokens[i]].item(), abs=1e-3)
        best = [top.logprob for top in entry.top_logprobs]
        assert best == pytest.approx(rows[i].topk(3).values.tolist(), abs=1e-3)
        assert old.tokens[i] == entry.token
        assert old.token_logprobs[i] == pytest.approx(entry.logprob, abs=1e-3)
        named = {top.token: top.logprob for top in [*entry.top_logprobs, entry]}
        assert old.top_logprobs[i] == pytest.approx(named, abs=1e-3)
    assert len(old.tokens) == len(answer.choices[0].logprobs.content) == 4


def test_logprobs_spell_parts_of_a_character(api):
    names = [r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "<|start|>", "!", "<|end|>"]
    old = complete(api, "@euro", logprobs=20).choices[0].logprobs
    assert (old.tokens, old.text_offset) == (names, [0, 0, 0, 1, 1, 2])
    assert {len(top) for top in old.top_logprobs} == {20}
    for answer in (chat(api, "@euro", logprobs=True), chat_streamed(api, "@euro", logprobs=True)):
        content = answer.choices[0].logprobs.content
        assert [entry.token for entry in content] == names
        assert bytes(byte for entry in content[:3] for byte in entry.bytes).decode() == "€"


def test_a_long_answer_comes_whole(api):
    answer = complete(api, "a", n=4, max_tokens=60, ignore_eos=True, logprobs=20)
    assert [len(choice.logprobs.top_logprobs) for choice in answer.choices] == [60] * 4


def test_chat_answers_as_the_assistant(api):
    for ask in (chat, chat_streamed):
        answer = ask(api, "@count", n=2, max_completion_tokens=2, max_tokens=1)
        assert [(c.message.role, c.message.content, c.finish_reason) for c in answer.choices] == [
            ("assistant", " one two", "length")
        ] * 2


def test_a_conversation_becomes_the_prompt_that_transformers_makes(api, server, checkpoint):
    def call(arguments):
        return {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}

    parts = [{"type": "text", "text": "Two"}, {"type": "text", "text": "parts\0"}]
    sent = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": "Hm", "tool_calls": [], "refusal": None},
        {"role": "assistant", "content": None, "tool_calls": [call('{"é":[1]}'), call("")]},
        {"role": "tool", "content": "sunny", "tool_call_id": "c"},
    ]
    meant = [
        {"role": "system", "content": "Two\nparts\0"},
        {"role": "assistant", "content": "Hm"},
        {"role": "assistant", "content": "", "tool_calls": [call({"é": [1]}), call({})]},
        sent[3],
    ]
    for adds in (True, False):
        fields = {"tools": TOOLS, "add_generation_prompt": adds}
        text = checkpoint.tokenizer.apply_chat_template(meant, tokenize=False, cue="?", **fields)
        expected = checkpoint.tokenizer.encode(text)
        answer = chat(api, "?", sent, max_tokens=1, return_token_ids=True, **fields)
        assert answer.prompt_token_ids == expected
        body = fields | {"messages": sent, "chat_template_kwargs": {"cue": "?"}}
        assert json.loads(server.request("/tokenize", body)[1])["tokens"] == expected


@pytest.mark.parametrize("ask", [chat, chat_streamed])
def test_tool_calls_are_parsed(api, ask):
    def outcome(cue, **fields):
        choice = ask(api, cue, tools=TOOLS, **fields).choices[0]
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        functions = [(call.function.name, call.function.arguments) for call in calls]
        return choice.message.content, functions, choice.finish_reason

    weather = ("weather", '{"city": "Zürich", "days": 0.1}')
    assert outcome("@call") == ("Looking.", [weather, ("time", "{}")], "tool_calls")
    assert outcome("@call", max_tokens=2) == (
        'Looking.\n<tool_call>\n{"name": "weather", "argu',
        [],
        "length",
    )
    assert outcome("@call", parallel_tool_calls=False) == ("Looking.", [weather], "tool_calls")
    assert outcome("@broken") == (
        'See <tool_call>{"name": oops}</tool_call> and <tool_ca',
        [],
        "stop",
    )
    content, calls, reason = outcome("@call", tool_choice="none")
    assert (content.count("<tool_call>"), calls, reason) == (2, [], "stop")


def test_text_goes_to_tokens_and_back(server, checkpoint):
    text = "<|start|>héllo 🙂\0"
    tokens = checkpoint.tokenizer.encode(text)
    assert json.loads(server.request("/tokenize", {"model": MODEL_NAME, "prompt": text})[1]) == {
        "count": len(tokens),
        "max_model_len": CONTEXT_TOKENS,
        "tokens": tokens,
        "token_strs": None,
    }
    assert json.loads(server.request("/detokenize", {"tokens": tokens})[1]) == {"prompt": text}
    assert json.loads(server.request("/tokenize", {"prompt": ""})[1])["tokens"] == []
    assert json.loads(server.request("/detokenize", {"tokens": []})[1]) == {"prompt": ""}


def test_the_model_is_listed(api):
    (model,) = api.models.list()
    assert (model.id, model.max_model_len) == (MODEL_NAME, CONTEXT_TOKENS)
    assert api.models.retrieve(MODEL_NAME) == model
    with pytest.raises(openai.NotFoundError, match="other/one"):
        api.models.retrieve("other/one")


def test_metrics_count_requests_and_tokens(api, server):
    names = [
        'http_requests_total{status="200"}',
        'time_to_first_token_seconds_count{operation="chat"}',
        'time_between_tokens_seconds_count{operation="chat"}',
        'time_between_tokens_seconds_count{operation="completions"}',
    ]
    before = [server.metric(name) for name in names]
    chat(api, "@count", n=2)
    chunks_of(api, "@count")
    assert [server.metric(name) - n for name, n in zip(names, before, strict=True)] == [2, 2, 8, 4]
