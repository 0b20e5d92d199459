"""The records of a Parquet file, with values spelled as a person would write them."""

import json
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import IO, Any

from laguna_cli.batch.source import Record, checked
from laguna_cli.batch.tables import check_unique
from laguna_core.errors import MachineError, UsageError

BATCH_ROWS = 256
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_DURATION_UNITS = {"d": 86400 * 10**9, "h": 3600 * 10**9, "m": 60 * 10**9}
_NO_FRACTION = re.compile(r"\.0+(?!\d)")


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise MachineError(
            f"Parquet needs pyarrow, which cannot be imported ({error}). Install it with `pip install pyarrow`."
        ) from None
    return pyarrow


def batches(file: IO[bytes], name: str) -> Iterator[Any]:
    pyarrow = import_pyarrow()
    try:
        reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        check_unique(reader.schema_arrow.names, name)
        yield from reader.iter_batches(BATCH_ROWS, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{name} cannot be read as Parquet ({error}). Write or download it again.") from None


def records(file: IO[bytes], name: str) -> Iterator[Record]:
    """Values become JSON's: NaN is null, and dates, durations, decimals and bytes are text."""
    types = import_pyarrow().types
    number = 0
    for batch in batches(file, name):
        try:  # Python's own times cannot hold nanoseconds
            stored = [(each.cast("string") if types.is_temporal(each.type) else each).to_pylist() for each in batch]
        except ValueError as error:
            raise UsageError(f"{name} has a value that cannot be read ({error}). Store its column as text.") from None
        readable = [_readable(values, kind, types) for values, kind in zip(stored, batch.schema.types, strict=True)]
        respelled = any(new is not old for new, old in zip(readable, stored, strict=True))
        originals = _rows(batch, stored)
        for cells in _rows(batch, readable):
            number += 1
            yield checked(number, cells, unit="row", stored=next(originals) if respelled else None)


def _rows(batch: Any, columns: list[list[Any]]) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for values in zip(*columns, strict=True):
        text = json.dumps(dict(zip(names, values, strict=True)), default=_as_text)
        yield json.loads(text, parse_constant=lambda constant: None)


def _as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _readable(values: list[Any], kind: Any, types: Any) -> list[Any]:
    """`values` are all of the Arrow type `kind`, or None."""
    if types.is_dictionary(kind):
        return _readable(values, kind.value_type, types)
    if types.is_float32(kind) or types.is_float16(kind):
        narrow = kind.to_pandas_dtype()  # numpy's, which prints the fewest digits that give the same number
        return [value and float(str(narrow(value))) for value in values]
    if types.is_duration(kind):
        return [None if value is None else _duration(value, kind.unit) for value in values]
    if types.is_timestamp(kind) or types.is_time(kind):
        return [None if value is None else _NO_FRACTION.sub("", str(value)) for value in values]
    if types.is_struct(kind):
        return [
            value and {part.name: _readable([value[part.name]], part.type, types)[0] for part in kind}
            for value in values
        ]
    if types.is_map(kind):
        return [
            value and [(key, _readable([item], kind.item_type, types)[0]) for key, item in value] for value in values
        ]
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return [value and _readable(value, kind.value_type, types) for value in values]
    return values


def _duration(value: str | timedelta, unit: str) -> str:
    """Such as "1h 30m" or "2.5s". A column gives a count of `unit` as text, and a list or a struct a timedelta."""
    if isinstance(value, timedelta):
        nanoseconds = value // timedelta(microseconds=1) * _NANOSECONDS["us"]
    else:
        nanoseconds = int(value) * _NANOSECONDS[unit]
    parts = []
    rest = abs(nanoseconds)
    for letter, length in _DURATION_UNITS.items():
        count, rest = divmod(rest, length)
        if count:
            parts.append(f"{count}{letter}")
    if rest or not parts:
        seconds, fraction = divmod(rest, _NANOSECONDS["s"])
        parts.append(f"{seconds}.{fraction:09}".rstrip("0").rstrip(".") + "s")
    return ("-" if nanoseconds < 0 else "") + " ".join(parts)
