"""How much one HTTP request may hold. Each limit is above what real clients send; see docs/reference/http.md."""

import json
import math
from typing import Any, NoReturn

from laguna_cli.api.failures import Failure
from laguna_core.errors import UsageError

MAX_BODY = 32 << 20  # bytes, as at Anthropic
MAX_VALUES = 1_200_000  # in a body; room for the longest context, given as token ids
MAX_STRUCTURES = 300_000  # lists, objects and keys, which take ten times as long to parse as a number
MAX_NESTING = 128  # more than the deepest call that the model can make, inside a message
MAX_MESSAGES = 20_000
MAX_TOOLS = 2048
MAX_TOOL_NAME = 256  # characters, with its namespace
MAX_BIASES = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_PROMPT_TOKENS = 1 << 22  # of all replies together: a prompt counts `n` times
MAX_PROMPT_SCORES = 1 << 20  # log-probabilities of prompt tokens and their alternatives
COMPACT = "Compact the conversation, or start a new one."

_BLOCK = 1 << 18  # bytes that are scanned at a time, between which other threads get the interpreter


def at_most(count: int, limit: int, what: str, fix: str) -> None:
    if count > limit:
        raise UsageError(f"A request may have at most {limit:,} {what}. {fix}")


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    """The parser holds the interpreter and makes an object of each value, so the values are counted first."""
    values, structures = _count(body)
    if structures > MAX_STRUCTURES or values > MAX_VALUES:
        most = f"{MAX_VALUES:,} JSON values, and {MAX_STRUCTURES:,} lists, objects and keys"
        raise Failure(413, "too_many_values", f"A body may have at most {most}. Shorten it.")
    too_deep = Failure(413, "too_deeply_nested", f"The body nests more than {MAX_NESTING} deep. Flatten it.")
    try:
        text = body.decode("utf-8-sig")
        value = json.loads(text, parse_constant=_no_constant, parse_float=_finite, parse_int=_whole)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Failure(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Failure(400, "invalid_json", "The body must be a JSON object.")
    if _nests_deeper(value, MAX_NESTING):
        raise too_deep
    return value


def _count(body: bytes | bytearray) -> tuple[int, int]:
    """The values, and the lists, objects and keys, until either is past its limit. An empty list holds one value."""
    values = 0
    structures = 0
    in_string = False
    escape = b""  # a backslash at the end of the block before
    for start in range(0, len(body), _BLOCK):
        block = (escape + body[start : start + _BLOCK]).replace(b"\\\\", b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        stretches = block.replace(b'\\"', b"").split(b'"')
        outside = b"".join(stretches[in_string::2])
        in_string ^= len(stretches) % 2 == 0
        brackets = outside.count(b"[") + outside.count(b"{")
        values += brackets + outside.count(b",")
        structures += brackets + outside.count(b":")
        if values > MAX_VALUES or structures > MAX_STRUCTURES:
            break
    return values, structures


def _nests_deeper(value: dict[str, Any], most: int) -> bool:
    level: list[Any] = [value]
    for _ in range(most):
        inside = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _finite(text: str) -> float:
    value = float(text)
    return value if math.isfinite(value) else _no_constant(text[:20])


def _whole(text: str) -> int:
    """Long numbers are slow to read, and a call into Python lets other threads run between them."""
    return int(text)
