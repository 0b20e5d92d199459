"""The text of one tool call, parsed and typed by the tool's JSON Schema."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from laguna_core.events import ToolCall

_NAME = re.compile(r"\s*([^\s<>]+)\s*")
# A value ends only where the next key or the call's end follows, so it may itself contain "</arg_value>".
_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL)
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_MAX_SCHEMA_DEPTH = 4


def parse_call(body: str, tools: Sequence[Mapping[str, Any]]) -> ToolCall | None:
    """The call written between the two tool-call tokens, or None if it is malformed. `tools` are normalised."""
    name = _NAME.match(body)
    if name is None:
        return None
    functions = (tool["function"] for tool in tools)
    root = next((function.get("parameters") or {} for function in functions if function["name"] == name[1]), {})
    properties = root.get("properties")
    arguments: dict[str, Any] = {}
    position = name.end()
    while position < len(body):
        argument = _ARGUMENT.match(body, position)
        if argument is None or (key := argument[1].strip()) in arguments:
            return None
        schema = properties.get(key) if isinstance(properties, Mapping) else None
        arguments[key] = _typed(argument[2], _allowed_types(schema, root, _MAX_SCHEMA_DEPTH))
        position = argument.end()
    return ToolCall(name[1], arguments)


def _allowed_types(schema: object, root: Mapping[str, Any], depth: int) -> set[str]:
    """The JSON types that a schema names; empty when it names none."""
    if not isinstance(schema, Mapping) or depth == 0:
        return set()
    if named := schema.get("type"):
        return {str(name) for name in (named if isinstance(named, list) else [named])}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return {name for value in values for name in _TYPE_NAMES.get(type(value), ())}
    options = [
        option for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for option in schema[key]
    ]
    if isinstance(reference := schema.get("$ref"), str):
        target: object = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        options.append(target)
    return {name for option in options for name in _allowed_types(option, root, depth - 1)}


def _typed(raw: str, types: set[str]) -> Any:
    """Strings are written raw and everything else as JSON. What is not JSON stays the string that it is."""
    if types == {"string"}:
        return raw
    spelled = raw if not types or "string" in types else _PYTHON_LITERALS.get(raw.strip(), raw)
    try:
        value = json.loads(spelled)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # no NaN, infinity or lone surrogate
    except (ValueError, RecursionError):
        return raw
    if isinstance(value, str) or ("string" in types and not types & _TYPE_NAMES[type(value)]):
        return raw
    return value
