"""Finds the files that hold a checkpoint's tensors. Imports no torch."""

from pathlib import Path

from laguna_core.checkpoint.fields import read_json
from laguna_core.checkpoint.tensors import INDEX_FILE, SINGLE_FILE
from laguna_core.errors import ModelError


def weight_map(folder: Path) -> dict[str, str]:
    """The shard of each tensor; empty when the checkpoint is a single file with no index."""
    path = folder / INDEX_FILE
    if not path.exists():
        return {}
    shards = read_json(path).get("weight_map")
    if not shards or not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(f"{path} has no valid weight_map. Delete it and fetch the model again.")
    for name in set(shards.values()):
        if Path(name).name != name or not name.isprintable() or not name.endswith(".safetensors"):
            raise ModelError(
                f"{path} lists {name!r:.80}, which is not a safetensors file beside it. Correct the index."
            )
    return shards


def weight_files(folder: Path) -> list[str]:
    return sorted(set(weight_map(folder).values())) or [SINGLE_FILE]
