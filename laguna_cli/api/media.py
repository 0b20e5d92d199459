"""Puts a short note in place of each image, file or other part that the model cannot read.

An agent sends its whole history with every turn, so to refuse such a part would end the session for good.
"""

from typing import Any

from laguna_core.text.history import is_reasoning_part

_NOTE = "[{kind} left out: this model reads only text]"


def text_only(messages: list[Any]) -> tuple[list[Any], set[str]]:
    """The messages with text in every part, and the types of the parts that were left out."""
    left_out: set[str] = set()
    return [_message(message, left_out) for message in messages], left_out


def _message(message: Any, left_out: set[str]) -> Any:
    if not isinstance(message, dict):
        return message
    content = message.get("content")
    if content is None and message.get("role") == "tool":
        return message | {"content": ""}
    if not isinstance(content, list):
        return message
    return message | {"content": [_part(part, left_out) for part in content]}


def _part(part: object, left_out: set[str]) -> object:
    if not isinstance(part, dict) or is_reasoning_part(part):
        return part
    kind = part.get("type", "text")
    if kind in ("text", "input_text", "output_text"):
        return part
    source = part.get("source")
    if isinstance(source, dict) and source.get("type") == "text":  # Anthropic's plain-text document
        return {"type": "text", "text": source.get("data")}
    for key in ("text", "refusal"):
        if isinstance(part.get(key), str):
            return part[key]
    name = f"{kind!s:.40}"
    left_out.add(name)
    return _NOTE.format(kind=name)
