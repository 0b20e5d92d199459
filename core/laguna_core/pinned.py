"""Host buffers that the GPU can reach."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from laguna_core.errors import MachineError


def host_bytes(size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    except RuntimeError as error:
        raise MachineError(
            "The host would not give or pin more memory. Close other programs, or lower --max-context."
        ) from error


class PinnedBuffers:
    """Pinned one ahead of need, on another thread: it takes about 0.7 s a GiB, and the GPU works meanwhile."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._pins = device.type == "cuda"
        self._allocate = partial(host_bytes, size, self._pins)
        self._worker = ThreadPoolExecutor(1, "laguna-pin")
        self._next: Future[Tensor] | None = None

    def expect(self) -> None:
        """Starts on the next buffer, unless one is ready."""
        if self._pins and self._next is None:
            self._next = self._worker.submit(self._allocate)

    def take(self) -> Tensor:
        """uint8 [size]."""
        ready, self._next = self._next, None
        buffer = self._allocate() if ready is None else ready.result()
        self.expect()
        return buffer
