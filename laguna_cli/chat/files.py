"""Reads files, folders and globs into the text that goes ahead of a message."""

import codecs
import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from laguna_cli.chat.ignore import Ignores, patterns
from laguna_cli.terminal import printable
from laguna_core.errors import UsageError

MAX_INPUT_BYTES = 16 * 2**20  # several times what a million tokens take
_SNIFFED_BYTES = 8192
_NAMED = 5  # files that a note lists
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LEAVE_OUT = "Read fewer, or leave some out with a pattern such as !*.lock."


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark."""
    utf16 = data.startswith(_UTF16_MARKS)
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 or UTF-16 text (byte {error.start:,}). Convert it to UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{source} holds NUL bytes, so it is not text. Send text in UTF-8.")
    return text


@dataclass(frozen=True)
class Attachment:
    texts: dict[str, str] = field(default_factory=dict)  # by the name that the model sees

    @property
    def text(self) -> str:
        return "".join(_fenced(name, text) for name, text in self.texts.items())

    def summary(self) -> str:
        return next(iter(self.texts)) if len(self.texts) == 1 else f"{len(self.texts):,} files"

    def ways_out(self) -> str:
        largest = sorted(self.texts, key=lambda name: -len(self.texts[name]))[:3]
        sizes = ", ".join(f"{name} ({len(self.texts[name]):,} characters)" for name in largest)
        return f"Largest: {sizes}. {_LEAVE_OUT}"


def _fenced(name: str, text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`{3,}", text))])
    body = text.removesuffix("\n")
    return f"{name}\n{fence}\n{body}\n{fence}\n\n"


def read_files(arguments: Sequence[str], warn: Callable[[str], None]) -> Attachment:
    """An argument that starts with ! leaves out what it matches, in the syntax of .gitignore."""
    left_out = patterns(argument[1:] for argument in arguments if argument.startswith("!"))
    ignores, skipped = Ignores(), defaultdict[str, list[str]](list)
    found = (each for one in arguments if not one.startswith("!") for each in _find(one, ignores, skipped))
    texts: dict[str, str] = {}
    room = MAX_INPUT_BYTES
    for path in found:
        if (name := _name(path)) in texts or left_out.match_file(name):
            continue
        try:
            data = _read(path, room + 1)
            if len(data) <= room:
                texts[name] = decode_text(data, name)
                room -= len(data)
                continue
        except OSError as error:
            skipped[error.strerror or "unreadable"].append(name)
        except UsageError:
            skipped["binary, or not UTF-8 or UTF-16"].append(name)
        else:
            raise UsageError(
                f"The files pass {MAX_INPUT_BYTES >> 20} MiB at {name}, more than any context. {_LEAVE_OUT}"
            )
    for reason, names in skipped.items():
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        warn(f"Skipped ({reason}): {', '.join(names[:_NAMED])}{more}.")
    if not texts:
        raise UsageError("That gives no text file. A file that .gitignore lists is read only if you name it.")
    return Attachment(texts)


def _read(path: Path, limit: int) -> bytes:
    """A large binary is refused by its first bytes."""
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
        if b"\0" in start and not start.startswith(_UTF16_MARKS):
            raise UsageError(f"{path} is not text.")
        return start + file.read(max(limit - len(start), 0))


def _name(path: Path) -> str:
    return printable(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def _find(argument: str, ignores: Ignores, skipped: dict[str, list[str]]) -> Iterator[Path]:
    named = os.path.expanduser(argument)
    if os.path.exists(named):
        path = Path(os.path.abspath(named))
        yield from _walk(path, ignores.starting_at(path), skipped) if path.is_dir() else [path]
        return
    matches = [Path(os.path.abspath(match)) for match in sorted(glob.glob(named, recursive=True))]
    if not matches:
        raise UsageError(f"No file or folder matches {argument!r:.200}. Check the path, and quote one that has spaces.")
    fixed = takewhile(lambda part: glob.escape(part) == part, Path(os.path.abspath(named)).parts)
    ignores = ignores.starting_at(Path(*fixed))
    for path in matches:
        if not ignores.hides(path):
            yield from _walk(path, ignores, skipped)


def _walk(path: Path, ignores: Ignores, skipped: dict[str, list[str]]) -> Iterator[Path]:
    """Follows no link, which could lead out of the folder or round in a circle."""
    try:
        if path.is_file():
            yield path
        elif not path.is_dir():
            skipped["not a regular file"].append(_name(path))
        else:
            for child in sorted(path.iterdir()):
                if ignores.lists(child):
                    continue
                if child.is_symlink():
                    skipped["symbolic link"].append(_name(child))
                else:
                    yield from _walk(child, ignores, skipped)
    except OSError as error:
        skipped[error.strerror or "unreadable"].append(_name(path))


def split_paths(line: str) -> list[str]:
    """As a shell would, unless the whole line is one path."""
    if os.path.exists(os.path.expanduser(line)):
        return [line]
    try:
        return shlex.split(line)
    except ValueError:
        raise UsageError("A quote is not closed. Close it, or put a backslash before it.") from None


def complete_path(line: str) -> list[str]:
    """What `line` may become when its last word is completed as a path."""
    start = max((match.end() for match in re.finditer(r"(?<!\\) ", line)), default=0)
    folder, slash, stem = re.sub(r"\\(.)", r"\1", line[start:]).rpartition("/")
    names = []
    with suppress(OSError, ValueError), os.scandir(os.path.expanduser(folder + slash) or ".") as entries:
        shown = (entry for entry in entries if entry.name.startswith(stem) and (stem or entry.name[0] != "."))
        names = sorted(entry.name + "/" * entry.is_dir() for entry in shown)
    return [line[:start] + re.sub(r"""([\s'"\\])""", r"\\\1", folder + slash + name) for name in names]
