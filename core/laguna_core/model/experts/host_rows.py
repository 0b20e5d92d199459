"""The host's copies of experts: pinned while that is allowed, then in ordinary RAM, and then in a mapped file."""

import mmap
import os
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from laguna_core.errors import MachineError
from laguna_core.plan.experts import ExpertPlan
from laguna_core.platform.host import cache_folder
from laguna_core.platform.pinned import HostMemory, PinAllowance


class HostRows:
    """Makes rows on other threads, ahead of their use, since pinning takes about 0.7 s a GiB."""

    def __init__(self, plan: ExpertPlan, device: torch.device) -> None:
        size = plan.row_bytes
        makers: list[Callable[[], HostMemory]] = [partial(PinAllowance(None).take, size, device)] * plan.pinned
        makers += [partial(_pageable, size)] * plan.pageable
        makers += [partial(_mapped, size)] * plan.mapped
        # Rows are taken from the coldest up. Those that are absent from the start are read most, so they get the best
        # memory, and the hottest of them the very best.
        absent = plan.count - plan.capacity(0)
        self._makers = deque([*reversed(makers[:absent]), *makers[absent:]])
        self._coming: deque[Future[HostMemory]] = deque()
        self._threads = ThreadPoolExecutor(4, "laguna-pin")
        self.taken = 0
        self.unpinned = 0  # of those taken

    def prepare(self, rows: int) -> None:
        """Starts on the first so many rows, as far as the plan has them."""
        while self._makers and self.taken + len(self._coming) < rows:
            self._coming.append(self._threads.submit(self._makers.popleft()))

    @property
    def next_is_ready(self) -> bool:
        return bool(self._coming) and self._coming[0].done() and self._coming[0].exception() is None

    def take(self) -> HostMemory:
        self.prepare(self.taken + 1)
        row = self._coming.popleft().result()
        self.taken += 1
        if not row.pinned:
            self.unpinned += 1
        return row


def _pageable(size: int) -> HostMemory:
    """In huge pages where the system has them, which the CPU reads faster."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MachineError("The host would not give more memory. Close other programs, or lower --ram.") from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return HostMemory(_tensor(memory).zero_(), pinned=False)  # the page faults are taken here, off the engine's thread


def _mapped(size: int) -> HostMemory:
    """The file has no name, so it goes with the process. Its blocks are reserved now, so no later write can fail."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            memory = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise MachineError(
            f"Experts that RAM cannot hold could not be written to {folder}: {error.strerror}. "
            "Free some space there, or set XDG_CACHE_HOME to a folder on another disk."
        ) from error
    return HostMemory(_tensor(memory), pinned=False)


def _tensor(memory: mmap.mmap) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
