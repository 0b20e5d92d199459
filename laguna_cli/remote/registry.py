"""The files through which a user's servers are found. A server locks its file, so one that is not locked is stale."""

from __future__ import annotations

import dataclasses
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from laguna_core.checkpoint.download import identity, locate, missing_build
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_core.load import Setup

VERSION = 1


class Entry(msgspec.Struct, frozen=True):
    version: int
    build: str  # only the same code can read the server's messages
    pid: int
    url: str
    socket: str
    identity: str
    asked: dict[str, Any]  # the server's settings
    chosen: dict[str, Any]  # what those left on auto came to

    @classmethod
    def of(cls, setup: Setup, url: str, path: str) -> Entry:
        plan, asked = setup.plan, _comparable(setup.settings)
        chosen = {"device": setup.device, "dtype": plan.dtype, "weights": plan.weights, "kv_bits": plan.kv_bits}
        chosen |= {"max_context": plan.max_context, "kv_pool": plan.kv_pool_tokens, "drafter": setup.drafter}
        chosen |= {"model": setup.name if asked["model"] == "auto" else asked["model"]}
        return cls(VERSION, _build(), os.getpid(), url, path, setup.identity, asked, chosen)

    def differences(self, settings: Settings) -> list[str]:
        """Why a command with these settings cannot use this server."""
        if (self.version, self.build) != (VERSION, _build()):
            return ["another version of laguna"]
        found = []
        for name, wanted in _comparable(settings).items():
            same = [self.asked[name], self.chosen.get(name, self.asked[name])]
            if self.chosen["device"] == "cuda:0":  # what auto comes to on such a card
                same += {"device": ["auto", "cuda"], "model": ["auto"] * (self.chosen["model"] == "xs")}.get(name, [])
            if name == "device" and self.chosen[name] == "xpu:0":
                same.append("xpu")
            if wanted not in same:
                found.append(_flag(name, same[1]))
        if not found and (location := locate(self.chosen["model"])).folder is not None:
            found += ["an earlier state of the model's files"] * (identity(location, location.folder) != self.identity)
        return found


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{'' if value else 'no-'}{name}"
    return f"no --{name}" if name == "vram" and value is None else f"--{name.replace('_', '-')} {value or 'auto'}"


def _comparable(settings: Settings) -> dict[str, Any]:
    """Folders become paths that hold in any working directory. The concurrency changes no reply."""
    values = dataclasses.asdict(settings)
    del values["concurrency"]
    if settings.model != "auto" and not missing_build(settings.model):
        values["model"] = str(locate(settings.model).folder or settings.model)
    if settings.drafter not in ("auto", "ngram", "none"):
        values["drafter"] = os.path.realpath(os.path.expanduser(settings.drafter))
    return values


def _build() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("laguna")
    except PackageNotFoundError:
        return "source"


def folder() -> Path:
    """A home may be shared by several machines."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "laguna", "servers", socket.gethostname())


@contextmanager
def published(entry: Entry) -> Iterator[None]:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=folder())  # readable only by its owner
    path = Path(draft + ".json")
    with open(descriptor, "wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            file.write(msgspec.json.encode(entry))
            os.replace(draft, path)
            yield
        finally:
            for each in (Path(draft), path):
                each.unlink(missing_ok=True)


def running() -> list[Entry]:
    """This user's servers. The files of those that were killed are removed."""
    entries = []
    for path in sorted(folder().glob("*.json")) if os.path.isdir(folder()) else ():
        with suppress(OSError, msgspec.MsgspecError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                continue
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                entries.append(msgspec.json.decode(file.read(), type=Entry))
    return entries
