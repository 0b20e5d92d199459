"""A request to OpenAI's Responses API, whose history is a flat list of items."""

from typing import Any

import msgspec

from laguna_cli.api.exchange import Asked, Json, checked, one_reply, refuse, served_fields, tool_result
from laguna_cli.api.fields import UnsupportedError
from laguna_cli.api.toolbox import Toolbox, flat_name, sent_back

_STATELESS = "This server stores nothing, so send the whole history in input."


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Body(msgspec.Struct):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: Json | None = None
    include: list[str] | None = None
    stream: bool | None = None


class _Call(msgspec.Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None  # a free-form tool's


class _Said(msgspec.Struct):
    text: str = ""
    refusal: str = ""


def read_responses(body: Json) -> Asked:
    given = checked(body, _Body)
    refuse(body, ("previous_response_id", "conversation", "prompt", "background"), _STATELESS)
    refuse(body, ("prompt_logprobs",))
    one_reply(body)
    toolbox = Toolbox().add_openai(given.tools or [])
    messages: list[Json] = [{"role": "system", "content": given.instructions}] if given.instructions else []
    items = [{"role": "user", "content": given.input}] if isinstance(given.input, str) else given.input
    for number, item in enumerate(items):
        _add(messages, item, toolbox, f"input[{number}]")
    fields = served_fields(
        body, messages=messages, tools=toolbox.functions, response_format=(given.text or {}).get("format"),
        logprobs="message.output_text.logprobs" in (given.include or ()) or None,
        reasoning_effort=given.reasoning.effort if given.reasoning else None,
        continue_final_message=body.get("continue_final_message", False),  # here a last reply is history
    )  # fmt: skip
    return Asked(fields, bool(given.stream), toolbox, one_call=given.parallel_tool_calls is False)


def _add(messages: list[Json], item: Json, toolbox: Toolbox, where: str) -> None:
    kind = item.get("type") or "message"
    if kind == "message" and item.get("role") != "assistant":
        messages.append({"role": item.get("role"), "content": item.get("content")})
    elif kind == "message":
        content = item.get("content")
        parts = [_Said(content)] if isinstance(content, str) else checked(content, list[_Said], f"{where}.content")
        _assistant(messages)["content"] += "".join(part.text + part.refusal for part in parts)
    elif kind == "reasoning":
        _assistant(messages).setdefault("reasoning_details", []).append(item)
    elif kind in ("function_call", "custom_tool_call"):
        call = checked(item, _Call, where)
        arguments = sent_back(call.call_id, call.arguments) if kind == "function_call" else {"input": call.input}
        function = {"name": flat_name(call.name, call.namespace), "arguments": arguments}
        _assistant(messages)["tool_calls"].append({"id": call.call_id, "function": function})
    elif kind in ("function_call_output", "custom_tool_call_output"):
        content = tool_result(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
    elif kind == "additional_tools":
        toolbox.add_openai(checked(item.get("tools"), list[Json], f"{where}.tools"))
    else:
        fix = _STATELESS if kind == "item_reference" else "Remove it."
        raise UnsupportedError(f"{where} has the type {kind!r:.60}, which is not supported. {fix}")


def _assistant(messages: list[Json]) -> Json:
    """Neighbouring items of the assistant's are one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "tool_calls": []})
    return messages[-1]
