"""The cells of the user's own data: finding one by its name, and making a prompt of one by --column."""

import json
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from laguna_core.errors import UsageError

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Prompter(Protocol):
    """Makes a request's fields from a row of data."""

    columns: list[str]

    def fields(self, row: Mapping[str, Any]) -> dict[str, Any]: ...


def key_for(name: str, keys: Collection[str]) -> str | None:
    """The key that is `name`, or else the only one that differs from it in case alone."""
    if name in keys:
        return name
    alike = [key for key in keys if key.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def cell(row: Mapping[str, Any], name: str) -> Any:
    key = key_for(name, row)
    return None if key is None else row[key]


def as_text(value: Any) -> str:
    """A null is nothing, and whatever else is not text is spelled as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list):
        return all(map(is_empty, value))
    return not as_text(value).strip()


class Column:
    """Holds a prompt or a conversation. A data set's conversation ends with the reply it expects, which is left out."""

    def __init__(self, name: str) -> None:
        self.columns = [name]

    def fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        [name] = self.columns
        value = cell(row, name)
        if is_empty(value):
            raise UsageError(f"Its {name!r:.60} is empty or missing. Fill it in, or remove the row.")
        if not isinstance(value, list):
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
