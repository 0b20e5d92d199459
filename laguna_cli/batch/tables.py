"""The records of a CSV or TSV file, or of plain lines. A CSV's values stay text."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

from laguna_cli.batch.columns import key_for
from laguna_cli.batch.source import MAX_ROW_CHARS, Record, numbered_lines
from laguna_core.errors import UsageError

LINE_COLUMN = "text"
_DELIMITERS = ",;\t|"
_HEAD_LINES = 50  # the header is among these


@dataclass(frozen=True)
class Header:
    delimiter: str
    line: int = 0  # on which it ends
    names: tuple[str, ...] = ()
    spare: tuple[str, ...] = ()  # names for the blank cells at its end, which only a row that fills one has
    width: int = 0  # the most cells that a row may have
    titles: int = 0  # rows above it that are not empty
    padded: bool = False  # a space follows each delimiter, as people type it
    quotes: bool = True  # double quotes enclose a cell, and are not part of its text


class _Line(NamedTuple):
    """A row near the start of the file."""

    number: int
    cells: list[str]


class _Rank(NamedTuple):
    """How likely a row is to be the header. The first field counts most."""

    named: int  # the wanted columns that it has
    regular: bool  # it has several cells, and each row below has as many
    exact: int  # the wanted columns that it has in the same case
    height: int  # less for each row above it
    filled: int


def find_header(text: TextIO, usual: str, wanted: Collection[str], quotes: bool) -> Header:
    """The row, under whichever delimiter, that names most of the `wanted` columns and has only titles above it.

    With none of them, the likeliest header is still needed, to list the columns.
    """
    lines = list(itertools.islice(iter(lambda: text.readline(MAX_ROW_CHARS), ""), _HEAD_LINES))
    ranked = []
    for delimiter in (usual, *_DELIMITERS):
        rows = _first_rows(lines, delimiter, quotes)
        widest = 0
        for index, row in enumerate(rows):
            filled = [cell.strip() for cell in row.cells if cell.strip()]
            if len(filled) <= widest:
                continue
            widest = len(filled)
            widths_below = {len(_trimmed(other.cells)) for other in rows[index + 1 :]}
            rank = _Rank(
                named=sum(key_for(name, filled) is not None for name in wanted),
                regular=len(filled) > 1 and widths_below == {len(_trimmed(row.cells))},
                exact=sum(name in filled for name in wanted),
                height=-index,
                filled=len(filled),
            )
            ranked.append((rank, _header(rows, index, delimiter, wanted, quotes)))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else Header(usual)


def _first_rows(lines: list[str], delimiter: str, quotes: bool) -> list[_Line]:
    reader = _reader(lines, delimiter, quotes)
    rows = []
    with suppress(csv.Error):  # reading the whole file reports it
        for cells in reader:
            if _trimmed(cells):
                rows.append(_Line(reader.line_num, cells))
    return rows


def _header(rows: list[_Line], index: int, delimiter: str, wanted: Collection[str], quotes: bool) -> Header:
    line, cells = rows[index]
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    count = max(number for number, name in enumerate(names, 1) if cells[number - 1].strip() or name in wanted)
    later = _trimmed(cells)[1:]
    padded = bool(later) and all(cell.startswith(" ") for cell in later)
    below = [row.cells for row in rows[index + 1 :] if row.number < _HEAD_LINES]  # the last may be cut short
    return Header(
        delimiter=delimiter,
        line=line,
        names=tuple(names[:count]),
        spare=tuple(names[count:]),
        width=max(len(cells), _terminated_width(below, padded)),
        titles=index,
        padded=padded,
        quotes=quotes,
    )


def _terminated_width(rows: list[list[str]], padded: bool) -> int:
    """Some programs end every row but the header with a delimiter. Gives those rows' width, or else 0.

    A comma in a sentence also adds a cell, but not to every row, and a space follows it.
    """
    if len(rows) < 2 or len({len(cells) for cells in rows}) > 1:
        return 0
    if not padded and any(cell.startswith(" ") for cells in rows for cell in _trimmed(cells)):
        return 0
    return len(rows[0])


def quotes_enclose_cells(text: TextIO, name: str, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells as a CSV's, and most data sets never do. Refuses a file that reads both ways."""
    raw: list[str] = []  # the lines of the row in hand

    def remembered() -> Iterator[str]:
        for line in _whole_lines(text, name, header.line):
            raw.append(line)
            yield line

    reader = _reader(remembered(), header.delimiter, quotes=True, skipinitialspace=header.padded, strict=True)
    doubt = None
    try:
        for cells in reader:
            if _swallows_cells(cells, raw, header):
                doubt = doubt or header.line + reader.line_num - len(raw) + 1
            elif _needed_quotes(cells, raw):
                return True
            raw.clear()
    except csv.Error:
        lines = itertools.chain(raw, _whole_lines(text, name, 0))
        return not all(len(header.names) <= line.count("\t") + 1 <= header.width for line in lines if line.strip())
    if doubt is not None:
        raise UsageError(
            f'{name}, line {doubt}: The " there can be read in two ways. If it is part of the text, and each line is '
            "a row, add --no-quotes. If it opens a cell that holds tabs or line breaks, add --quotes."
        )
    return True


def _swallows_cells(cells: list[str], raw: list[str], header: Header) -> bool:
    """Whether a pair of quotes holds what look like other cells or rows."""
    if header.width == 1:
        return len(raw) > 1
    if not any("\t" in cell for cell in cells):
        return False
    if len(raw) == 1:
        return len(cells) < len(header.names)
    return all("\t" in line for line in raw if line.strip())


def _needed_quotes(cells: list[str], raw: list[str]) -> bool:
    return any("\n" in cell or "\t" in cell or _is_escaped(cell, raw) for cell in cells)


def _is_escaped(cell: str, raw: list[str]) -> bool:
    """Whether the file has this cell in quotes, with its own quotes doubled."""
    return '"' in cell and '"' + cell.replace('"', '""') + '"' in "".join(raw)


def csv_records(text: TextIO, name: str, header: Header) -> Iterator[Record]:
    check_unique(header.names + header.spare, name)
    lines = _whole_lines(text, name, header.line)
    reader = _reader(lines, header.delimiter, header.quotes, skipinitialspace=header.padded, strict=True)
    line = header.line + 1  # on which the next row starts
    try:
        for cells in reader:
            if _trimmed(cells):
                yield _record(line, cells, header)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{name}, line {line}: Not valid CSV ({error}). A cell that starts with " must end with one, and a " '
            "inside it is written twice. Correct it, or add --no-quotes if every quote is text. No row was run."
        ) from None


def _record(line: int, cells: list[str], header: Header) -> Record:
    columns = len(header.names) + len(header.spare)
    if len(cells) > header.width or len(_trimmed(cells)) > columns:
        problem = (
            f"It has {len(cells)} cells, and the header has {columns}. Put quotes round any cell that holds "
            f"{header.delimiter!r}, or add the missing columns to the header."
        )
        return Record(line, header.delimiter.join(cells), problem)
    row = dict(zip(header.names, cells, strict=False))
    unnamed = zip(header.spare, cells[len(header.names) :], strict=False)
    return Record(line, row | {name: cell for name, cell in unnamed if cell.strip()})


def _reader(lines: Iterable[str], delimiter: str, quotes: bool, **dialect: Any) -> Any:
    csv.field_size_limit(MAX_ROW_CHARS)
    return csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE, **dialect)


def _whole_lines(text: TextIO, name: str, skip: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UsageError(f"{name}, line {number}: It has more than {MAX_ROW_CHARS:,} characters. Split it.")
        if number > skip:
            yield line


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet adds at the end."""
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def check_unique(columns: Iterable[str], name: str) -> None:
    for column, times in Counter(columns).most_common(1):
        if times > 1:
            raise UsageError(f"{name} has {times} columns named {column!r:.60}. Give each its own name.")


def line_records(text: TextIO) -> Iterator[Record]:
    return numbered_lines(text, lambda number, line: Record(number, {LINE_COLUMN: line}))
