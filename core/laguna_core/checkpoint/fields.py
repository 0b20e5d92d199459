"""Typed access to a checkpoint's JSON files, with errors that name the key."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from laguna_core.errors import ModelError

T = TypeVar("T")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the folder and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Delete it and fetch the model again.") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object. Delete it and fetch the model again.")
    return value


@dataclass(frozen=True)
class Fields:
    """One object of config.json. A null counts as absent, and a default of `None` makes the key required."""

    values: dict[str, Any]
    path: str = ""  # the keys that lead here, each followed by a dot

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def invalid(self, key: str, wanted: str) -> NoReturn:
        raise ModelError(f"{self._found(key)}; it must be {wanted}. Correct the file or fetch the model again.")

    def unsupported(self, key: str, feature: str) -> NoReturn:
        raise ModelError(f"{self._found(key)}, and laguna does not support {feature}. Choose another checkpoint.")

    def require(self, key: str, allowed: tuple[Any, ...], feature: str) -> None:
        """Refuses `feature` unless the key is absent or has one of the allowed values."""
        if self.get(key) is not None and self.get(key) not in allowed:
            self.unsupported(key, feature)

    def whole(self, key: str, default: int | None = None, low: int = 1, high: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            self.invalid(key, f"a whole number from {low} to {high:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e300 or math.isnan(value):
            self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.invalid(key, "true or false")
        return value

    def items(self, key: str, kind: type[T], default: list[T] | None = None, length: int | None = None) -> list[T]:
        value = self.get(key, default)
        if not isinstance(value, list) or any(type(item) is not kind for item in value):
            self.invalid(key, f"a list of {({int: 'whole numbers', str: 'strings'}).get(kind, 'objects')}")
        if length is not None and len(value) != length:
            self.invalid(key, f"a list with one entry for each of the {length} layers")
        return value

    def child(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.invalid(key, "an object")
        return Fields(value, f"{self.path}{key}.")

    def children(self) -> list["Fields"]:
        return [self.child(key) for key in self.values]

    def _found(self, key: str) -> str:
        if self.get(key) is None:
            return f"config.json has no {self.path}{key}"
        return f"config.json sets {self.path}{key} to {json.dumps(self.values[key]):.80}"
