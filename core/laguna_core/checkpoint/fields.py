"""Reads a checkpoint's JSON files, with errors that name the key."""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, NoReturn, Self

import msgspec

from laguna_core.errors import ModelError

Object = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_FIX = "Correct the file or fetch the model again."


def read_json(path: Path) -> Object:
    try:
        value = json.loads(path.read_bytes())  # unlike msgspec, it takes a byte-order mark
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the folder and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Delete it and fetch the model again.") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object. Delete it and fetch the model again.")
    return value


class Section(msgspec.Struct, kw_only=True):
    """One object of config.json. A null counts as absent."""

    # For keys that switch on what laguna lacks: the values that leave it off, and its name.
    ONLY: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {}
    path: str  # the keys that lead here, each followed by a dot
    given: Object

    @classmethod
    def parse(cls, values: Object, path: str = "") -> Self:
        given = {key: value for key, value in values.items() if value is not None}
        raw = Section(path=path, given=given)
        for key, (allowed, feature) in cls.ONLY.items():
            if key in given and given[key] not in allowed:
                raw.unsupported(key, feature)
        try:
            return msgspec.convert(given | {"path": path, "given": given}, cls)
        except msgspec.ValidationError as error:
            problem, _, key = str(error).removesuffix("`").partition(" - at `$.")
            if not key:
                raw.need(*(field.name for field in msgspec.structs.fields(cls)[2:] if field.required))
            raise ModelError(f"{raw._found(key.partition('[')[0])}. {problem}. {_FIX}") from None

    def need(self, *keys: str) -> None:
        if missing := ", ".join(self.path + key for key in keys if key not in self.given):
            raise ModelError(f"config.json has no {missing}, and a guess could change the model's answers. {_FIX}")

    def invalid(self, key: str, wanted: str) -> NoReturn:
        raise ModelError(f"{self._found(key)}; it must be {wanted}. {_FIX}")

    def unsupported(self, key: str, feature: str) -> NoReturn:
        raise ModelError(f"{self._found(key)}, and laguna does not support {feature}. Choose another checkpoint.")

    def _found(self, key: str) -> str:
        if key not in self.given:
            return f"config.json has no {self.path}{key}"
        return f"config.json sets {self.path}{key} to {json.dumps(self.given[key]):.80}"
