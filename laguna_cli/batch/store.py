"""The output file, which is also the record of what is done: results are appended as they end, and sorted last."""

import json
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from laguna_cli.batch.journal import Journal
from laguna_cli.batch.provenance import Provenance
from laguna_cli.batch.results import FORMAT, Outcome, Result, encode, line_holder, outcome, result_id
from laguna_cli.batch.rows import Row
from laguna_core.errors import MachineError, UsageError

_WAYS_OUT = "Choose another --output, or add --overwrite to start afresh."
_LINE_START = b'{"id":'


class _Stored(NamedTuple):
    offset: int
    length: int
    line: int
    outcome: Outcome


class ResultFile:
    """Used in this order: `scan`; `find`, and perhaps `keep`, for each row; `confirm`; `begin`; `write`; `finish`.

    Nothing in the file changes before `begin`.
    """

    resumable = True

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._name, self._overwrite = path, overwrite
        try:
            self._journal = Journal(path)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
        self._unclaimed: dict[str, _Stored] = {}  # by row digest
        self._ids: set[object] = set()
        self._related = False
        self.drift: dict[str, None] = {}  # the settings that changed by no doing of the user's, each said once
        self._offsets, self._lengths = array("q"), array("q")  # by row index; a length of 0 is no result
        self._new_lines: dict[int, int] = {}  # kept rows that moved in the input

    def scan(self, provenance: Provenance) -> list[str]:
        """Index the results of earlier runs, refuse a file that this run cannot continue, and return any notes."""
        if self._overwrite:
            return []
        with self._disk():
            if self._journal.read(0, 1) not in (b"", b"{", b"\n", b"\0"):
                raise self._unrelated(1)
            outcomes: dict[Outcome, Outcome] = {}  # one object for each kind, not for each row
            for number, (offset, line) in enumerate(self._journal.lines(), 1):
                if line.isspace():
                    continue
                try:
                    result = json.loads(line)
                except (ValueError, RecursionError):
                    ours = self._unclaimed or _LINE_START.startswith(line.strip(b"\0")[: len(_LINE_START)])
                    if ours and offset + len(line) == self._journal.size:
                        return [f"The last line of {self._name} is incomplete; its row will be redone."]
                    raise self._unrelated(number) from None
                try:
                    kind = self._check(result, provenance)
                    stored = _Stored(offset, len(line), line_holder(result)["line"], outcomes.setdefault(kind, kind))
                    self._unclaimed[result["laguna"]["row"]] = stored
                    self._ids.add(result_id(result))
                except (LookupError, TypeError, AttributeError):
                    raise self._unrelated(number) from None
                if kind.failed and result["laguna"]["settings"] != provenance.settings:
                    del self._unclaimed[result["laguna"]["row"]]
        return []

    def _check(self, result: Result, provenance: Provenance) -> Outcome:
        mark = result["laguna"]
        if mark["format"] != FORMAT:
            raise UsageError(
                f"{self._name} is in result format {mark['format']!r:.20}, and this laguna writes format {FORMAT}. "
                + _WAYS_OUT
            )
        if not (kind := outcome(result)).failed:
            asked, unasked = provenance.changes(mark)
            if asked:
                raise UsageError(
                    f"{self._name} was written with other settings: {'; '.join(asked)}. Restore them to resume. "
                    f"Otherwise: {_WAYS_OUT.lower()}"
                )
            self.drift |= dict.fromkeys(unasked)
        return kind

    def _unrelated(self, number: int) -> UsageError:
        if self._unclaimed:
            return UsageError(f"Line {number} of {self._name} is not a result. Delete that line to resume.")
        return UsageError(f"{self._name} exists and does not hold results of laguna run. {_WAYS_OUT}")

    def find(self, row: Row) -> Outcome | None:
        """How this very row ended on an earlier run."""
        self._offsets.append(0)
        self._lengths.append(0)
        stored = self._unclaimed.get(row.digest)
        self._related = self._related or stored is not None or (row.id is not None and row.id in self._ids)
        return stored.outcome if stored else None

    def keep(self, row: Row) -> None:
        stored = self._unclaimed.pop(row.digest)
        self._offsets[row.index], self._lengths[row.index] = stored.offset, stored.length
        if stored.line != row.line:
            self._new_lines[row.index] = row.line

    def confirm(self) -> None:
        if not self._related and self._superseded():
            raise UsageError(f"{self._name} holds the results of a different input. {_WAYS_OUT}")

    def _superseded(self) -> list[_Stored]:
        return [stored for stored in self._unclaimed.values() if not stored.outcome.failed]

    def begin(self) -> list[str]:
        """Leave only the kept results in the file, and return any notes. Replies that lost their row are set aside."""
        notes = []
        with self._disk():
            if superseded := self._superseded():
                aside = self._name.with_name(self._name.name + ".superseded")
                with aside.open("ab") as file:
                    file.writelines(self._line(stored.offset, stored.length) for stored in superseded)
                    file.flush()
                    os.fsync(file.fileno())
                notes.append(f"Results of rows that were edited or removed ({len(superseded):,}) are now in {aside}.")
            self._unclaimed, self._ids = {}, set()
            self._sort()
        return notes

    def write(self, row: Row, result: Result) -> None:
        line = encode(result)
        with self._disk():
            self._offsets[row.index], self._lengths[row.index] = self._journal.append(line), len(line)

    def finish(self) -> None:
        with self._disk():
            self._sort()

    def close(self) -> None:
        self._journal.close()

    def _line(self, offset: int, length: int) -> bytes:
        return self._journal.read(offset, length).rstrip() + b"\n"

    def _sort(self) -> None:
        if self._is_sorted():
            self._journal.sync()
        else:
            self._journal.rewrite(self._sorted_lines())

    def _is_sorted(self) -> bool:
        end = 0
        for offset, length in zip(self._offsets, self._lengths, strict=True):
            if length and offset != end:
                return False
            end += length
        whole = end == 0 or self._journal.read(end - 1, 1) == b"\n"
        return whole and end == self._journal.size and not self._new_lines

    def _sorted_lines(self) -> Iterator[bytes]:
        end = 0
        for index, length in enumerate(self._lengths):
            if length:
                line = self._line(self._offsets[index], length)
                if index in self._new_lines:
                    result = json.loads(line)
                    line_holder(result)["line"] = self._new_lines.pop(index)
                    line = encode(result)
                self._offsets[index], self._lengths[index] = end, len(line)
                end += len(line)
                yield line

    @contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(
                f"Cannot write {self._name}: {error.strerror}. The rows already in it are intact: "
                "make room or correct the fault, then resume."
            ) from None
