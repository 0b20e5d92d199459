"""A finished run's results as a CSV, TSV or Parquet table: the input's columns, then the answer's."""

import csv
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from laguna_cli.batch import tables
from laguna_cli.batch.columns import as_text
from laguna_cli.batch.layout import Source
from laguna_cli.batch.output import refuse_input
from laguna_cli.batch.results import LINE_START, Result, line_holder, reply_of
from laguna_core.errors import MachineError, UsageError

_SUFFIXES = (".csv", ".tsv", ".parquet")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", re.ASCII)
_ARROW_TYPES = {frozenset({bool}): "bool", frozenset({int}): "int64", frozenset({float}): "float64"}
_ALWAYS = ("answer", "finish_reason", "error")
_GROUP_BYTES = 16 * 2**20

Results = Callable[[], Iterator[Result]]


def is_table(name: str) -> bool:
    """A file that already holds result lines goes on holding them, whatever its name."""
    path = Path(name)
    if path.suffix.lower() not in _SUFFIXES or (path.exists() and not path.is_file()):
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(LINE_START)) != LINE_START
    except OSError:
        return True


class Table:
    """The run keeps its results in `record`, from which the table is written at the end."""

    def __init__(self, name: str, source: Source, overwrite: bool) -> None:
        refuse_input(name, source.file)
        self._path, self._source, self._overwrite = Path(name), source, overwrite
        self.record = Path(f"{name}.results.jsonl")
        self._input = _stamp(source)
        if self._path.suffix.lower() == ".parquet":
            tables.import_pyarrow()
        if self._path.exists() and self._path.stat().st_size and not overwrite and not self.record.exists():
            raise UsageError(
                f"{name} exists, and {self.record}, from which a run resumes, does not. "
                "Choose another --output, or add --overwrite to start afresh."
            )

    def write(self, results: Results) -> list[str]:
        """Replaces the table atomically, and returns any notes."""
        target = Path(os.path.realpath(self._path))
        draft = target.with_name(f".{target.name}.part")
        given, added = _columns(results())
        try:
            if self._path.suffix.lower() == ".parquet":
                self._write_parquet(draft, results(), given, added)
            else:
                self._write_csv(draft, results(), given, added)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            notes = self._replace(target, draft)
        except OSError as error:
            raise MachineError(
                f"Cannot write {self._path}: {error.strerror or error}. The results are safe in {self.record}: "
                "make room or correct the fault, then run the same command again."
            ) from None
        finally:
            draft.unlink(missing_ok=True)
        return notes

    def _replace(self, table: Path, draft: Path) -> list[str]:
        """A table that is not as laguna last wrote it holds the user's edits, and is kept under another name."""
        notes, new = [], _checksum(draft)
        last = table.with_name(f".{table.name}.sha256")
        if table.exists():
            shutil.copymode(table, draft)
            ours = (new, last.read_bytes() if last.exists() else b"")
            if not self._overwrite and table.stat().st_size and _checksum(table) not in ours:
                names = (table.with_stem(f"{table.stem}.edited{number}") for number in itertools.count(1))
                aside = table.rename(next(name for name in names if not name.exists()))
                notes.append(f"{table.name} had been edited, and that version is now {aside.name}.")
        os.replace(draft, table)
        last.write_bytes(new)
        return notes

    def _write_csv(self, path: Path, results: Iterable[Result], given: Iterable[str], added: dict[str, str]) -> None:
        """With the input's delimiter and byte-order mark, which suit the spreadsheet that saved it."""
        source, delimiter = self._source, "\t" if self._path.suffix.lower() == ".tsv" else ","
        if source.header is not None and self._path.suffix.lower() == f".{source.kind}":
            delimiter = source.header.delimiter
        encoding = "utf-8-sig" if source.has_bom else "utf-8"
        with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            # Unquoted, a cell could be split before a formula by a spreadsheet that expects another delimiter.
            writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
            writer.writerow(map(_inert, (*given, *added.values())))
            for result in results:
                cells, answer = result.get("extra", {}), _answer(result)
                writer.writerow(map(_inert, (*map(cells.get, given), *map(answer.get, added))))

    def _write_parquet(
        self, path: Path, results: Iterator[Result], given: dict[str, str], added: dict[str, str]
    ) -> None:
        pyarrow = tables.import_pyarrow()
        chunks = self._from_parquet(results) if self._source.kind == "parquet" else _from_cells(results, given)
        batches = (_with_answers(batch, its, added) for batch, its in chunks)
        group = [next(batches)]
        with pyarrow.parquet.ParquetWriter(path, group[0].schema) as writer:
            size = 0
            for batch in batches:
                if (size := size + group[-1].nbytes) > _GROUP_BYTES:
                    writer.write_table(pyarrow.Table.from_batches(group))
                    group, size = [], 0
                group.append(batch)
            writer.write_table(pyarrow.Table.from_batches(group))

    def _from_parquet(self, results: Iterator[Result]) -> Iterator[tuple[Any, list[Result]]]:
        """The input's own rows, so that its columns keep their types."""
        if _stamp(self._source) != self._input:
            raise UsageError(f"{self._source.name} changed during the run. Run the same command again to finish.")
        waiting, first = next(results, None), 1
        for batch in tables.parquet_batches(self._source.file, self._source.name):
            its = []
            while waiting is not None and line_holder(waiting)["line"] < first + len(batch):
                its.append(waiting)
                waiting = next(results, None)
            if its:
                yield batch.take([line_holder(result)["line"] - first for result in its]), its
            if waiting is None:
                return
            first += len(batch)


def _stamp(source: Source) -> object:
    if source.kind != "parquet" or source.name == "stdin":
        return None
    status = os.fstat(source.file.fileno())
    return status.st_size, status.st_mtime_ns


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _answer(result: Result) -> dict[str, Any]:
    reply = reply_of(result)
    return {
        "answer": reply["text"],
        "reasoning": reply["reasoning"] or None,
        "tool_calls": reply["tool_calls"] or None,
        "token_ids": result.get("token_ids"),
        "paged": reply["paged"] or None,
        "finish_reason": reply["finish_reason"],
        "error": result["error"] and result["error"]["message"],
    }


def _columns(results: Iterable[Result]) -> tuple[dict[str, str], dict[str, str]]:
    """The input's columns with their Parquet types, and the answer's with names that the input does not have."""
    kinds: dict[str, set[type]] = {}
    used: dict[str, bool] = {}
    for result in results:
        for key, value in result.get("extra", {}).items():
            huge = type(value) is int and abs(value) >= 2**63
            kinds.setdefault(key, set()).update(() if value is None else [str if huge else type(value)])
        used = {key: used.get(key, key in _ALWAYS) or value is not None for key, value in _answer(result).items()}
    added = {key: key for key in used if used[key]}
    for key in added:
        while added[key] in kinds:
            added[key] = f"laguna_{added[key]}"
    return {key: _ARROW_TYPES.get(frozenset(types), "string") for key, types in kinds.items()}, added


def _inert(value: Any) -> str:
    """After an apostrophe, a spreadsheet takes what looks like a formula for text."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _from_cells(results: Iterator[Result], given: dict[str, str]) -> Iterator[tuple[Any, list[Result]]]:
    while its := list(itertools.islice(results, tables.PARQUET_BATCH)):
        arrays = {key: _array([each.get("extra", {}).get(key) for each in its], kind) for key, kind in given.items()}
        yield arrays, its


def _with_answers(columns: Any, results: list[Result], added: dict[str, str]) -> Any:
    """`columns` is a batch, or its arrays by name."""
    arrays = columns if isinstance(columns, dict) else dict(zip(columns.schema.names, columns, strict=True))
    answers = [_answer(result) for result in results]
    arrays |= {name: _array([answer[key] for answer in answers], "string") for key, name in added.items()}
    return tables.import_pyarrow().record_batch(list(arrays.values()), list(map(_encodable, arrays)))


def _array(values: list[Any], kind: str) -> Any:
    if kind == "string":
        values = [None if value is None else _encodable(as_text(value)) for value in values]
    return tables.import_pyarrow().array(values, kind)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
