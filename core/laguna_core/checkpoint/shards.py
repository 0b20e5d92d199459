"""Maps a checkpoint's safetensors files once, and finds its tensors by their published names."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from laguna_core.checkpoint.index import weight_map
from laguna_core.checkpoint.tensors import INDEX_FILE, SINGLE_FILE
from laguna_core.errors import MachineError, ModelError

_MAX_HEADER = 100_000_000  # safetensors' own limit


@dataclass(frozen=True, slots=True)
class Stored:
    file: Any  # an open `safe_open`
    name: str  # as the file spells it
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        return self.file.get_tensor(self.name)


def open_shards(folder: Path) -> dict[str, Stored]:
    listed = weight_map(folder)
    if not listed and not (folder / SINGLE_FILE).exists():
        raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. laguna reads only safetensors weights.")
    stored: dict[str, Stored] = {}
    for shard in sorted(set(listed.values())) or [SINGLE_FILE]:
        file = _open(folder / shard)
        for name in file.keys():  # noqa: SIM118 (not a dict)
            published = _published(name)
            if published in stored:
                raise ModelError(f"{folder} holds the tensor {published!r} twice. Fetch the model again.")
            header = file.get_slice(name)
            stored[published] = Stored(file, name, header.get_dtype(), tuple(header.get_shape()))
    for name, shard in listed.items():
        if _published(name) not in stored:
            raise ModelError(
                f"The tensor {name!r} is missing from {folder / shard}, where the index puts it. "
                "Delete the file and fetch the model again."
            )
    return stored


def _published(name: str) -> str:
    """transformers has its own spelling of two names."""
    return name.replace(".shared_experts.", ".shared_expert.").replace(".gate.e_score", ".experts.e_score")


def _open(path: Path) -> Any:
    if not path.exists():
        raise ModelError(f"The shard {path} is missing. Fetch the model again.")
    try:
        with path.open("rb"):  # safetensors reports every failure to open as a missing file
            return safe_open(path, framework="pt")
    except SafetensorError as error:
        damage = _damage(path) or f"is not a valid safetensors file ({error})"
        raise ModelError(f"{path.resolve()} ({path.name}) {damage}. Delete it and fetch the model again.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}. Check the file's permissions.") from error
    except (RuntimeError, MemoryError) as error:
        raise MachineError(f"Cannot map {path} into memory ({error}). Free some RAM or add swap.") from error


def _damage(path: Path) -> str | None:
    """Says where a file that safetensors refuses was cut short, if it was."""
    size = path.stat().st_size
    with path.open("rb") as file:
        lead = file.read(8)
        length = int.from_bytes(lead, "little")
        if lead == b"version ":
            return "is a Git LFS pointer, not the weights"
        if length > _MAX_HEADER:
            return None
        if size < 8 + length:
            return f"is truncated inside its header, at {size:,} bytes"
        try:
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            ends = sorted((8 + length + entry["data_offsets"][1], name) for name, entry in header.items())
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return None
    cut = next((name for end, name in ends if end > size), None)
    return cut and f"is truncated inside the tensor {cut!r}: it has {size:,} of {ends[-1][0]:,} bytes"
