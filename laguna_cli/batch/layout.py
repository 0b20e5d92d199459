"""What kind of file the input is and where its prompts are; one message if they are nowhere."""

import codecs
import itertools
import re
import shlex
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import PurePath
from typing import IO, Any

from laguna_cli.api.fields import PROMPT_KEYS
from laguna_cli.batch import tables
from laguna_cli.batch.columns import Column, Prompter, as_text
from laguna_cli.batch.rows import is_openai
from laguna_cli.batch.source import Record, decoded, json_records
from laguna_core.errors import UsageError

_SAMPLE_ROWS = 10_000
_LISTED_KEYS = 40
_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".json": "json", ".jsonl": "json", ".ndjson": "json"}
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*["{])')
_PROMPT_NAMES = ("question", "instruction", "problem", "query", "turns", "conversations", "text", "content", "input")


class Source:
    """The input, which can be read any number of times. With a `prompter` its rows are data, and not requests."""

    def __init__(self, file: IO[bytes], name: str, kind: str | None, prompter: Prompter | None) -> None:
        self.file, self.name, self.prompter = file, name, prompter
        self._start = file.tell()
        head = file.read(4)
        self.has_bom = head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self.kind = kind or ("parquet" if head == b"PAR1" else self._text_kind())
        self.header: tables.Header | None = None
        if self.kind in ("csv", "tsv"):
            self.prompter = prompter or Column("prompt")
            with decoded(file, name, self._start) as text:
                self.header = tables.find_header(text, "," if self.kind == "csv" else "\t", self.prompter.columns)
        elif self.kind == "lines":
            self.prompter = prompter or Column(tables.LINE_COLUMN)

    def _text_kind(self) -> str:
        with decoded(self.file, self.name, self._start) as text:
            if _JSON_START.match(text.read(2**12)):
                return "json"
        return _SUFFIXES.get(PurePath(self.name).suffix.lower(), "lines" if self.prompter else "json")

    def records(self) -> Generator[Record, None, None]:
        """A bad row is a record with a problem. A file that cannot be followed to its end is a UsageError."""
        if self.kind == "parquet":
            yield from tables.parquet_records(self.file, self.name)
            return
        with decoded(self.file, self.name, self._start) as text:
            if self.header is not None:
                yield from tables.csv_records(text, self.name, self.header)
            elif self.kind == "lines":
                yield from tables.line_records(text)
            else:
                for record in json_records(text, self.name):
                    bare = self.prompter and isinstance(record.value, str) and not record.problem
                    yield Record(record.line, {tables.LINE_COLUMN: record.value}, unit=record.unit) if bare else record

    def check(self) -> None:
        """Refuses a file in another layout. If any of its first rows has a prompt, the others fail one by one."""
        found: dict[str, Any] = {}  # each key, with a value that it had
        failure, plain = "", False
        with closing(self.records()) as records:
            for record in itertools.islice(records, _SAMPLE_ROWS):
                if not isinstance(row := record.value, dict):
                    plain |= self.kind == "json" and isinstance(row, str) and not row.lstrip().startswith("{")
                    continue
                try:
                    if self.prompter.fields(row) if self.prompter else row.keys() & PROMPT_KEYS or is_openai(row):
                        return
                except UsageError as error:
                    failure = failure or f"{record.unit} {record.line}: {error}"
                found |= {key: value for key, value in row.items() if not found.get(key)}
        if found:
            raise UsageError(self._complaint(found, failure))
        if plain:
            raise UsageError(
                f"{self.name} does not hold JSON objects. If each line is a prompt, add --column {tables.LINE_COLUMN}. "
                "If it is a table, add --input-format csv."
            )

    def _complaint(self, found: Mapping[str, Any], failure: str) -> str:
        noun = "key" if self.kind == "json" else "column"
        listed = ", ".join(f"{key!r:.60}" for key in itertools.islice(found, _LISTED_KEYS))
        listed += f" and {len(found) - _LISTED_KEYS:,} more" if len(found) > _LISTED_KEYS else ""
        missing = [name for name in self.prompter.columns if name not in found] if self.prompter else PROMPT_KEYS
        if not missing:
            return f"No row of {self.name} makes a prompt. The first is {failure}"
        fix = f"Say where the prompt is, for example with {_suggestion(found)}."
        if self.kind == "lines":
            fix = "It was read as plain lines. If it is a table, add --input-format csv."
        elif self.header is not None:
            fix += f" Line {self.header.line} was taken for the header, which must name the columns."
        return f"{self.name} has no {noun} {' or '.join(map(repr, missing))}. Its {noun}s are {listed}. {fix}"


def _suggestion(row: Mapping[str, Any]) -> str:
    if "instruction" in row and "input" in row:
        return "--template '{{ instruction }} {{ input }}'"
    longest = max(row, key=lambda key: len(as_text(row[key])))
    key = next((name for name in _PROMPT_NAMES if row.get(name)), longest)
    if isinstance(value := row[key], list) and value and isinstance(value[0], str) and key.isidentifier():
        return f"--template '{{{{ {key}[0] }}}}'"
    return f"--column {shlex.quote(key[:200])}"
