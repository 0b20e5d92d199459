"""Prompts made from rows of the user's own data, by --template or --column."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from laguna_core.errors import UsageError

_WHOLE_ROW = "row"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`row.items` is the column of that name, and not the method."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


def as_text(value: Any) -> str:
    """A null is nothing, and whatever else is not text is spelled as JSON."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


class Template:
    """A cell is only ever a value, never template source."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
            finalize=lambda value: value if isinstance(value, jinja2.Undefined) else as_text(value),
        )
        sandbox.globals.clear()  # else a missing column named "range" would be a function
        try:
            tree, self._template = sandbox.parse(source), sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"--template is not valid Jinja: {str(error.message).rstrip('.')}. Write a column as {{{{ name }}}}, "
                "or as {{ row['its name'] }} if it is not one word."
            ) from None
        names = meta.find_undeclared_variables(tree)
        if not names:
            raise UsageError("--template uses no column, so every row would get one prompt. Write one as {{ name }}.")
        row = nodes.Name(_WHOLE_ROW, "load")
        names |= {node.attr for node in tree.find_all(nodes.Getattr) if node.node == row}
        names |= {getattr(node.arg, "value", _WHOLE_ROW) for node in tree.find_all(nodes.Getitem) if node.node == row}
        self.columns = sorted(map(str, names - {_WHOLE_ROW}))

    def fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {"prompt": self._template.render({_WHOLE_ROW: row, **row})}
        except Exception as error:  # an expression can raise anything
            raise UsageError(f"--template cannot be filled in: {str(error).rstrip('.')}.") from None


class Column:
    """Holds a prompt or a conversation. A data set's conversation ends with the reply it expects, which is left out."""

    def __init__(self, name: str) -> None:
        self.columns = [name]

    def fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        [name] = self.columns
        value = row.get(name)
        if not isinstance(value, list):
            if not as_text(value).strip():
                raise UsageError(f"Its {name!r:.60} is empty or missing. Fill it in, or remove the row.")
            return {"prompt": as_text(value)}
        if len(value) == 1 and isinstance(value[0], list):  # BFCL's one turn
            value = value[0]
        if not all(isinstance(turn, dict) for turn in value):
            raise UsageError(
                f"Its {name!r:.60} is a list, but not of messages. Choose an item with --template, "
                f'as in --template "{{{{ row[{name!r:.60}][0] }}}}".'
            )
        messages = [_from_sharegpt(turn) if "from" in turn else turn for turn in value]
        return {"messages": messages[:-1] if messages and messages[-1].get("role") == "assistant" else messages}


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    return {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}


Prompter = Template | Column
