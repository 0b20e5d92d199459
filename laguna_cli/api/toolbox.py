"""The kinds of tool that clients declare, as the plain functions that the model knows, and back."""

import json
from dataclasses import dataclass, field
from typing import Any

from laguna_cli.api.fields import UnsupportedError
from laguna_cli.api.limits import MAX_TOOL_NAME, MAX_TOOLS, at_most
from laguna_core.errors import UsageError
from laguna_core.events import ToolCall
from laguna_core.text.preview import spell

_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_LOADED = "You may now call this function:\n"


def call_id(name: str, number: int) -> str:
    """`name` is unique to the request."""
    return f"call_{name[:16]}_{number}"


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def sent_back(arguments: object) -> object:
    """A call's arguments from the history. Clients also return a call that was cut off, and cannot take it back."""
    if not arguments:
        return {}
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"unfinished_arguments": arguments}


def free_text(call: ToolCall) -> str:
    """What a free-form tool gets."""
    values = list(call.arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else spell(call.arguments)


@dataclass
class Toolbox:
    functions: list[dict[str, Any]] = field(default_factory=list)  # listed at the head of the prompt
    deferred: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name; shown where the history loads them
    free_form: set[str] = field(default_factory=set)  # names of those that take one text
    namespaced: dict[str, dict[str, str]] = field(default_factory=dict)  # the name and namespace behind a flat name
    left_out: list[str] = field(default_factory=list)  # types of tool that only a vendor can run
    strict: bool = False  # whether any is
    _loaded: set[str] = field(default_factory=set)

    def add_function(
        self, name: str, description: object, parameters: object, strict: object = None, deferred: bool = False
    ) -> None:
        function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
        function = {key: value for key, value in function.items() if value is not None}
        self._add(name, {"type": "function", "function": function}, deferred)

    def add_openai(
        self, tools: list[dict[str, Any]], namespace: str | None = None, deferred: bool = False
    ) -> list[str]:
        """Gives the functions' names. Chat completions nest a tool under its type, and Responses do not."""
        names = []
        for tool in tools:
            kind = tool.get("type", "function")
            if kind not in ("function", "custom", "namespace"):
                self.left_out.append(str(kind))
                continue
            spec = tool.get(kind, tool)
            if not isinstance(spec, dict) or not isinstance(spec.get("name"), str):
                raise UsageError(f'A tool of type {kind} has no name. Give it "name".')
            name = flat_name(spec["name"], namespace)
            _check_name(name)
            if kind == "namespace":
                inner = spec.get("tools")
                if not isinstance(inner, list) or not all(isinstance(each, dict) for each in inner):
                    raise UsageError(f'The namespace {name!r:.60} needs "tools", a list of objects.')
                names += self.add_openai(inner, name, deferred)
                continue
            names.append(name)
            if namespace:
                self.namespaced[name] = {"name": spec["name"], "namespace": namespace}
            if kind == "custom":
                self.free_form.add(name)
                self.add_function(name, _with_grammar(spec), _ONE_STRING, deferred=deferred)
            elif spec is not tool and not namespace:
                self._add(name, tool, deferred)  # untouched, so that the prompt is the one that `laguna run` makes
            else:
                self.add_function(name, spec.get("description"), spec.get("parameters"), spec.get("strict"), deferred)
        return names

    def load(self, name: str) -> str:
        """What the model reads where the history loads a tool. At the head of the prompt it would spoil the cache."""
        if name not in self.deferred or name in self._loaded:
            return f"The function {name:.{MAX_TOOL_NAME}} was loaded."
        self._loaded.add(name)
        return _LOADED + spell(self.deferred[name])

    def check_usable(self, tool_choice: object) -> None:
        """A request with nothing but a vendor's tools is made for their result, which the model would invent."""
        if self.left_out and not (self.functions or self.deferred) and tool_choice != "none":
            raise UnsupportedError(
                f"This server cannot search the web or run other hosted tools, such as {self.left_out[0]!r:.60}. "
                "Use a tool that the client runs itself."
            )

    def _add(self, name: str, tool: dict[str, Any], deferred: bool) -> None:
        _check_name(name)
        self.strict |= bool(tool["function"].get("strict"))
        if deferred:
            self.deferred[name] = tool
        else:
            self.functions.append(tool)
        at_most(len(self.functions) + len(self.deferred), MAX_TOOLS, "tools", "Turn some of them off.")


def _check_name(name: str) -> None:
    at_most(len(name), MAX_TOOL_NAME, "characters in a tool's name", f"Shorten {name!r:.60}.")


def _with_grammar(spec: dict[str, Any]) -> str:
    form = spec.get("format")
    form = form.get("grammar", form) if isinstance(form, dict) else None
    grammar = form.get("definition") if isinstance(form, dict) else None
    return f"{spec.get('description') or ''}" + (f"\n\nThe input follows this grammar:\n{grammar}" if grammar else "")
