"""`OWNER/REPO[@REV]:BUILD`: which of a repository's GGUF files that means. Imports no torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from laguna_core.checkpoint import cache
from laguna_core.checkpoint.gguf.files import part_names
from laguna_core.checkpoint.pins import Repo
from laguna_core.errors import ModelError, UsageError

SUPPORTED = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32")  # the smallest first
_SUFFIX = r"(-\d{5}-of-\d{5})?\.gguf"
_OTHER_TYPES = re.compile(r"\b(I?Q[123]|IQ4|Q[45]_[01]|TQ\d|MXFP4)\w*", re.IGNORECASE)


@dataclass(frozen=True)
class Build:
    repo: Repo
    ending: str  # of the files' names, such as Q4_K_M

    def check(self) -> None:
        """Its name may show that a download would be in vain."""
        if other := _OTHER_TYPES.search(self.ending):
            raise ModelError(f"laguna does not run {other[0]}. Use one of {', '.join(SUPPORTED)}.")

    def among(self, names: Iterable[str]) -> list[str]:
        """Every part of the one model that matches, or none."""
        pattern = re.compile(rf"(.*[-._/])?{re.escape(self.ending)}{_SUFFIX}", re.IGNORECASE)
        found = (PurePosixPath(name) for name in _targets(names) if pattern.fullmatch(name))
        models = {tuple(part_names(path)) for path in found if not path.is_absolute() and ".." not in path.parts}
        if len(models) > 1:
            firsts = model_names(str(each[0]) for each in models)
            raise UsageError(f"{self.repo.name} has several such models ({firsts}). Put a whole name after the colon.")
        return [str(path) for each in models for path in each]

    def cached(self) -> Path | None:
        """The first file, if all are in the cache, whichever tool put them there."""
        if (folder := cache.last_snapshot(self.repo)) is None:
            return None
        names = self.among(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        return folder / names[0] if names and all((folder / name).is_file() for name in names) else None


def model_names(files: Iterable[str]) -> str:
    """Of a repository's GGUF models, for a message."""
    matches = (re.fullmatch(rf"(.*?){_SUFFIX}", name, re.IGNORECASE) for name in _targets(files))
    return f"{', '.join(sorted({match[1] for match in matches if match})) or 'none':.600}"


def _targets(names: Iterable[str]) -> list[str]:
    """poolside keeps a drafter's GGUF file beside its target's."""
    return [name for name in names if "dflash" not in PurePosixPath(name).name.lower()]
