"""What one request may hold, and that its work is its own."""

import json
import threading
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laguna_cli.api import limits
from tests.serve import hogs
from tests.serve.scripted import rule
from tests.serve.wire import CHAT, MESSAGES, PLAIN, RESPONSES, begin, body_for, fetch, until

TRICKY = st.text('\\",[{:a', max_size=6)
JSON = st.recursive(
    TRICKY,
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(TRICKY, inner, min_size=1, max_size=3),
)


def values_in(value):
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + values_in(each) for each in inside)


def structures_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(structures_in, value.values()))
    return 1 + sum(map(structures_in, value)) if isinstance(value, list) else 0


@settings(derandomize=True, deadline=None, database=None)
@given(JSON, st.integers(1, 9))
def test_values_are_counted_exactly_wherever_a_block_ends(value, block):
    body = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_BLOCK", block)
        assert limits._count(body) == (values_in([value]), structures_in([value]))


def test_a_request_past_a_limit_is_refused_with_that_limit(serve, monkeypatch):
    it = serve()
    monkeypatch.setattr("laguna_cli.serve.service.MAX_PROMPT_TOKENS", 10_000)
    turns = hogs.messages(limits.MAX_MESSAGES + 1)[1]["messages"]
    scored = {"prompt": [[40] * 4000] * 2, "echo": True, "logprobs": 20}
    monkeypatch.setattr("laguna_cli.serve.service.MAX_PROMPT_SCORES", 100_000)
    for words, request in [
        *hogs.past_the_limits().items(),
        ("1,200,000 JSON values", (PLAIN, {"prompt": [1] * limits.MAX_VALUES})),
        ("20,000 messages", (MESSAGES, {"messages": turns})),
        ("20,000 input items", (RESPONSES, {"input": turns})),
        ("10,000 prompt tokens", hogs.long_prompt(100, n=101)),
        ("10,000 prompt tokens", (PLAIN, {"prompt": [[40] * 4000] * 3})),
        ("100,000 log-probabilities", (PLAIN, scored)),
        ("256 characters in a tool's name", (RESPONSES, body_for(RESPONSES, tools=[{"name": "n" * 257}]))),
    ]:
        answer = fetch(it.url, *request)
        assert answer.status in (400, 413)
        assert words in answer.json["error"]["message"]
    assert it.prompts() == []


def test_a_long_text_full_of_commas_is_an_overflow_on_which_agents_compact(serve):
    answer = fetch(serve().url, CHAT, body_for(CHAT, '"1",[' * limits.MAX_VALUES))
    assert answer.json["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("tokens", "most"), [(1 << 20, 4), (1, 1)])
def test_the_engine_gets_a_few_of_many_replies_at_a_time(serve, monkeypatch, tokens, most):
    monkeypatch.setattr("laguna_cli.serve.replies._OPEN_TOKENS", tokens)
    it = serve(concurrency=2)
    it.script(rule("</think>ab"))
    open_jobs = []
    step = it.engine.step
    it.engine.step = lambda: open_jobs.append(len(it.server.dispatcher.open_jobs())) or step()
    choices = fetch(it.url, CHAT, body_for(CHAT, n=11)).json["choices"]
    assert [(choice["index"], choice["message"]["content"]) for choice in choices] == [(n, "ab") for n in range(11)]
    assert max(open_jobs) == most


@pytest.mark.parametrize(("heavy", "threads"), [({"padding": "x" * 100_000}, 2), ({"guided_regex": "a"}, 4)])
def test_a_slow_prompt_holds_up_no_plain_one_and_stops_when_its_client_leaves(serve, heavy, threads):
    it = serve()
    callers = []
    release = threading.Event()
    prepare = it.server.service.prepare

    def slowly(asked, caller):
        if asked.fields.seed == 1:
            callers.append(caller)
            release.wait(30)
        return prepare(asked, caller)

    it.server.service.prepare = slowly
    slow = body_for(CHAT, seed=1, **heavy)
    connections = [begin(it.url, CHAT, slow) for _ in range(6)]
    until(lambda: len(callers) >= threads)
    assert fetch(it.url, CHAT, body_for(CHAT, max_tokens=1)).status == 200
    for connection in connections:
        connection.close()
    until(lambda: 'status="499"} 6.0' in fetch(it.url, "/metrics").text)
    assert [caller.gone.is_set() for caller in callers] == [True] * threads
    release.set()
    assert fetch(it.url, CHAT, slow | {"seed": 2, "max_tokens": 1}).status == 200
    assert (len(callers), len(it.prompts())) == (threads, 2)


def test_requests_name_their_client_and_each_is_a_group(serve):
    it = serve()
    requests = []
    submit = it.engine.submit
    it.engine.submit = lambda request: requests.append(request) or submit(request)
    for agent, n in (("one", 2), ("one", 1), ("two", 1)):
        with closing(begin(it.url, CHAT, body_for(CHAT, n=n, max_tokens=1), {"User-Agent": agent})) as connection:
            connection.getresponse().read()
    assert [each.client == requests[0].client for each in requests] == [True, True, True, False]
    assert [each.group == requests[0].group for each in requests] == [True, True, False, False]
