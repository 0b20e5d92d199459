"""The records of a batch file, read one at a time, in the encodings and layouts that people save."""

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, TextIO

from laguna_core.errors import MachineError, UsageError

MAX_ROW_CHARS = 16 * 2**20
MAX_DEPTH = 64

_TOO_LONG = f"The row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it."
_TOO_DEEP = f"The row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_BINARY = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"PAR1": "Parquet", b"\x28\xb5\x2f\xfd": "zstd"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_VISIBLE = re.compile(r"\S")
_CHUNK = 2**16
_LONGEST_LITERAL = 16  # an error this near the end of a chunk may be a literal or an escape that was cut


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
            raise UsageError(f"Cannot read {name}: {error.strerror}. Give a JSONL file, or - for stdin.") from None
        if name == "-" and file.isatty():
            raise UsageError("stdin is a terminal. Pipe the rows in, or give a file.")
        if not file.seekable():
            try:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                copy.seek(0)
            except OSError as error:
                raise MachineError(f"Cannot keep a copy of the input: {error.strerror}. Set TMPDIR.") from None
            file = copy
        yield file


def read_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """A bad line is a record with a problem. A file that cannot be followed to its end is a UsageError."""
    start = file.tell()
    head = file.read(4)
    file.seek(start)
    for magic, kind in _BINARY.items():
        if head.startswith(magic):
            raise UsageError(f"{name} is a {kind} file. Unpack or convert it to JSONL, one JSON object a line.")
    encoding = json.detect_encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    text = io.TextIOWrapper(file, encoding, errors)  # type: ignore[type-var]
    try:
        yield from _Document(text, name).records() if _is_document(text) else _lines(text)
    except UnicodeError:
        raise UsageError(f"{name} starts as {encoding} but is not valid {encoding}. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    finally:
        if not file.closed:
            text.detach()


def _is_document(text: TextIO) -> bool:
    """Whether rows ignore line ends: a JSON array, or indented objects as jq prints them."""
    start = text.tell()
    lines = filter(None, map(str.strip, iter(lambda: text.readline(MAX_ROW_CHARS), "")))
    first, second = next(lines, ""), next(lines, "")
    text.seek(start)
    if first == "{":
        return second.startswith('"')
    return first.startswith("[") and not (first.endswith("]") and second.startswith(("{", "[")))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r:.60} appears twice in one object")
        result[key] = value
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _lines(text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
            while (rest := text.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield Record(number, line[:_CHUNK], _TOO_LONG)
        elif line := line.lstrip("\ufeff").rstrip():  # files joined with cat keep their BOMs
            yield _parse_line(number, line)


def _parse_line(number: int, line: str) -> Record:
    try:
        return _checked(number, _DECODER.decode(line), line, "line")
    except RecursionError:
        return Record(number, line, _TOO_DEEP)
    except ValueError as error:
        return Record(number, line, f"Not valid JSON: {_cause(error)}. Put one whole JSON object on each line.")


def _cause(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return str(error).partition(";")[0]


def _checked(number: int, value: Any, text: str, unit: str) -> Record:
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


class _Document:
    """Reads values that span lines while holding little more than one of them."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer = ""
        self._at = 0  # the first character of the buffer that is still unread
        self._line = 1  # of the buffer's start

    def records(self) -> Iterator[Record]:
        in_array = self._take("[")
        number = 0
        while self._peek() not in ("]", ""):
            number += 1
            yield self._record(number)
            if in_array and not self._take(","):
                break
        if in_array and not self._take("]"):
            raise self._broken("Not valid JSON: expected a comma or the array's closing bracket.")
        if self._peek():
            raise self._broken("Not valid JSON: more text follows the last row.")

    def _fill(self) -> bool:
        self._line += self._buffer.count("\n", 0, self._at)
        rest, self._at = self._buffer[self._at :], 0
        self._buffer = rest + self._text.read(max(_CHUNK, len(rest)))
        return len(self._buffer) > len(rest)

    def _peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while (found := _VISIBLE.search(self._buffer, self._at)) is None:
            self._at = len(self._buffer)
            if not self._fill():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _record(self, number: int) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._broken(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                ahead = error.pos - self._at
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_LITERAL
                if cut_short and len(self._buffer) - self._at > MAX_ROW_CHARS:
                    raise self._broken(_TOO_LONG) from None
                if cut_short and self._fill():
                    continue
                self._at += ahead
                raise self._broken(f"Not valid JSON: {error.msg.removesuffix(' at')}.") from None
            except ValueError as error:
                raise self._broken(f"Not valid JSON: {_cause(error)}.") from None
            text = self._buffer[self._at : end]
            if end > len(self._buffer) - _LONGEST_LITERAL and self._fill():
                continue  # a number may go on in the next chunk
            self._at += len(text)
            if len(text) > MAX_ROW_CHARS:
                return Record(number, text[:_CHUNK], _TOO_LONG, "item")
            return _checked(number, value, text, "item")

    def _broken(self, problem: str) -> UsageError:
        line = self._line + self._buffer.count("\n", 0, self._at)
        return UsageError(f"{self._name}, line {line}: {problem} Correct it; no row was run.")
