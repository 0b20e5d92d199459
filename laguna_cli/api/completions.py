"""OpenAI's chat completions and plain completions, as a server reads and writes them."""

from typing import Any

import msgspec

from laguna_cli.api.exchange import (
    Asked,
    Ending,
    Frames,
    Json,
    Part,
    Writer,
    checked,
    frame,
    refuse,
    served_fields,
    tool_result,
)  # fmt: skip
from laguna_cli.api.failures import Failure
from laguna_cli.api.fields import UnsupportedError
from laguna_cli.api.openai import chat_completion, usage
from laguna_cli.api.toolbox import Toolbox, call_id, free_text, sent_back
from laguna_core.events import ToolCall


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct, kw_only=True):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class _Chat(_Body):
    messages: list[Json]
    tools: list[Json] | None = None
    parallel_tool_calls: bool | None = None


class _Plain(_Body):
    prompt: str | list[Any]


def read_chat(body: Json) -> Asked:
    chat = checked(body, _Chat)
    refuse(body, ("functions", "function_call"), "Use tools.")
    refuse(body, ("audio", "documents", "echo", "grammar", "json_schema", "regex"))
    toolbox = Toolbox().add_openai(chat.tools or [])
    fields = served_fields(body, messages=[*map(_message, chat.messages)], tools=toolbox.functions)
    return Asked(fields, bool(chat.stream), toolbox, one_call=chat.parallel_tool_calls is False, usage=chat.usage)


def _message(message: Json) -> Json:
    if message.get("role") == "tool":
        return message | {"content": tool_result(message.get("content"))}
    if isinstance(calls := message.get("tool_calls"), list):
        return message | {"tool_calls": [_call(call) if isinstance(call, dict) else call for call in calls]}
    return message


def _call(call: Json) -> Json:
    if isinstance(custom := call.get("custom"), dict):
        return call | {"function": {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}}
    if isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": sent_back(call.get("id"), function.get("arguments"))}}
    return call


def read_plain(body: Json) -> Asked:
    plain = checked(body, _Plain)
    refuse(body, ("echo", "suffix", "grammar", "json_schema", "regex", "tools", "system"))
    prompt = plain.prompt
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise UnsupportedError("A list of several prompts is not supported. Send one request for each.")
        prompt = prompt[0]
    text, ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
    return Asked(
        served_fields(body, prompt=text, prompt_token_ids=ids), bool(plain.stream), raw=True, usage=plain.usage
    )


class _Chunks(Writer):
    """What both kinds of stream share."""

    prefix: str
    kind: str

    def chunk(self, choices: list[Json], **more: Any) -> Json:
        head = {"id": f"{self.prefix}-{self.asked.name}", "object": self.kind, "created": self.asked.created}
        return {**head, "model": self.model, "choices": choices, **more}

    def choice(self, reason: str | None = None, **values: Any) -> Json:
        return {"index": 0, **values, "logprobs": None, "finish_reason": reason}

    def end(self, last: Json, ending: Ending) -> Frames:
        """A client that did not ask for usage may not expect a chunk with no choices."""
        if self.asked.usage:
            yield frame(self.chunk([last]))
        yield frame(self.chunk([] if self.asked.usage else [last], usage=_usage(ending)))
        yield "data: [DONE]\n\n"

    def fail(self, failure: Failure) -> Frames:
        yield frame(failure.for_openai())


class ChatWriter(_Chunks):
    prefix, kind = "chatcmpl", "chat.completion.chunk"

    def whole(self, ending: Ending) -> Json:
        completion = chat_completion(ending.reply, self.model, self.asked.name)
        message = completion["choices"][0]["message"]
        message["reasoning_content"] = message["reasoning"]
        for number, call in enumerate(ending.reply.tool_calls):
            if call.name in self.asked.toolbox.free_form:
                message["tool_calls"][number] = self._custom(number, call)
        return completion | {"usage": _usage(ending)}

    def start(self, prompt_tokens: int) -> Frames:
        yield self._delta(role="assistant", content="")

    def open(self, part: Part) -> Frames:
        if part.kind == "call" and part.name not in self.asked.toolbox.free_form:
            head = {"index": part.number, "id": call_id(self.asked.name, part.number), "type": "function"}
            yield self._delta(tool_calls=[head | {"function": {"name": part.name, "arguments": ""}}])

    def add(self, part: Part, text: str) -> Frames:
        if part.kind == "reasoning":
            yield self._delta(reasoning_content=text, reasoning=text)
        elif part.kind == "text":
            yield self._delta(content=text)
        elif part.name not in self.asked.toolbox.free_form:
            yield self._delta(tool_calls=[{"index": part.number, "function": {"arguments": text}}])

    def close(self, part: Part, call: ToolCall | None) -> Frames:
        if call is not None and call.name in self.asked.toolbox.free_form:
            yield self._delta(tool_calls=[{"index": part.number} | self._custom(part.number, call)])

    def finish(self, ending: Ending) -> Frames:
        yield from self.end(self.choice(_reason(ending), delta={}), ending)

    def _delta(self, **delta: Any) -> str:
        return frame(self.chunk([self.choice(delta=delta)]))

    def _custom(self, number: int, call: ToolCall) -> Json:
        custom = {"name": call.name, "input": free_text(call)}
        return {"id": call_id(self.asked.name, number), "type": "custom", "custom": custom}


class PlainWriter(_Chunks):
    prefix, kind = "cmpl", "text_completion"

    def whole(self, ending: Ending) -> Json:
        choice = self.choice(_reason(ending), text=ending.reply.text, reasoning_content=ending.reply.reasoning)
        return self.chunk([choice], usage=_usage(ending))

    def start(self, prompt_tokens: int) -> Frames:
        yield from ()

    def add(self, part: Part, text: str) -> Frames:
        values = {"text": text} if part.kind == "text" else {"text": "", "reasoning_content": text}
        yield frame(self.chunk([self.choice(**values)]))

    def finish(self, ending: Ending) -> Frames:
        yield from self.end(self.choice(_reason(ending), text=""), ending)


def _reason(ending: Ending) -> str:
    return "length" if ending.cut_off else ending.reply.finish_reason


def _usage(ending: Ending) -> Json:
    return usage(ending.reply.stats) | {"completion_tokens_details": {"reasoning_tokens": ending.reasoning_tokens}}
