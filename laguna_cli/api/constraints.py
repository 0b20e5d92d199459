"""The ways in which a request asks for a constrained answer: OpenAI's, Anthropic's and vLLM's."""

import json
from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any

from laguna_cli.api.fields import Fields, UnsupportedError
from laguna_core.errors import UsageError
from laguna_core.settings import Constraint
from laguna_core.text import grammar
from laguna_core.text.call_grammar import tool_calls


def constraint_of(
    fields: Fields, tools: Sequence[Mapping[str, Any]], default: Constraint | None, gone: Event | None = None
) -> Constraint | None:
    """`tools` are normalised. A response_format of "text" lifts the default. Setting `gone` stops the work."""
    given = {f"guided_{kind}": (kind, getattr(fields, f"guided_{kind}")) for kind in _GUIDED}
    given |= {f"structured_outputs.{kind}": (kind, value) for kind, value in (fields.structured_outputs or {}).items()}
    if (form := fields.response_format) is not None and form.get("type") == "text":
        default = None
    elif form is not None:
        given["response_format"] = "json", _format(form)
    given = {key: pair for key, pair in given.items() if pair[1] is not None and pair != ("json_object", False)}
    if len(given) > 1:
        raise UsageError(f"An answer takes one constraint, and this has {' and '.join(given):.200}. Keep one.")
    for key, (kind, value) in given.items():
        if kind not in _KINDS:
            raise UnsupportedError(f"{key:.60} is not supported. Use one of {', '.join(_KINDS)}.")
        default = _KINDS[kind](value, gone)
    return tool_calls(tools, *_tool_choice(fields.tool_choice), answer=default, gone=gone)


def _schema(schema: Any, gone: Event | None) -> Constraint:
    """vLLM also takes it as text."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The schema is not valid JSON: {error}. Correct it.") from None
    return grammar.json_schema(schema, gone)


_GUIDED: dict[str, Callable[[Any, Event | None], Constraint]] = {
    "json": _schema,
    "choice": grammar.choices,
    "regex": grammar.regex,
    "grammar": grammar.lark,
}
_KINDS = _GUIDED | {"json_object": lambda value, gone: grammar.json_object()}


def _format(form: Mapping[str, Any]) -> object:
    """Chat completions nest the schema under "json_schema". Responses and Anthropic do not."""
    if form.get("type") not in ("json_object", "json_schema"):
        raise UnsupportedError(
            f"A response_format of type {form.get('type')!r:.60} is not supported. Use json_schema or json_object."
        )
    holder = form.get("json_schema", form)
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if schema is None and form["type"] == "json_schema":
        raise UsageError('A response_format of type json_schema has no "schema". Give it one.')
    return {"type": "object"} if schema is None else schema


def _tool_choice(choice: str | Mapping[str, Any] | None) -> tuple[bool, str | None]:
    """Whether a call is required, and of which tool."""
    if choice in (None, "auto", "none", "required"):
        return choice == "required", None
    if isinstance(choice, Mapping) and choice.get("type") in ("function", "custom"):
        named = choice.get(choice["type"], choice)
        if isinstance(named, Mapping) and isinstance(named.get("name"), str):
            return True, named["name"]
    raise UnsupportedError(
        f"tool_choice = {choice!r:.60} is not supported. "
        'Use auto, none, required or {"type": "function", "function": {"name": "..."}}.'
    )
