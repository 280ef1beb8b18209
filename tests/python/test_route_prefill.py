"""What the router says to the replicas that prefill and to those that decode."""

import contextlib
import json

import pytest

from routing import Replica, Router
from support import eventually

LOST = {"do_remote_decode": False, "do_remote_prefill": True}


def long_prompt(topic):
    return [topic, *range(999)]


def params_of(request):
    return json.loads(request.body).get("kv_transfer_params")


def prefill_as(node):
    def answer(request):
        lease = {"kvferry_handoff": params_of(request)["kvferry_handoff"], "theirs": [1.5]}
        params = LOST | lease | {"remote_host": node, "remote_port": 7}
        request.server.returned.append(params)
        request.reply(200, json.dumps({"kv_transfer_params": params}).encode())

    return answer


@pytest.fixture
def setup():
    """A router, a replica that decodes, and one that prefills."""
    with contextlib.ExitStack() as stack:
        decode, prefill = (stack.enter_context(Replica()) for _ in range(2))
        prefill.answer = prefill_as("node")
        yield stack.enter_context(Router([decode.url], prefill=[prefill.url])), decode, prefill


def count(router, result):
    return router.metric(f'route_prefills_total{{result="{result}"}}')


def test_a_prefill_is_asked_for_one_token_and_its_object_is_passed_on(setup):
    router, decode, prefill = setup
    common = {"messages": [{"role": "user", "content": "é\0" * 900}], "top_p": 0.1234567890123}
    own = {"max_completion_tokens": 9, "min_tokens": 5, "n": 2, "stream": True}
    body = common | own | {"kv_transfer_params": {"max_offload_tokens": 3}}
    with router.connect() as connection:
        headers = {"Authorization": "Bearer key", "Accept-Encoding": "gzip"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        assert connection.getresponse().read().decode() == decode.address
    (first,), (second,) = prefill.requests, decode.requests
    asked = {"do_remote_decode": True, "do_remote_prefill": False, "max_offload_tokens": 3}
    asked["kvferry_handoff"] = prefill.returned[0]["kvferry_handoff"]
    assert json.loads(first.body) == common | {
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": asked,
    }
    assert json.loads(second.body) == body | {
        "kv_transfer_params": prefill.returned[0] | {"max_offload_tokens": 3}
    }
    assert [each.headers["Authorization"] for each in (first, second)] == ["Bearer key"] * 2
    assert [each.headers["Accept-Encoding"] for each in (first, second)] == [None, "gzip"]


def test_short_known_or_handed_off_prompts_go_straight_to_the_decode(setup):
    router, decode, prefill = setup
    router.ask(long_prompt(0))
    bodies = [
        {"prompt": list(range(200))},
        {"prompt": [*long_prompt(0), *range(100)]},
        {"prompt": long_prompt(1), "kv_transfer_params": LOST},
    ]
    for body in bodies:
        router.request("/v1/completions", body)
        assert decode.requests[-1].body == json.dumps(body).encode()
    assert (len(prefill.requests), count(router, "skipped")) == (1, 3)


def test_the_decode_is_told_before_the_prefill_answers_once_its_node_is_known(setup):
    router, decode, prefill = setup
    router.ask(long_prompt(0))

    def prefill_when_the_decode_knows(request):
        eventually(lambda: len(decode.requests) == 2)
        prefill_as("node")(request)

    def decode_when_prefilled(request):
        eventually(lambda: count(router, "overlapped") == 1)
        request.reply(200, b"done")

    prefill.answer, decode.answer = prefill_when_the_decode_knows, decode_when_prefilled
    assert router.ask(long_prompt(1)) == (200, "done")
    told, returned = params_of(decode.requests[1]), prefill.returned[1]
    assert told["kvferry_early"]
    assert all(told[name] == returned[name] for name in returned.keys() - {"theirs"})

    prefill.answer = prefill_as("node")
    assert router.ask([long_prompt(2), long_prompt(3)]) == (200, "done")
    assert params_of(decode.requests[2]) == prefill.returned[2]  # a batch waits


def wait_if_early(request):
    """As an engine does, it begins its answer at once."""
    request.begin()
    if params_of(request).get("kvferry_early"):
        request.wait_for_hang_up()
    else:
        request.send(json.dumps(params_of(request)).encode())
        request.send(b"")


@pytest.mark.parametrize(
    "trouble",
    [
        lambda request: request.drop(),
        lambda request: request.reply(429, b""),
        lambda request: request.reply(400, b""),
        lambda request: request.reply(200, b"{}"),
        prefill_as("elsewhere"),
    ],
)
def test_a_decode_that_was_told_wrong_is_asked_anew(trouble, setup):
    router, decode, prefill = setup
    router.ask(long_prompt(0))
    decode.answer = wait_if_early

    def fail_late(request):
        eventually(lambda: len(decode.requests) == 2)
        trouble(request)

    prefill.answer = fail_late
    status, text = router.ask(long_prompt(1))
    assert (status, json.loads(text)) == (200, [*prefill.returned, LOST][1])
    eventually(lambda: len(decode.hang_ups) == 1)


def test_both_sides_fail_over_and_a_prefill_is_not_repeated():
    with contextlib.ExitStack() as stack:
        decodes, prefills = ([stack.enter_context(Replica()) for _ in range(3)] for _ in range(2))

        def third_time_lucky(replicas, answer):
            def maybe(request):
                is_last = sum(len(each.requests) for each in replicas) == 3
                answer(request) if is_last else request.reply(503, b"")

            for each in replicas:
                each.answer = maybe

        third_time_lucky(prefills, prefill_as("node"))
        third_time_lucky(decodes, lambda request: request.reply(200, b"done"))
        urls = [[each.url for each in replicas] for replicas in (decodes, prefills)]
        router = stack.enter_context(Router(urls[0], prefill=urls[1]))
        assert router.ask(long_prompt(0)) == (200, "done")
        assert [len(each.requests) for each in decodes + prefills] == [1] * 6
        assert len({params_of(each.requests[0])["kvferry_handoff"] for each in decodes}) == 1


def test_a_frozen_prefill_is_left_and_with_none_the_decode_computes():
    with Replica() as decode, Replica() as prefill:
        checks = ["--health-interval-ms", 20, "--health-timeout-ms", 500]
        with Router([decode.url], *checks, prefill=[prefill.url]) as router:

            def freeze(request):
                prefill.health = None
                request.wait_for_hang_up()

            prefill.answer = freeze
            assert [router.ask(long_prompt(topic))[0] for topic in range(2)] == [200, 200]
            assert [params_of(each) for each in decode.requests] == [LOST, LOST]
            assert (len(prefill.requests), count(router, "failed")) == (1, 2)
            assert router.request("/health")[0] == 200


def test_a_client_that_leaves_ends_both_requests(setup):
    router, decode, prefill = setup
    router.ask(long_prompt(0))
    prefill.answer = decode.answer = lambda request: request.wait_for_hang_up()
    with router.connect() as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": long_prompt(1)}))
        eventually(lambda: len(decode.requests) == len(prefill.requests) == 2)
    eventually(lambda: decode.hang_ups and prefill.hang_ups)
    assert count(router, "dropped") == 1
