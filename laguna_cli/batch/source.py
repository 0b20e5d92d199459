"""Opening the input as text, and its JSON records one at a time, in the encodings and layouts that people save."""

import io
import itertools
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, TextIO

from laguna_cli.batch.scratch import temporary_disk
from laguna_core.errors import UsageError

MAX_ROW_CHARS = 16 * 2**20
MAX_DEPTH = 64

_TOO_LONG = f"The row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it."
_TOO_DEEP = f"The row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_BINARY = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_VISIBLE = re.compile(r"\S")
_LAST_COMMA = re.compile(r",(?=\s*\]\s*\Z)")  # left after an array's last row by editing it
_CHUNK = 2**16


@dataclass(frozen=True)
class Record:
    """One row as it was read: a JSON value, or with `problem` the text that is not one."""

    line: int
    value: Any
    problem: str | None = None
    unit: str = "line"  # in a JSON array, `line` counts items


@contextmanager
def open_input(name: str) -> Iterator[IO[bytes]]:
    """The file, or stdin for "-". A pipe is first copied aside, since its layout is found by looking ahead."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        except OSError as error:
            raise UsageError(f"Cannot read {name}: {error.strerror}. Give a file, or - for stdin.") from None
        if name == "-" and file.isatty():
            raise UsageError("stdin is a terminal. Pipe the rows in, or give a file.")
        if not file.seekable():
            with temporary_disk():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                copy.seek(0)
            file = copy
        yield file


@contextmanager
def decoded(file: IO[bytes], name: str, start: int) -> Iterator[TextIO]:
    """The text from offset `start`. A byte that is not UTF-8 stays in it as a surrogate, to spoil only its row."""
    file.seek(start)
    head = file.read(4)
    file.seek(start)
    for magic, kind in _BINARY.items():
        if head.startswith(magic):
            raise UsageError(f"{name} is a {kind} file. Unpack it, or save it as JSONL or CSV.")
    encoding = json.detect_encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    text = io.TextIOWrapper(file, encoding, errors)  # type: ignore[type-var]
    try:
        yield text
    except UnicodeError:
        raise UsageError(f"{name} starts as {encoding} but is not valid {encoding}. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    finally:
        if not file.closed:
            text.detach()


def json_records(text: TextIO, name: str) -> Iterator[Record]:
    return numbered_lines(text, _parse_line) if (prefix := _row_prefix(text)) is None else _items(text, name, prefix)


def _row_prefix(text: TextIO) -> str | None:
    """ijson's path to a row: "item" in an array, "" for indented objects as jq prints them. None for a row a line."""
    start = text.tell()
    lines = filter(None, map(str.strip, iter(lambda: text.readline(MAX_ROW_CHARS), "")))
    first, second = next(lines, ""), next(lines, "")
    text.seek(start)
    if first == "{":
        return "" if second.startswith('"') else None
    return "item" if first.startswith("[") and not (first.endswith("]") and second.startswith(("{", "["))) else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r:.60} appears twice in one object")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def numbered_lines(text: TextIO, parse: Callable[[int, str], Record]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
            while (rest := text.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield Record(number, line[:_CHUNK], _TOO_LONG)
        elif line := line.lstrip("\ufeff").rstrip():  # files joined with cat keep their BOMs
            yield parse(number, line)


def _parse_line(number: int, line: str) -> Record:
    try:
        return checked(number, _DECODER.decode(line), line, "line")
    except RecursionError:
        return Record(number, line, _TOO_DEEP)
    except ValueError as error:
        return Record(number, line, f"Not valid JSON: {_cause(error)}. Put one whole JSON object on each line.")


def _cause(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return str(error).partition(";")[0]


def checked(number: int, value: Any, text: str, unit: str) -> Record:
    if not text.isascii() and (byte := _UNDECODED.search(text)):
        problem = f"The byte 0x{ord(byte[0]) & 0xFF:02X} is not UTF-8. Save the file as UTF-8."
        return Record(number, text, problem, unit)
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return Record(number, value, None, unit)
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return Record(number, text, _TOO_DEEP, unit)


def _items(text: TextIO, name: str, prefix: str) -> Iterator[Record]:
    """ijson streams strict JSON. Where it stops, Python's reader goes on, with the whole text in memory.

    That one takes NaN and stray bytes, which then spoil only their row, and it names the line of a real error.
    """
    import ijson

    backend = ijson.get_backend("python")  # the C one turns a lone surrogate into "?"
    parser = backend.basic_parse_coro(parsed := ijson.sendable_list(), multiple_values=True, use_float=True)
    start, number, held = text.tell(), 0, 0  # `held` counts the characters read since the last row

    def events() -> Iterator[tuple[str, Any]]:
        nonlocal held
        depth = 0
        while chunk := text.read(_CHUNK):
            if held > MAX_ROW_CHARS:
                raise UsageError(f"{name}, item {number + 1}: {_TOO_LONG} No row was run.")
            held += len(chunk)
            parser.send(chunk.encode())
            for event in parsed:
                depth += event[0].startswith("start_") - event[0].startswith("end_")
                if depth > 2 * MAX_DEPTH:
                    raise RecursionError
                yield event
            parsed.clear()
        parser.close()
        yield from parsed

    try:
        for number, value in enumerate(backend.items(backend.parse(events()), prefix, map_type=_Object), 1):
            held = 0
            yield checked(number, json.loads(plain := json.dumps(value)), plain, "item")
    except (ijson.JSONError, ValueError, RecursionError):
        text.seek(start)
        yield from itertools.islice(_whole(text.read(), name), number, None)
    finally:
        with suppress(ijson.JSONError, ValueError):  # it objects to being left in the middle of a value
            parser.close()


class _Object(dict[str, Any]):
    """Makes ijson stop at a repeated key."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise ValueError
        super().__setitem__(key, value)


def _whole(text: str, name: str) -> Iterator[Record]:
    text = _LAST_COMMA.sub(" ", text)
    values: list[Any] = []
    at, damaged = 0, bool(_UNDECODED.search(text))
    try:
        while found := _VISIBLE.search(text, at):
            value, at = _DECODER.raw_decode(text, found.start())
            values += value if found[0] == "[" else [value]
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        cause = f"Not valid JSON: {_cause(error)}." if isinstance(error, ValueError) else _TOO_DEEP
        raise UsageError(f"{name}{line}: {cause} Correct it; no row was run.") from None
    for number, value in enumerate(values, 1):
        yield checked(number, value, json.dumps(value, ensure_ascii=not damaged), "item")
