"""Checks a GGUF build on the hub by its header, before its weights are downloaded. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path

from laguna_core.checkpoint import cache, hub
from laguna_core.checkpoint.gguf.builds import SUPPORTED, Build, model_names
from laguna_core.checkpoint.gguf.header import Header, join_parts, read_head
from laguna_core.checkpoint.gguf.layout import layout_of
from laguna_core.checkpoint.pins import Repo
from laguna_core.errors import LagunaError, ModelError

_HEAD_BYTES = (8 << 20, 64 << 20)  # tried in turn; nearly all of a header is its tokenizer
_UNKNOWN_SIZE = 1 << 62  # for mirrors that give none


def usable_files(build: Build, commit: str, files: set[str]) -> list[str]:
    """The build's files among the commit's. If laguna cannot run it, the error names a build that it can."""
    repo = Repo(build.repo.name, commit)
    try:
        build.check()
        names = build.among(files)
        if not names:
            raise ModelError(f"{repo.name} has no {build.ending} build. Its GGUF models are: {model_names(files)}.")
        _check(repo, names)
    except hub.Unreachable:
        raise
    except ModelError as error:
        other = _usable_build(repo, files, but=build.ending)
        if other is None:
            raise
        revision = "" if build.repo.revision == "main" else f"@{build.repo.revision}"
        raise ModelError(f"{error} This build works: {repo.name}{revision}:{other}") from None
    return names


def _usable_build(repo: Repo, files: set[str], but: str) -> str | None:
    for ending in SUPPORTED:
        try:
            names = Build(repo, ending).among(files)
            if names and ending != but.upper():
                _check(repo, names)
                return ending
        except LagunaError:
            continue
    return None


def _check(repo: Repo, names: Sequence[str]) -> None:
    if all((cache.snapshot(repo) / name).exists() for name in names):
        return  # nothing will be downloaded, and the files are checked when they are opened
    layout_of(join_parts([_header(repo, name) for name in names]))


def _header(repo: Repo, name: str) -> Header:
    size = hub.describe(repo, name).size or _UNKNOWN_SIZE
    for length in _HEAD_BYTES:
        head = hub.fetch_head(repo, name, min(length, size))
        header = read_head(Path(repo.name, name), head, size)
        if header is not None:
            return header
    raise ModelError(f"The header of {repo.name}/{name} has over {_HEAD_BYTES[-1] >> 20} MiB. Choose another build.")
