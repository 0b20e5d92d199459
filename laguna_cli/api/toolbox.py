"""The kinds of tool that clients declare, as the plain functions that the model knows, and back."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from laguna_core.errors import UsageError
from laguna_core.events import ToolCall
from laguna_core.text.preview import spell

_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OUR_FIRST_CALL = re.compile(r"call_[0-9a-f]{16}_0")


def call_id(name: str, number: int) -> str:
    """`name` is unique to the request."""
    return f"call_{name[:16]}_{number}"


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def sent_back(identifier: object, arguments: object) -> object:
    """A call's arguments from the history. Clients also return a streamed call of ours that was cut off."""
    if isinstance(arguments, str) and arguments and _OUR_FIRST_CALL.fullmatch(str(identifier)):
        try:
            json.loads(arguments)
        except (ValueError, RecursionError):
            return {"unfinished_arguments": arguments}
    return arguments


def free_text(call: ToolCall) -> str:
    """What a free-form tool gets."""
    values = list(call.arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else spell(call.arguments)


@dataclass
class Toolbox:
    functions: list[dict[str, Any]] = field(default_factory=list)
    free_form: set[str] = field(default_factory=set)  # names of those that take one text
    namespaced: dict[str, dict[str, str]] = field(default_factory=dict)  # the name and namespace behind a flat name
    left_out: list[str] = field(default_factory=list)  # types of tool that only a vendor can run

    def add_function(self, name: str, description: object, parameters: object, strict: object = None) -> None:
        function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
        function = {key: value for key, value in function.items() if value is not None}
        self.functions.append({"type": "function", "function": function})

    def add_openai(self, tools: list[dict[str, Any]], namespace: str | None = None) -> "Toolbox":
        """Chat completions nest a tool under its type, and Responses do not."""
        for tool in tools:
            kind = tool.get("type", "function")
            if kind not in ("function", "custom", "namespace"):
                self.left_out.append(str(kind))
                continue
            spec = tool.get(kind, tool)
            if not isinstance(spec, dict) or not isinstance(spec.get("name"), str):
                raise UsageError(f'A tool of type {kind} has no name. Give it "name".')
            name = flat_name(spec["name"], namespace)
            if namespace:
                self.namespaced[name] = {"name": spec["name"], "namespace": namespace}
            if kind == "namespace":
                inner = spec.get("tools")
                if not isinstance(inner, list) or not all(isinstance(each, dict) for each in inner):
                    raise UsageError(f'The namespace {name!r:.60} needs "tools", a list of objects.')
                self.add_openai(inner, name)
            elif kind == "custom":
                self.free_form.add(name)
                self.add_function(name, _with_grammar(spec), _ONE_STRING)
            elif spec is not tool and not namespace:
                self.functions.append(tool)  # untouched, so that the prompt is the one that `laguna run` makes
            else:
                self.add_function(name, spec.get("description"), spec.get("parameters"), spec.get("strict"))
        return self


def _with_grammar(spec: dict[str, Any]) -> str:
    form = spec.get("format")
    form = form.get("grammar", form) if isinstance(form, dict) else None
    grammar = form.get("definition") if isinstance(form, dict) else None
    return f"{spec.get('description') or ''}" + (f"\n\nThe input follows this grammar:\n{grammar}" if grammar else "")
