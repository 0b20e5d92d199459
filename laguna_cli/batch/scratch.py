"""Private temporary files for what grows with the number of rows, so that memory does not."""

import contextlib
import gzip
import hashlib
import pickle
import sqlite3
import tempfile
from collections.abc import Iterator
from typing import Any

from laguna_core.errors import MachineError


@contextlib.contextmanager
def temporary_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MachineError(
            f"Cannot write a temporary file: {cause}. Set TMPDIR to a folder with room for the input."
        ) from None


class Spool:
    """A list that is written, sealed, and then read in order. It is compressed."""

    def __init__(self) -> None:
        with temporary_disk():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
            self._writer = gzip.GzipFile("", "wb", 6, self._file)
        self._length = 0

    def append(self, item: object) -> None:
        with temporary_disk():
            self._writer.write(pickle.dumps(item))
        self._length += 1

    def seal(self) -> None:
        with temporary_disk():
            self._writer.close()
            self._file.seek(0)

    def __iter__(self) -> Iterator[Any]:
        with gzip.GzipFile("", "rb", fileobj=self._file) as reader:
            for _ in range(self._length):
                yield pickle.load(reader)

    def close(self) -> None:
        for file in (self._writer, self._file):
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()


class DiskMap:
    """From strings to whole numbers."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # SQLite's name for a file in TMPDIR that goes with the connection
        self._run("PRAGMA journal_mode = OFF")
        self._run("CREATE TABLE map (key PRIMARY KEY, value) WITHOUT ROWID")

    def get(self, key: str) -> int | None:
        found = self._run("SELECT value FROM map WHERE key = ?", _short(key))
        return found[0] if found else None

    def __setitem__(self, key: str, value: int) -> None:
        self._run("REPLACE INTO map VALUES (?, ?)", _short(key), value)

    def close(self) -> None:
        self._db.close()

    def _run(self, statement: str, *values: object) -> Any:
        with temporary_disk():
            return self._db.execute(statement, values).fetchone()


def _short(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=12).digest()
