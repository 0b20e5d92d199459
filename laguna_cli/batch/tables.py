"""The records of a CSV, TSV or Parquet file, or of plain lines. A CSV's values stay text."""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, TextIO

from laguna_cli.batch.source import MAX_ROW_CHARS, Record, checked, numbered_lines
from laguna_core.errors import MachineError, UsageError

LINE_COLUMN = "text"
PARQUET_BATCH = 256
_DELIMITERS = ",;\t|"
_HEAD_LINES = 50  # the header is among these


@dataclass(frozen=True)
class Header:
    delimiter: str
    line: int  # on which it ends
    names: tuple[str, ...]
    titles: int = 0  # rows above it that are not empty
    padded: bool = False  # a space follows each delimiter, as people type it


def find_header(text: TextIO, usual: str, wanted: Collection[str]) -> Header:
    """The row, under whichever delimiter, that names most of the `wanted` columns and has only titles above it."""
    lines = list(itertools.islice(iter(lambda: text.readline(MAX_ROW_CHARS), ""), _HEAD_LINES))
    ranked = [((-1, False, 0, 0), Header(usual, 0, ()))]
    for delimiter in (usual, *_DELIMITERS):
        reader = _reader(lines, delimiter=delimiter)
        rows: list[tuple[int, list[str]]] = []
        with suppress(csv.Error):  # reading the whole file reports it
            rows += ((reader.line_num, _trimmed(cells)) for cells in reader if _trimmed(cells))
        widest = 0
        for titles, (line, cells) in enumerate(rows):
            if (width := sum(bool(cell.strip()) for cell in cells)) > widest:
                widest, names = width, tuple(cell.strip() for cell in cells)
                named, below = len(set(names) & set(wanted)), rows[titles + 1 :]
                # With none of the wanted names, the likeliest header is still needed, to list the columns.
                regular = not named and width > 1 and {len(others) for _, others in below} == {len(cells)}
                padded = width > 1 and all(cell.startswith(" ") for cell in cells[1:])
                ranked.append(((named, regular, -titles, width), Header(delimiter, line, names, titles, padded)))
    return max(ranked, key=lambda pair: pair[0])[1]


def csv_records(text: TextIO, name: str, header: Header) -> Iterator[Record]:
    names = [column or f"column_{number}" for number, column in enumerate(header.names, 1)]
    _check_unique(names, name)
    lines = _whole_lines(text, name, header.line)
    reader = _reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    line = header.line + 1  # on which the next row starts
    try:
        for cells in reader:
            if len(filled := _trimmed(cells)) > len(names):
                problem = f"It has {len(filled)} cells, and the header has {len(names)}. Put quotes round any cell "
                yield Record(line, header.delimiter.join(cells), f"{problem}that holds {header.delimiter!r}.")
            elif filled:
                yield checked(line, dict(zip(names, cells, strict=False)), header.delimiter.join(cells), "line")
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{name}, line {line}: Not valid CSV ({error}). A cell that starts with " must end with one, '
            'and a " inside it is written twice. Correct it; no row was run.'
        ) from None


def _reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(MAX_ROW_CHARS)
    return csv.reader(lines, **dialect)


def _whole_lines(text: TextIO, name: str, skip: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UsageError(f"{name}, line {number}: It has more than {MAX_ROW_CHARS:,} characters. Split it.")
        if number > skip:
            yield line


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet adds at the end."""
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _check_unique(columns: Iterable[str], name: str) -> None:
    for column, times in Counter(columns).most_common(1):
        if times > 1:
            raise UsageError(f"{name} has {times} columns named {column!r:.60}. Give each its own name.")


def line_records(text: TextIO) -> Iterator[Record]:
    return numbered_lines(text, lambda number, line: checked(number, {LINE_COLUMN: line}, line, "line"))


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise MachineError(
            f"Parquet needs pyarrow, which cannot be imported ({error}). Install it with `pip install pyarrow`."
        ) from None
    return pyarrow


def parquet_batches(file: IO[bytes], name: str) -> Iterator[Any]:
    pyarrow = import_pyarrow()
    try:
        reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        _check_unique(reader.schema_arrow.names, name)
        yield from reader.iter_batches(PARQUET_BATCH, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{name} cannot be read as Parquet ({error}). Write or download it again.") from None


def parquet_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """Values become JSON's: NaN is null, and dates, decimals and bytes are text."""
    types, number = import_pyarrow().types, 0
    for batch in parquet_batches(file, name):
        try:  # Python's own times cannot hold nanoseconds
            columns = [(each.cast("string") if types.is_temporal(each.type) else each).to_pylist() for each in batch]
        except ValueError as error:
            raise UsageError(f"{name} has a value that cannot be read ({error}). Store its column as text.") from None
        for values in zip(*columns, strict=True):
            text = json.dumps(dict(zip(batch.schema.names, values, strict=True)), default=_as_text)
            number += 1
            yield checked(number, json.loads(text, parse_constant=lambda constant: None), text, "row")


def _as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
