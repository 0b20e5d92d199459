"""Replies: reasoning, stop strings, incremental decoding and tool calls."""

import random

import pytest

from laguna_core.events import ToolCall
from laguna_core.settings import Sampling
from laguna_core.text.reply import ReplyParser, continuation
from tests.text.replies import CALL, END, END_CALL, END_THINK, THINK, call, feed, parse

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "on": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": ["1", "2"]},
    "code": {"$ref": "#/$defs/Code"},
    "cycle": {"$ref": "#/properties/cycle"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Code": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


@pytest.mark.parametrize(
    ("think", "parts", "reasoning", "text"),
    [
        (True, ["why", END_THINK, "so", END], "why", "so"),
        (False, ["so", 2, "more"], None, "so"),
        (True, ["cut off"], "cut off", ""),
        (True, [END_THINK, "so"], "", "so"),
        (True, ["a </think> b", END_THINK, "so"], "a </think> b", "so"),
        (True, ["why", END_THINK, END_THINK, "so"], "why", "so"),
        (False, [END_THINK, "so"], None, "so"),
        (True, ["why", END_THINK, "Use `", END_THINK, "` or ", THINK, "."], "why", "Use `</think>` or <think>."),
        (False, [THINK, "why", END_THINK, "so"], "why", "so"),
        (False, ["a", 5000, -1, 2**40, "b"], None, "ab"),
        (False, [CALL, "f", END_CALL], None, "<tool_call>f</tool_call>"),
    ],
)
def test_reasoning_and_answer_split_on_ids(codec, think, parts, reasoning, text):
    parser = parse(codec, *parts, think=think)
    assert (parser.reasoning, parser.text) == (reasoning, text)


@pytest.mark.parametrize(
    ("prompt", "inside"),
    [
        ([23, THINK], True),
        ([23, THINK, 70], True),
        ([THINK, END_THINK, 70], False),
        ([THINK, END, 70], False),
        ([70], False),
    ],
)
def test_the_start_state_comes_from_the_prompt(codec, prompt, inside):
    assert ReplyParser(codec, prompt, Sampling()).in_reasoning == inside


@pytest.mark.parametrize("end", [2, END])
def test_every_end_id_stops_unless_ignored(codec, end):
    assert parse(codec, "a", end, think=True).stopped
    parser = parse(codec, "a", end, "b", ignore_eos=True)
    assert (parser.stopped, parser.text) == (False, "ab")


def test_characters_are_streamed_whole(codec):
    parser = ReplyParser(codec, [END_THINK], Sampling())
    pieces = [parser.push(token)[0] for token in codec.encode("a東🙂\ufffd")]
    assert [piece for piece in pieces if piece] == ["a", "東", "🙂", "\ufffd"]
    assert parse(codec, *codec.encode("a東")[:-1]).text == "a\ufffd"


def test_a_partial_stop_string_is_held_back(codec):
    parser = ReplyParser(codec, [END_THINK], Sampling(stop=("END",)))
    assert [parser.push(token)[0] for token in codec.encode("aENxEN")] == ["a", "", "", "ENx", "", ""]
    assert parser.flush() == ("EN", "")


def test_stop_strings_leave_reasoning_and_calls_alone(codec):
    parts = "END", END_THINK, CALL, call("f", text="END"), END_CALL, "so END never"
    parser = parse(codec, *parts, think=True, tools=TOOLS, stop=("END",))
    assert (parser.reasoning, parser.text, parser.stopped) == ("END", "so ", True)
    assert parser.tool_calls == (ToolCall("f", {"text": "END"}),)


def test_stop_strings_match_a_search_of_the_whole_text(codec):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("ab東.", k=20))
        stops = tuple("".join(rng.choices("ab東.", k=rng.randint(1, 5))) for _ in range(2))
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        parser = parse(codec, text, stop=stops)
        assert (parser.text, parser.stopped) == (text[: min(found)[1]] if found else text, bool(found))


def test_any_ids_stream_to_their_final_text(codec):
    rng = random.Random(0)
    plain = range(27, 1100)
    for _ in range(300):
        tokens = rng.choices(plain, k=30)
        assert parse(codec, *tokens).text == codec.decode(tokens)
        mixed = rng.choices([*tokens, THINK, END_THINK, CALL, END_CALL, END], k=40)
        parse(codec, *mixed, think=rng.random() < 0.5, tools=TOOLS, stop=(" b", "a\ufffd"))


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("text", "  12\n\tindent \n", "  12\n\tindent \n"),
        ("text", "123", "123"),
        ("text", "", ""),
        ("text", "a</arg_value>b", "a</arg_value>b"),
        ("count", " 12\n", 12),
        ("count", "many", "many"),
        ("count", "NaN", "NaN"),
        ("on", "false", False),
        ("on", "True", True),
        ("items", '[1, "東"]', [1, "東"]),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("level", "1", "1"),
        ("code", "404", "404"),
        ("cycle", "1", 1),
        ("unknown", '{"a": 1}', {"a": 1}),
        ("unknown", "words", "words"),
    ],
)
def test_arguments_are_typed_by_schema(codec, key, raw, value):
    parser = parse(codec, CALL, call("f", **{key: raw}), END_CALL, END, tools=TOOLS)
    assert (parser.tool_calls, parser.text) == ((ToolCall("f", {key: value}),), "")
    assert type(parser.tool_calls[0].arguments[key]) is type(value)


def test_several_calls_with_newlines_between_tags(codec):
    spaced = (
        "f\n<arg_key>count</arg_key>\n<arg_value>1</arg_value>\n<arg_key>text</arg_key>\n<arg_value>x</arg_value>\n"
    )
    parser = parse(codec, "Looking.", CALL, spaced, END_CALL, CALL, "f", END_CALL, END, tools=TOOLS)
    assert parser.tool_calls == (ToolCall("f", {"count": 1, "text": "x"}), ToolCall("f", {}))
    assert parser.text == "Looking."


@pytest.mark.parametrize(
    "parts",
    [
        [CALL, call("f", text="cut")],
        [CALL, END_CALL],
        [CALL, "f<arg_key>text</arg_key>", END_CALL],
        [CALL, "two words", END_CALL],
        [CALL, call("f", text="a") + call("", text="b"), END_CALL],
        [CALL, "f", CALL, "g"],
        ["<tool_call>f</tool_call>"],
        ["a", END_CALL],
    ],
)
def test_a_malformed_or_cut_off_call_stays_visible(codec, parts):
    parser = parse(codec, *parts, tools=TOOLS)
    assert parser.tool_calls == ()
    assert parser.text == "".join(part if isinstance(part, str) else codec.decode([part]) for part in parts)


def test_a_call_inside_reasoning_is_ignored(codec):
    parser = parse(codec, CALL, "f", END_CALL, END_THINK, "no", think=True, tools=TOOLS)
    assert (parser.tool_calls, parser.reasoning, parser.text) == ((), "<tool_call>f</tool_call>", "no")


@pytest.mark.parametrize(
    ("parts", "text", "stopped"),
    [
        (["Four.</assistant>\n<user>More"], "Four.", True),
        (['Say "hi"</assistant>x'], 'Say "hi"', True),
        (["```\n1\n```\n</assistant>x"], "```\n1\n```\n", True),
        (["A stray ` mark.\nDone. </assistant>x"], "A stray ` mark.\nDone. ", True),
        (["It is `</assistant>`.<</assistant>x"], "It is `</assistant>`.<", True),
        (["It ends with </assistant> as usual."], None, False),
        (['END = "</assistant>"'], None, False),
        (["````md\n```\nHi.</assistant>\n````"], None, False),
        (["a </assist"], None, False),
    ],
)
def test_a_spelled_end_stops_unless_it_is_mentioned(codec, parts, text, stopped):
    for stop in (), ("</assistant>!",):
        parser = parse(codec, *parts, stop=stop)
        assert (parser.text, parser.stopped) == (text or parts[0], stopped)


def test_a_spelled_end_is_text_in_reasoning_and_under_ignore_eos(codec):
    assert parse(codec, "a.</assistant>b", END_THINK, "so", think=True).reasoning == "a.</assistant>b"
    assert parse(codec, "a.</assistant>b", ignore_eos=True).text == "a.</assistant>b"


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        (["Check.", END_THINK, "So"], "Check.So"),
        (["a\n", END_THINK, "b\n", END_THINK, "c"], "a\nb\nc"),
        (["The tag ", END_THINK, " ends it"], "The tag </think> ends it"),
        (["```\n", END_THINK, "\n```"], "```\n</think>\n```"),
        (["As in ", THINK, "Hmm.", END_THINK, "."], "As in <think>Hmm.</think>."),
    ],
)
def test_a_second_end_of_reasoning_is_dropped_unless_it_is_text(codec, parts, text):
    assert parse(codec, "why", END_THINK, *parts, think=True).text == text


def test_a_stop_string_sees_a_second_end_of_reasoning(codec):
    assert parse(codec, "a.", END_THINK, "b", stop=("</think>",)).text == "a."


@pytest.mark.parametrize(
    ("start", "parts", "text"),
    [("```\n", ["</assistant>\n", END_THINK], "</assistant>\n</think>"), ("Use ", [THINK, "."], "<think>.")],
)
def test_a_continued_answer_is_read_with_its_start(codec, start, parts, text):
    prompt = codec.prompt([{"role": "user", "content": "x"}, {"role": "assistant", "content": start}], think=False)
    parser = feed(codec, ReplyParser(codec, prompt.token_ids, Sampling()), parts)
    assert (parser.text, parser.reasoning) == (text, None)


def test_an_answer_that_goes_on_keeps_all_that_was_shown(codec):
    shown = "a.</assistant>b <"
    prompt = continuation(codec, codec.prompt([{"role": "user", "content": "x"}], think=False), shown, None)
    parser = ReplyParser(codec, prompt.token_ids, Sampling(), begun=prompt.reply_tokens)
    assert (parser.text, parser.stopped, parser.push(*codec.encode("c"))) == (shown, False, ("c", ""))
