"""What the server remembers between requests, and for whom."""

from unittest.mock import Mock

import pytest

from laguna_cli.api.failures import Failure
from laguna_cli.api.stored import StoredResponses
from laguna_cli.options import SamplingChoices
from laguna_cli.remote.find import find_server
from laguna_cli.serve.service import Service
from laguna_core.engine import Request
from laguna_core.errors import UsageError
from laguna_core.settings import Sampling
from tests.serve.scripted import rule
from tests.serve.wire import CHAT, MESSAGES, PLAIN, RESPONSES, TOOLS, body_for, call, fetch, usage_of

SECRET = "My PIN is 4821. " * 12


def response_in(answer):
    return answer.json or answer.events[-1]["response"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_can_be_named_in_place_of_its_items(serve, stream):
    it = serve()
    it.script(rule("Hm.</think>" + call(path="a"), after=0), rule("</think>Saved.", after=1))
    shared = {"tools": TOOLS[RESPONSES], "stream": stream}
    first = response_in(fetch(it.url, RESPONSES, shared | {"input": "Save it.", "instructions": "Only once."}))
    asked = {"role": "user", "content": "Save it."}
    result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "ok"}
    thought, called = (item["id"] for item in first["output"])
    fetch(it.url, RESPONSES, shared | {"input": [asked, *first["output"], result]})
    fetch(
        it.url,
        RESPONSES,
        shared | {"input": [asked, {"type": "item_reference", "id": thought}, {"id": called}, result]},
    )
    second = response_in(fetch(it.url, RESPONSES, shared | {"input": [result], "previous_response_id": first["id"]}))
    spelled, referred, followed = it.prompts()[1:]
    assert spelled == referred == followed
    assert "Only once." not in followed
    assert second["previous_response_id"] == first["id"]
    fetch(it.url, RESPONSES, shared | {"input": "Again.", "previous_response_id": second["id"], "max_output_tokens": 1})
    assert it.prompts()[-1].startswith(followed + "</think>Saved.")


def kept(stored, name, text="Hi", **more):
    output = [{"id": f"msg_{name}", "type": "message", "role": "assistant", "content": f"Reply {name}."}]
    stored.read({"input": text, **more}).keep({"id": name, "output": output})


def test_old_responses_make_room_but_not_those_of_a_conversation_that_goes_on():
    stored = StoredResponses(budget=40_000)
    kept(stored, "idle", "x" * 5000)
    kept(stored, "0", "first")
    for turn in range(1, 10):
        kept(stored, f"other {turn}", f"{turn}" * 5000)
        kept(stored, f"{turn}", previous_response_id=f"{turn - 1}")
    messages = stored.read({"input": "Last.", "previous_response_id": "9"}).fields.messages
    assert (len(messages), messages[0]["content"]) == (21, "first")
    assert sum(len(value) for _, value in stored.dump()) < 40_000
    with pytest.raises(Failure, match="previous response with id 'idle' was not found"):
        stored.read({"input": "Hi", "previous_response_id": "idle"})


def test_references_cannot_stand_for_more_than_a_body_may_hold():
    stored = StoredResponses()
    kept(stored, "large", "x" * (1 << 20))
    with pytest.raises(UsageError, match="bytes of history"):
        stored.read({"input": [{"type": "item_reference", "id": "large"}] * 40})


def test_a_response_is_not_found_under_another_salt_or_if_it_was_not_to_be_stored(serve):
    it = serve()
    it.script(rule("</think>Teal."))
    salted = fetch(it.url, RESPONSES, {"input": "Hi", "cache_salt": "a"}).json
    unstored = fetch(it.url, RESPONSES, {"input": "Hi", "store": False}).json
    assert (salted["store"], unstored["store"]) == (True, False)
    for response, salt, status in [(salted, "a", 200), (salted, "b", 400), (salted, None, 400), (unstored, None, 400)]:
        reference = {"type": "item_reference", "id": response["output"][0]["id"]}
        for named in ({"input": "More", "previous_response_id": response["id"]}, {"input": [reference]}):
            assert fetch(it.url, RESPONSES, named | {"cache_salt": salt}).status == status


@pytest.mark.parametrize("route", [CHAT, PLAIN, RESPONSES, MESSAGES])
def test_a_prefix_is_cached_only_under_its_own_salt(serve, route):
    it = serve()
    for salt in ("a", "b", None, "\ud800", "a"):
        assert fetch(it.url, route, body_for(route, SECRET, max_tokens=1, cache_salt=salt)).status == 200
    assert [reply["cached_tokens"] > 0 for reply in it.replies()] == [False, False, False, False, True]


def test_a_text_is_encoded_again_under_another_salt(serve, monkeypatch):
    it = serve()
    vocabulary = it.engine.setup.codec._vocabulary
    encode = Mock(wraps=vocabulary._encode_text)
    monkeypatch.setattr(vocabulary, "_encode_text", encode)
    counts = []
    for salt in ("a", "b", "a"):
        encode.reset_mock()
        fetch(it.url, MESSAGES, body_for(MESSAGES, system=SECRET, max_tokens=1, cache_salt=salt))
        counts.append(encode.call_count)
    assert counts[0] == counts[1] > counts[2] == 0


def test_no_salt_reaches_what_came_through_the_owners_socket(serve):
    it = serve()
    setup = it.engine.setup
    prompt = setup.codec.prompt([{"role": "user", "content": SECRET}])
    engine = find_server(setup.settings, "chat")
    for _ in range(2):
        engine.submit(Request(prompt, Sampling(max_tokens=1), cache="replies"))
        while engine.busy:
            engine.step()
    engine.close()
    assert it.replies()[1]["cached_tokens"] > 0
    for salt in (None, "owner", "http:"):
        usage = usage_of(fetch(it.url, PLAIN, {"prompt": prompt.token_ids, "max_tokens": 1, "cache_salt": salt}))
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0


def test_reasoning_is_put_back_only_under_its_own_salt_and_after_a_restart(serve):
    it = serve()
    it.script(rule("Private thought.</think>Yes."))
    first = fetch(it.url, RESPONSES, body_for(RESPONSES, cache_salt="a")).json
    restarted = Service(it.engine.setup, SamplingChoices(), reuse_replies=True)
    restarted.load_turns(it.server.service.dump_turns())
    assert restarted.dump_turns() == it.server.service.dump_turns()
    again = serve()
    again.script(rule("</think>Yes."))
    again.server.service.load_turns(restarted.dump_turns())
    body = body_for(CHAT)
    body["messages"] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    for salt in ("b", None, "a"):
        fetch(again.url, CHAT, body | {"cache_salt": salt})
        assert ("Private thought." in again.prompts()[-1]) == (salt == "a")
    followed = {"input": "Why?", "previous_response_id": first["id"], "cache_salt": "a"}
    assert fetch(again.url, RESPONSES, followed).status == 200
