"""Whether a constrained reply that has stopped meets its constraint, and what its value is."""

import json
from collections import abc
from dataclasses import dataclass
from typing import Any

from laguna_core.engine.guide import Guide
from laguna_core.events import ToolCall
from laguna_core.settings import Constraint
from laguna_core.text.reply import ReplyParser

_CUT = "A stop string ended the reply before its constraint was met. Remove the stop strings."
_UNREADABLE = "The tool call spells the call format's own tags in a value, so it cannot be read. Ask again."


@dataclass(frozen=True)
class Verdict:
    value: Any = None
    error: str | None = None


def judge(constraint: Constraint, guide: Guide, parser: ReplyParser) -> Verdict:
    is_free = constraint.answer == "free"
    if not is_free and (parser.cut or not guide.satisfied):
        return Verdict(error=_CUT)
    if is_free or parser.tool_calls:
        return Verdict(error=_fault_of_calls(parser.tool_calls, dict(constraint.call_schemas)))
    if constraint.answer == "calls":
        return Verdict(error=_UNREADABLE)
    if constraint.answer == "text":
        return Verdict(value=parser.text)
    return _judge_json(parser.text, constraint.schema)


def _judge_json(text: str, schema: str | None) -> Verdict:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # no infinity or lone surrogate
    except (ValueError, RecursionError) as error:
        return Verdict(error=f"The answer is JSON that Python cannot hold ({error}). Bound its numbers and its depth.")
    fault = _fault("The answer", value, schema)
    if fault:
        return Verdict(error=fault)
    return Verdict(value=value)


def _fault_of_calls(calls: abc.Sequence[ToolCall], schemas: abc.Mapping[str, str]) -> str | None:
    for call in calls:
        fault = _fault(f"The call of {call.name!r:.60}", call.arguments, schemas.get(call.name))
        if fault:
            return fault
    return None


def _fault(what: str, value: object, schema: str | None) -> str | None:
    if schema is None:
        return None
    from laguna_core.text.validation import violation  # jsonschema is slow to import, and few requests need it

    cause = violation(schema, value)
    if cause is None:
        return None
    return (
        f"{what} does not fit its schema: {cause}. "
        "That rule can only be checked once the model has finished, so state it in the prompt and ask again."
    )
