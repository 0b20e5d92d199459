"""The host's copies of experts: pinned while that is allowed, then in ordinary RAM, and then in a mapped file."""

import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from laguna_core.errors import MachineError
from laguna_core.plan.experts import ExpertPlan
from laguna_core.platform.host import cache_folder
from laguna_core.platform.pinned import PinAllowance, huge_pages


@dataclass(frozen=True)
class HostRow:
    data: Tensor  # uint8
    pinned: bool

    def write(self, start: int, source: Tensor) -> None:
        """To pinned memory it does not wait for the device."""
        self.data[start : start + len(source)].copy_(source, non_blocking=True)


class HostRows:
    """Makes rows on other threads, ahead of their use, since pinning takes about 0.7 s a GiB."""

    def __init__(self, plan: ExpertPlan, device: torch.device) -> None:
        size = plan.row_bytes
        makers: list[Callable[[], HostRow]] = [partial(_pinned, size, device)] * plan.pinned
        makers += [partial(_pageable, size)] * plan.pageable
        if plan.mapped:
            file = _RowFile(plan.mapped, size)
            makers += [partial(file.row, number) for number in range(plan.mapped)]
        # Rows are taken from the coldest up. Those that are absent from the start are read most, so they get the best
        # memory, and the hottest of them the very best.
        absent = plan.count - plan.capacity(0)
        self._makers = deque([*reversed(makers[:absent]), *makers[absent:]])
        self._coming: deque[Future[HostRow]] = deque()
        self._threads = ThreadPoolExecutor(4, "laguna-pin")
        self.taken = 0
        self.unpinned = 0  # of those taken

    def prepare(self, rows: int) -> None:
        """Starts on the first so many rows, as far as the plan has them."""
        while self._makers and self.taken + len(self._coming) < rows:
            self._coming.append(self._threads.submit(self._makers.popleft()))

    @property
    def next_is_ready(self) -> bool:
        """It has been made, and is in RAM. A row on disk is not worth its writing until it is needed."""
        if not self._coming or not self._coming[0].done() or self._coming[0].exception() is not None:
            return False
        return not isinstance(self._coming[0].result(), _MappedRow)

    def take(self) -> HostRow:
        self.prepare(self.taken + 1)
        row = self._coming.popleft().result()
        self.taken += 1
        if not row.pinned:
            self.unpinned += 1
        return row


def _pinned(size: int, device: torch.device) -> HostRow:
    """Pageable, if the driver refuses."""
    return HostRow(*PinAllowance(None).take(size, device))


def _pageable(size: int) -> HostRow:
    data = torch.frombuffer(huge_pages(size), dtype=torch.uint8)
    return HostRow(data.zero_(), pinned=False)  # the page faults are taken here, off the engine's thread


class _RowFile:
    """It has no name, so it goes with the process."""

    def __init__(self, rows: int, size: int) -> None:
        with _explaining_disk_errors():
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_folder()) as file:
                self.descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self.descriptor)
            os.ftruncate(self.descriptor, rows * size)
            memory = mmap.mmap(self.descriptor, rows * size)
        self._rows = torch.frombuffer(memory, dtype=torch.uint8).view(rows, size)

    def row(self, number: int) -> HostRow:
        """Its blocks are reserved now, so that a full disk cannot stop a reply."""
        data = self._rows[number]
        position = number * len(data)
        with _explaining_disk_errors():
            os.posix_fallocate(self.descriptor, position, len(data))
        return _MappedRow(data, pinned=False, file=self, position=position)


@dataclass(frozen=True)
class _MappedRow(HostRow):
    file: _RowFile
    position: int

    def write(self, start: int, source: Tensor) -> None:
        """Through the file, since writing to the mapping would fault in every page first."""
        with _explaining_disk_errors(), open(self.file.descriptor, "wb", closefd=False) as file:
            file.seek(self.position + start)
            file.write(source.cpu().numpy().data)


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"Experts that RAM cannot hold could not be written to {cache_folder()}: {error.strerror}. "
            "Free some space there, or set XDG_CACHE_HOME to a folder on another disk."
        ) from error
