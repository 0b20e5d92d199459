"""What earlier turns mean, however a client sends them back: their reasoning, and which result is whose."""

from collections.abc import Mapping
from typing import Any

from laguna_core.errors import UsageError

_REASONING_KEYS = (
    "reasoning",
    "reasoning_content",
    "thinking",
    "reasoning_text",
    "reasoning_details",
    "thinking_blocks",
)
_BLOCK_KEYS = ("text", "thinking", "reasoning", "content", "summary")
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
_MAX_NESTING = 4  # a list of blocks, each with a list of text parts


def is_reasoning_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _REASONING_PARTS


def find_reasoning(message: Mapping[str, Any], where: str) -> str | None:
    """An assistant message's reasoning. Clients repeat it under several names, so the first that has text counts."""
    given = [(key, message[key]) for key in _REASONING_KEYS if message.get(key) is not None]
    content = message.get("content")
    if isinstance(content, list | tuple) and (parts := [part for part in content if is_reasoning_part(part)]):
        given.append(("a thinking part", parts))
    texts = [_text(value, f"{where}: {name}", _MAX_NESTING) for name, value in given]
    return next((text for text in texts if text.strip()), texts[0] if texts else None)


def _text(value: object, where: str, nesting: int) -> str:
    """Blocks are joined as they were streamed. An encrypted one has no text, and a summary yields to the full text."""
    if isinstance(value, str):
        return value
    if nesting and isinstance(value, Mapping):
        return _text(next((value[key] for key in _BLOCK_KEYS if value.get(key)), ""), where, nesting - 1)
    if nesting and isinstance(value, list | tuple):
        full = [
            block for block in value if not (isinstance(block, Mapping) and block.get("type") == "reasoning.summary")
        ]
        return "".join(_text(block, where, nesting - 1) for block in full) or "".join(
            _text(block, where, nesting - 1) for block in value
        )
    raise UsageError(f"{where} must be a string or a list of text blocks; got {value!r:.60}.")


def lift_reasoning(turn: dict[str, Any], unfinished: bool) -> dict[str, Any]:
    """The turn with a leading `<think>` block moved from its content to its reasoning."""
    if turn["role"] != "assistant" or not (content := turn["content"].lstrip()).startswith("<think>"):
        return turn
    reasoning, closed, answer = content.removeprefix("<think>").partition("</think>")
    if not (closed or unfinished) or turn.get("reasoning", "").strip() not in ("", reasoning.strip()):
        return turn
    return turn | {"content": answer, "reasoning": reasoning, "reasoning_content": reasoning}


def order_results(turns: list[dict[str, Any]]) -> None:
    """Put each turn's tool results in the order of its calls: the template shows no ids, so order is all there is.

    A result whose id names none of those calls keeps its place, and so does every other message.
    """
    starts = [index for index, turn in enumerate(turns) if "tool_calls" in turn]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=False):
        ids = [call["id"] for call in turns[start]["tool_calls"] if "id" in call]
        rank = {name: index for index, name in enumerate(ids)}
        if len(rank) < len(ids):  # repeated ids say nothing
            continue
        places = [
            i for i in range(start + 1, end) if turns[i]["role"] == "tool" and turns[i].get("tool_call_id") in rank
        ]
        results = sorted((turns[place] for place in places), key=lambda result: rank[result["tool_call_id"]])
        for place, result in zip(places, results, strict=True):
            turns[place] = result
