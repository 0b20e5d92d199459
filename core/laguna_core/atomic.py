"""Replaces a file in one step, so that a reader or a crash finds the old contents or the new, and never a part."""

import fcntl
import glob
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NAME_CHARS = 50  # of the file's name in its draft's, which then fits in 255 bytes


@contextmanager
def replacing(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """Gives a draft to write, which becomes `path` if the block ends without an error. Failures are OSErrors.

    A link's target is replaced, and keeps its mode and owner. A `private` file is its owner's alone. A `durable` one
    is on the disk before it replaces anything. The draft is locked with flock, and `os.dup` keeps that lock.
    """
    path = Path(os.path.realpath(path))
    prefix = f".{path.name[:_NAME_CHARS]}."
    _remove_abandoned(path.parent, prefix)
    draft = path.with_name(f"{prefix}{secrets.token_hex(6)}.part")
    old = path.stat() if path.exists() else None
    mode = 0o600 if private or old else 0o666
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "r+b") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if old and not private:
                _copy_access(old, descriptor)
            yield file
            file.flush()
            if durable:
                os.fsync(descriptor)
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder outlive a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    with suppress(OSError):  # only root can give a file away
        os.fchown(descriptor, old.st_uid, old.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """A writer locks its draft before the first byte, so one that has bytes and no lock was left by a kill."""
    for draft in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 12}.part"):
        with suppress(OSError), draft.open("rb") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                draft.unlink()
