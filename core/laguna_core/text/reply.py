"""A stream of generated ids, split into reasoning, answer and tool calls as it arrives."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from laguna_core.events import ToolCall
from laguna_core.settings import Sampling
from laguna_core.text.codec import Codec, Prompt
from laguna_core.text.messages import normalise_tools
from laguna_core.text.tool_calls import parse_call

_NOTHING = ("", "")


class _StopStrings:
    """Passes text on, except for an end that may be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops))
        self._whole = re.compile("|".join(map(re.escape, stops)))
        self._first_letter = re.compile("|".join({re.escape(stop[0]) for stop in stops}))
        self._held = ""
        self.found = False

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if self._first_letter.search(text) is None:
            return text
        if match := self._whole.search(text):
            self.found = True
            return text[: match.start()]
        for letter in self._first_letter.finditer(text, max(0, len(text) - self._longest + 1)):
            tail = text[letter.start() :]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[: letter.start()]
        return text

    def release(self) -> str:
        text, self._held = self._held, ""
        return text


class ReplyParser:
    """One reply. The pieces that `push` and `flush` return join to exactly `text` and `reasoning`.

    The parts are told apart by token id, so a tag that the model spells out is text. Stop strings apply to the
    answer alone: not to the reasoning, and not to a call's arguments. Without `tools`, a call is text.

    The last `begun` prompt ids are the start of this reply: their text is in `text` and `reasoning` from the outset.
    """

    def __init__(
        self,
        codec: Codec,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        tools: Sequence[Mapping[str, Any]] | None = None,
        begun: int = 0,
    ) -> None:
        start = len(prompt_ids) - begun
        self._codec = codec
        self._token_bytes = codec.token_bytes
        self._ignore_eos = sampling.ignore_eos
        self._tools = normalise_tools(tools) if tools else []
        self._signals = {*codec.stop_ids, codec.think_start, codec.think_end}
        if self._tools:
            self._signals |= {codec.call_start, codec.call_end}
        self._stops = _StopStrings(sampling.stop) if sampling.stop else None
        self._partial = b""  # the bytes so far of an unfinished character
        self._answer: list[str] = []
        self._answered = False  # whether anything but white space has followed the reasoning
        self._call: list[str] | None = None
        self.in_reasoning = _opens_reasoning(codec, prompt_ids[:start])
        self._reasoning: list[str] | None = [] if self.in_reasoning else None
        self.tool_calls: tuple[ToolCall, ...] = ()
        self.stopped = False
        for token in prompt_ids[start:]:
            self.push(token)

    @property
    def text(self) -> str:
        return "".join(self._answer)

    @property
    def reasoning(self) -> str | None:
        return None if self._reasoning is None else "".join(self._reasoning)

    def push(self, token: int) -> tuple[str, str]:
        """The answer text and the reasoning text that this token completes."""
        if self.stopped:
            return _NOTHING
        if token in self._signals:
            answer, reasoning = self._finish_character()
            more = _NOTHING if self.stopped else self._signal(token)
            return answer + more[0], reasoning + more[1]
        data = self._partial + self._token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._route(text)

    def flush(self) -> tuple[str, str]:
        """What was still held back when the reply ended."""
        if self._stops and self._stops.found:
            return _NOTHING
        answer, reasoning = self._finish_character()
        return answer + self._abandon_call() + self._release(), reasoning

    def _finish_character(self) -> tuple[str, str]:
        data, self._partial = self._partial, b""
        return self._route(data.decode(errors="replace"))

    def _route(self, text: str) -> tuple[str, str]:
        if not text:
            return _NOTHING
        if self.in_reasoning and self._reasoning is not None:
            self._reasoning.append(text)
            return "", text
        if self._call is not None:
            self._call.append(text)
            return _NOTHING
        self._answered = self._answered or not text.isspace()
        if self._stops:
            text = self._stops.push(text)
            self.stopped = self._stops.found
        self._answer.append(text)
        return text, ""

    def _signal(self, token: int) -> tuple[str, str]:
        """Act on a control token. One that means nothing where it stands is shown as it is spelled."""
        codec = self._codec
        if token in codec.stop_ids:
            self.stopped = not self._ignore_eos
            return _NOTHING
        if token == codec.think_end and not self._answered:  # also a repeated one, before the answer begins
            self.in_reasoning = False
            return _NOTHING
        if token == codec.think_start and not self._answered and self._reasoning is None:
            self.in_reasoning, self._reasoning = True, []
            return _NOTHING
        if token == codec.call_start and self._tools and not self.in_reasoning:
            text = self._abandon_call() + self._release()
            self._call, self._answered = [], True
            return text, ""
        if token == codec.call_end and self._call is not None:
            call = parse_call("".join(self._call), self._tools)
            if call is None:
                self._call.append(codec.decode([token]))
                return self._abandon_call(), ""
            self.tool_calls, self._call = (*self.tool_calls, call), None
            return _NOTHING
        return self._route(codec.decode([token]))

    def _abandon_call(self) -> str:
        """A call that is malformed or cut off stays visible in the answer."""
        if self._call is None:
            return ""
        text, self._call = "<tool_call>" + "".join(self._call), None
        self._answer.append(text)
        return text

    def _release(self) -> str:
        text = self._stops.release() if self._stops else ""
        self._answer.append(text)
        return text


def continuation(codec: Codec, prompt: Prompt, text: str, reasoning: str | None, after: Sequence[int] = ()) -> Prompt:
    """`prompt` and an unfinished reply to it. If `after` holds both, the reply keeps the ids that the model wrote."""
    ids = prompt.token_ids
    if tuple(after[: len(ids)]) == ids:
        parser = ReplyParser(codec, after, Sampling(), begun=len(after) - len(ids))
        parser.flush()
        if not parser.stopped and (parser.text, parser.reasoning) == (text, reasoning):
            return replace(prompt, token_ids=tuple(after), reply_tokens=len(after) - len(ids))
    reply = []
    if _opens_reasoning(codec, ids) and codec.think_end is not None:
        reply = codec.encode(reasoning or "") + [codec.think_end] * bool(text)
    reply += codec.encode(text)
    return replace(prompt, token_ids=(*ids, *reply), reply_tokens=len(reply))


def _opens_reasoning(codec: Codec, prompt_ids: Sequence[int]) -> bool:
    """Whether the prompt's last turn has a `<think>` that is still open."""
    if codec.think_start is None:
        return False
    markers = {codec.think_start, codec.think_end, *codec.stop_ids}
    return next((token for token in reversed(prompt_ids) if token in markers), None) == codec.think_start
