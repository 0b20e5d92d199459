"""Reasoning that the server puts back never costs a reply its room."""

import json

import pytest

from tests.serve.scripted import rule
from tests.serve.test_streams import arguments_in
from tests.serve.wire import CHAT, TOOLS, body_for, call, fetch

CONTEXT = 704
THOUGHT = "t" * 45


@pytest.fixture
def it(serve):
    return serve(max_context=CONTEXT)


def second_turn(it, say, room, **more):
    """The body of a turn whose prompt, once the first reply's reasoning is put back, leaves `room` tokens."""
    it.script(rule(f"{THOUGHT}</think>Yes.", after=0), rule(say, after=1))
    body = body_for(CHAT, **more)
    fetch(it.url, CHAT, body | {"max_tokens": None, "n": 1})
    body["messages"] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "?"}]
    restored = fetch(it.url, CHAT, body | {"max_tokens": 1, "n": 1}).json["usage"]["prompt_tokens"]
    body["messages"][-1]["content"] += "?" * (CONTEXT - restored - room)
    return body


def joined(answer, key):
    return "".join(choice["delta"].get(key, "") for event in answer.events for choice in event["choices"])


@pytest.mark.parametrize("room", [-5, 1, 7, 14])
def test_a_reply_is_whole_wherever_the_context_fills(it, room):
    text = "東京 </a> is large."
    body = second_turn(it, f"Hm.</think>{text}", room)
    whole = fetch(it.url, CHAT, body).json
    streamed = fetch(it.url, CHAT, body | {"stream": True})
    (choice,) = whole["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Hm.", text)
    assert choice["finish_reason"] == "stop"
    assert (joined(streamed, "reasoning"), joined(streamed, "content")) == ("Hm.", text)
    assert whole["usage"]["prompt_tokens"] == CONTEXT - room - len(THOUGHT)
    assert whole["usage"]["completion_tokens"] == len(f"Hm.{text}".encode()) + 2


def test_reasoning_stays_while_the_reply_fits(it):
    reply = fetch(it.url, CHAT, second_turn(it, "</think>Four", room=6)).json
    assert reply["choices"][0]["message"]["content"] == "Four"
    assert THOUGHT in it.prompts()[-1]


@pytest.mark.parametrize("room", [35, 44])
def test_a_call_streams_once_across_the_two_parts(it, room):
    body = second_turn(it, "</think>" + call(body="abcdefghij"), room, tools=TOOLS[CHAT])
    events = fetch(it.url, CHAT, body | {"stream": True}).events
    assert json.loads("".join(arguments_in(events))) == {"body": "abcdefghij"}


@pytest.mark.parametrize("most", [10, 15])
def test_max_tokens_counts_both_parts_of_each_choice(it, most):
    body = second_turn(it, "</think>" + "a" * 20, room=10, max_tokens=most, n=2)
    choices = fetch(it.url, CHAT, body).json["choices"]
    assert [choice["message"]["content"] for choice in choices] == ["a" * (most - 1)] * 2
