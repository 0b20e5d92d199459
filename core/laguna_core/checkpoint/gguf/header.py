"""Reads the keys and the tensor table of a GGUF model, once for each state of its files. Imports no torch."""

import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from laguna_core.checkpoint.gguf.files import MAGIC, parts
from laguna_core.errors import ModelError

_MOST_VALUES = 3_000_000  # a vocabulary of 262,144 tokens takes a million; a damaged length would take all RAM


class _ShortHead(Exception):
    pass


class Entry(NamedTuple):
    file: Path
    offset: int
    name: str
    type: str  # as ggml names it
    shape: tuple[int, ...]  # the inputs last
    size: int


class Header(NamedTuple):
    path: Path
    fields: dict[str, Any]
    tensors: dict[str, Entry]


def read_header(path: Path) -> Header:
    """The result is shared, and must not be changed."""
    files = tuple(parts(path))
    try:
        return _read(files, tuple((status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)))
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions.") from error


@lru_cache(maxsize=2)
def _read(files: tuple[Path, ...], _state: object) -> Header:
    return join_parts([_read_file(file, file, file.stat().st_size) for file in files])


def read_head(name: Path, head: bytes, size: int) -> Header | None:
    """From the first bytes of a file of this size, which is not on disk. None if the header is longer than they are."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(head)
        file.flush()
        try:
            return _read_file(name, Path(file.name), size)
        except _ShortHead:
            return None


def join_parts(headers: Sequence[Header]) -> Header:
    tensors: dict[str, Entry] = {}
    for number, (file, fields, entries) in enumerate(headers):
        if (fields.get("split.no", 0), fields.get("split.count") or 1) != (number, len(headers)):
            raise ModelError(
                f"{file} is not the part of the model that its name says. "
                "Put every part in one folder, named as in NAME-00001-of-00002.gguf."
            )
        if twice := entries.keys() & tensors.keys():
            _damaged(file, f"holds the tensor {min(twice)!r:.200}, and so does an earlier part")
        tensors |= entries
    return headers[0]._replace(tensors=tensors)


def _read_file(file: Path, source: Path, size: int) -> Header:
    """`source` has the bytes of `file`, or its first ones."""
    with source.open("rb") as opened:
        lead = opened.read(8)
    if lead == b"version ":
        _damaged(file, "is a Git LFS pointer, not the weights")
    if lead[:4] != MAGIC:
        _damaged(file, "is not a GGUF file")
    if len(lead) == 8 and int.from_bytes(lead[4:], "little") not in (2, 3):
        raise ModelError(f"{file} is not little-endian GGUF of version 2 or 3. Choose another build.")
    try:
        reader = _open(file, source, size)
        fields = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            raise ModelError(f"{file} has a tensor type that laguna does not know. Choose another build.") from error
        _damaged(file, f"has a damaged header ({error!s:.200})")
    entries = (
        Entry(file, each.data_offset, each.name, each.tensor_type.name, tuple(each.shape.tolist()[::-1]), each.n_bytes)
        for each in reader.tensors
    )
    return Header(file, fields, {entry.name: entry for entry in entries})


def _open(file: Path, source: Path, size: int) -> Any:
    import numpy as np
    from gguf import GGUFReader, GGUFValueType

    class Reader(GGUFReader):
        """The library reads past the end without noticing, and slices a memmap, which is slow, for every value."""

        values = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: object = None) -> Any:
            self._count(1)
            end = int(offset) + int(count) * np.dtype(dtype).itemsize
            if "data_offset" in vars(self) and end <= size:  # past the header, the library only maps each tensor
                return np.broadcast_to(np.zeros(1, dtype), (int(count),))
            self._require(end)
            return np.frombuffer(self.data, dtype, int(count), int(offset))

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            """The library makes arrays of each item of a list, which takes seconds for a vocabulary."""
            if raw_type != GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
            count = int(self._get(orig_offs + 4, np.uint64)[0])
            start = orig_offs + 12
            if kind == GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            self._count(count)
            if kind == GGUFValueType.STRING:
                parts, end = self._strings(start, count)
            else:
                parts = [self._get(start, self.gguf_scalar_to_np[kind], count)]
                end = start + parts[0].nbytes
            return end - orig_offs, parts, range(len(parts)), [GGUFValueType.ARRAY, kind]

        def _strings(self, end: int, count: int) -> tuple[list[Any], int]:
            data = self.data.data
            strings = []
            for _ in range(count):
                start = end + 8
                end = start + int.from_bytes(data[end:start], "little")
                if end > len(data):
                    self._require(end)
                strings.append(data[start:end])
            return strings, end

        def _count(self, values: int) -> None:
            self.values += values
            if self.values > _MOST_VALUES:
                raise ValueError("an array does not end")

        def _require(self, end: int) -> None:
            if end > size:
                _damaged(file, f"is truncated: it has {size:,} bytes and needs at least {end:,}")
            if end > len(self.data):
                raise _ShortHead

    return Reader(source)


def _damaged(file: Path, problem: str) -> NoReturn:
    raise ModelError(f"{file} {problem}. Delete it and fetch it again.")
