"""Finds the files of a GGUF model. Its first file stands where another model's folder does. Imports no torch."""

import os
import re
from pathlib import Path, PurePath
from typing import TypeVar

from laguna_core.errors import ModelError, UsageError

MAGIC = b"GGUF"
_AnyPath = TypeVar("_AnyPath", bound=PurePath)
_PART = re.compile(r"(.+)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf(model: Path) -> bool:
    """Of a located model."""
    return os.path.isfile(model)


def find_gguf(path: Path) -> Path | None:
    """The first file of the GGUF model that a file belongs to, or that a folder holds in place of safetensors.

    A link keeps its own name, by which the other parts are found.
    """
    if os.path.isfile(path):
        return parts(path.parent.resolve() / path.name)[0] if _looks_like_gguf(path) else None
    if not os.path.isdir(path) or any(path.glob("*.safetensors")):
        return None
    models = sorted({part_names(file)[0] for file in path.resolve().glob("*.gguf") if file.is_file()})
    if len(models) > 1:
        names = ", ".join(model.name for model in models)
        raise UsageError(f"{path} holds {len(models)} GGUF models ({names:.400}). Give one of the files as --model.")
    return parts(models[0])[0] if models else None


def parts(file: Path) -> list[Path]:
    """Every file of the model, in order."""
    files = part_names(file)
    if missing := next((each for each in files if not os.path.isfile(each)), None):
        raise ModelError(f"{missing} is missing. Put every part of the model in that folder, under its own name.")
    return files


def part_names(file: _AnyPath) -> list[_AnyPath]:
    if not (match := _PART.fullmatch(file.name)):
        return [file]
    stem, count, suffix = match.groups()
    return [file.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in range(1, int(count) + 1)]


def _looks_like_gguf(file: Path) -> bool:
    """Ollama's files have no suffix."""
    if file.suffix.lower() == ".gguf":
        return True
    try:
        with file.open("rb") as opened:
            return opened.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
