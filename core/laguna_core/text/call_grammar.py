"""Tool calls as a grammar, in Laguna's own format: strings are written raw, and other values as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from laguna_core.errors import UsageError
from laguna_core.settings import Constraint
from laguna_core.text.grammar import MAX_GRAMMAR, checked, json_rule, json_schema, literal, regex_rule
from laguna_core.text.schema import JSON_TYPES, Parameters
from laguna_core.text.tool_calls import CALL_END, CALL_START, VALUE_END

Function = Mapping[str, Any]

_END = literal(VALUE_END)
# The format has no escapes, so a value that spelled its tags could not be read back.
_COMMON = rf"""
ANY: /(?s:.*)/
RAW: ANY & ~/(?s:.*)<\/?arg_(key|value)>(?s:.*)/
RAW_VALUE: RAW {_END}
any_argument: "<arg_key>" /[^<>\s]+/ "</arg_key><arg_value>" RAW_VALUE
"""
_OF_OBJECTS = ("properties", "required", "additionalProperties")
_OF_STRINGS = ("pattern", "minLength", "maxLength")
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "enum", "const")
_UNWRITABLE = ("minProperties", "maxProperties", "patternProperties", "format")
_LEAST_COST = 256  # characters that each branch counts for
_DEEPEST = 32  # references and unions around one argument


def tool_calls(
    tools: Sequence[Mapping[str, Any]],
    required: bool = False,
    name: str | None = None,
    answer: Constraint | None = None,
) -> Constraint | None:
    """The constraint for a reply with these normalised tools, or None if it needs none.

    With `name` the reply is one call of that tool, and with `required` one call or more. Otherwise it is `answer` or
    calls; without `answer`, any text and then any calls.
    """
    functions = [tool["function"] for tool in tools if name in (None, tool["function"]["name"])]
    forced = required or name is not None
    if forced and not functions:
        wanted = "a call" if name is None else f"a call of {name!r:.60}"
        raise UsageError(f"tool_choice asks for {wanted}, but there is no such tool. Declare it in tools.")
    if not functions or not (forced or answer or any(each.get("strict") for each in functions)):
        return answer
    rules = [_call(number, each, forced) for number, each in enumerate(functions)]
    rules.append(f"call: {CALL_START} ({' | '.join(f'call{number}' for number in range(len(functions)))}) {CALL_END}")
    rules.append('calls: call ("\\n"? call)*')
    if forced:
        return checked("\n".join([f"start: {'calls' if name is None else 'call'}", *rules, _COMMON]), "calls", "tools")
    if answer is None:
        return checked("\n".join(["start: /(?s:.+)/? calls?", *rules, _COMMON]), "free", "tools")
    rules.append(f"answer: %lark {{\n{answer.grammar}\n}}")
    return checked("\n".join(["start: answer | calls", *rules, _COMMON]), answer.answer, "tools")


def _call(number: int, function: Function, forced: bool) -> str:
    """A tool that is not strict has its schema enforced only in a forced call, and only if it can be."""
    head = f"call{number}: {literal(function['name'])}"
    parameters = function.get("parameters") or {}
    if function.get("strict") or (forced and parameters.get("properties")):
        try:
            rules = _Arguments(parameters, f"{number}").rules(head)
            checked(f"start: call{number}\n{rules}\n{_COMMON}", "calls", "schema")
            return rules
        except UsageError as error:
            if function.get("strict"):
                raise UsageError(f"The strict tool {function['name']!r:.60}: {error}") from None
    return f"{head} any_argument*"


class _Arguments:
    """The named arguments of one tool, in the schema's order."""

    def __init__(self, root: Mapping[str, Any], label: str) -> None:
        json_schema(root)
        _refuse(root, (*_COMBINING, *_UNWRITABLE), "the arguments as a whole")
        self._root, self._label = root, label
        self._parameters = Parameters(root)
        self._rules: list[str] = []
        self._room = MAX_GRAMMAR

    def rules(self, head: str) -> str:
        required, others = self._root.get("required", ()), self._root.get("additionalProperties", True)
        named = dict(self._root.get("properties", {}))
        named |= {key: others for key in required if key not in named}
        for key, schema in named.items():
            if not key or key != key.strip() or "<" in key:
                raise UsageError(f"A call cannot spell the argument name {key!r:.60}. Rename it.")
            if values := self._values(schema, f"the argument {key!r:.60}", 0):
                opening = literal(f"<arg_key>{key}</arg_key><arg_value>")
                head += f" ({opening} ({' | '.join(values)})){'?' * (key not in required)}"
            elif key in required:
                raise UsageError(f"No value of the argument {key!r:.60} can be written. Correct its schema.")
        return "\n".join([head, *self._rules])

    def _values(self, schema: Any, where: str, depth: int) -> list[str]:
        """The ways to write a value and the tag that ends it."""
        self._spend(len(json.dumps(schema)) + _LEAST_COST)
        if not isinstance(schema, Mapping):
            return ["RAW_VALUE"] if schema else []
        types = self._parameters.types_of([schema])
        if types and "string" not in types:
            return [self._json(schema)]
        own = [key for key in (*_COMBINING, *_OF_STRINGS, *_OF_OBJECTS, *_UNWRITABLE, "type", "items") if key in schema]
        if own in (["$ref"], ["anyOf"]) and depth < _DEEPEST:
            branches = schema.get("anyOf") or [self._parameters.follow(schema["$ref"])]
            return [value for branch in branches for value in self._values(branch, where, depth + 1)]
        if {*own} - {"type"} in ({"enum"}, {"const"}):
            listed = [each for each in schema.get("enum", [schema.get("const")]) if types & JSON_TYPES[type(each)]]
            spelled = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in listed)
            return [literal(text + VALUE_END) for text in spelled]
        _refuse(schema, (*_COMBINING, "format"), f"{where}, which may be a string")
        others = sorted(types - {"string"})
        return [self._text(schema), *([self._json({**schema, "type": others})] if others else [])]

    def _text(self, schema: Mapping[str, Any]) -> str:
        parts = ["RAW"]
        if "minLength" in schema or "maxLength" in schema:
            parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if pattern := schema.get("pattern"):  # it need only be found, but with alternatives it is matched whole
            before, after = (anchored or "|" in pattern for anchored in (pattern[0] == "^", pattern[-1] == "$"))
            parts.append(f"({'ANY ' * (not before)}{regex_rule(pattern)}{' ANY' * (not after)})")
        return "RAW_VALUE" if len(parts) == 1 else self._named("TEXT", f"({' & '.join(parts)}) {_END}")

    def _json(self, schema: Mapping[str, Any]) -> str:
        moved = _moved(schema)
        if moved != schema:
            root = {key: value for key, value in _moved(self._root).items() if key not in ("$id", "$schema")}
            moved = {"$defs": {"tool": root}, "allOf": [moved]}
        return f"{self._named('json', json_rule(moved))} {_END}"

    def _named(self, kind: str, body: str) -> str:
        name = f"{kind}{self._label}_{len(self._rules)}"
        self._spend(len(body))
        self._rules.append(f"{name}: {body}")
        return name

    def _spend(self, characters: int) -> None:
        """References can multiply a schema's size."""
        self._room -= characters
        if self._room < 0:
            raise UsageError(f"With its references spelled out, it has over {MAX_GRAMMAR:,} characters. Shorten it.")


def _moved(value: Any) -> Any:
    """With its references pointing into `$defs/tool`, where the tool's whole schema is put."""
    if isinstance(value, list | tuple):
        return [*map(_moved, value)]
    if not isinstance(value, Mapping):
        return value
    moved = {key: _moved(item) for key, item in value.items()}
    if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/tool" + reference[1:]
    return moved


def _refuse(schema: Mapping[str, Any], keywords: Sequence[str], where: str) -> None:
    for keyword in keywords:
        if keyword in schema:
            raise UsageError(f'In a tool call, "{keyword}" cannot be enforced on {where}. Remove it, or drop strict.')
