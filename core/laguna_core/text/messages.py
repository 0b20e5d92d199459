"""OpenAI-style messages and tools, checked and put in the one form that chat templates render in full."""

import json
from collections.abc import Mapping
from typing import Any

from laguna_core.errors import UsageError
from laguna_core.text.history import find_reasoning, is_reasoning_part, order_results

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_UNSUPPORTED_KEYS = ("images", "audio", "function_call")


def normalise_messages(messages: object) -> list[dict[str, Any]]:
    """Content becomes one string, `developer` becomes `system`, tool arguments become a dict, and tool results
    take the order of their calls.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError('messages must be a list of one or more objects like {"role": "user", "content": "..."}.')
    turns = [_message(message, f"Message {number}") for number, message in enumerate(messages, 1)]
    order_results(turns)
    return turns


def normalise_tools(tools: object) -> list[dict[str, Any]]:
    """Each tool becomes `{"type": "function", "function": {...}}`; the bare function is accepted too."""
    if not isinstance(tools, list | tuple):
        raise UsageError('tools must be a list of objects like {"type": "function", "function": {"name": "..."}}.')
    return [_tool(tool, f"Tool {number}") for number, tool in enumerate(tools, 1)]


def _message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise UsageError(f'{where} must be an object with "role" and "content"; got {message!r:.60}.')
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise UsageError(f"{where} has the role {role!r:.60}. Use one of {', '.join(_ROLES)}.")
    for key in _UNSUPPORTED_KEYS:
        if message.get(key):
            raise UsageError(f'{where} has "{key}", which is not supported. Send text, and calls as "tool_calls".')
    content = message.get("content")
    if content is None and role != "assistant":
        raise UsageError(f'{where} has no "content". Give it a string.')
    if role == "assistant" and isinstance(content, list | tuple):
        content = [part for part in content if not is_reasoning_part(part)]
    result: dict[str, Any] = {"role": _ROLES[role], "content": _content(content, where)}
    result |= {key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
    if role == "assistant":
        result |= _assistant_fields(message, where)
    elif message.get("tool_calls"):
        raise UsageError(f'{where} has "tool_calls", which only an assistant message can have.')
    return result


def _content(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise UsageError(f"{where}: content must be a string or a list of text parts; got {content!r:.60}.")
    return "\n".join(_part(part, where) for part in content)


def _part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        if kind not in ("text", "input_text", "output_text"):
            raise UsageError(f"{where} has a part of type {kind!r:.60}, but the model reads only text. Remove it.")
        if isinstance(part.get("text"), str):
            return part["text"]
    raise UsageError(f'{where}: a content part must look like {{"type": "text", "text": "..."}}; got {part!r:.60}.')


def _assistant_fields(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if (reasoning := find_reasoning(message, where)) is not None:
        fields["reasoning"] = fields["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise UsageError(f"{where}: tool_calls must be a list; got {calls!r:.60}.")
        fields["tool_calls"] = [_call(call, where) for call in calls]
    return fields


def _call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UsageError(f'{where} has a tool call with no function name. Give it "name" and "arguments".')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise UsageError(f"{where}: the arguments of {function['name']!r:.60} must be a JSON object.")
    result = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    return result | {"id": call["id"]} if isinstance(call, Mapping) and isinstance(call.get("id"), str) else result


def _tool(tool: object, where: str) -> dict[str, Any]:
    if not isinstance(tool, Mapping):
        raise UsageError(f"{where} must be an object; got {tool!r:.60}.")
    if tool.get("type", "function") != "function":
        raise UsageError(f"{where} has the type {tool['type']!r:.60}. Only function tools are supported.")
    if "function" not in tool:
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    function = tool["function"]
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UsageError(f'{where} has no function name. Give it "name" and "parameters".')
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise UsageError(f"{where}: parameters must be a JSON Schema object.")
    return dict(tool)
