"""Host buffers that the GPU can reach, pinned one ahead of need."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from laguna_core.errors import MachineError


class PinnedBuffers:
    """Pinning takes about 0.7 s a GiB. On another thread, the GPU goes on working meanwhile."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size = size
        self._pins = device.type == "cuda"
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

    def _allocate(self) -> Tensor:
        try:
            return torch.empty(self._size, dtype=torch.uint8, pin_memory=self._pins)
        except RuntimeError as error:
            raise MachineError(
                "The host would not pin more memory for the context. Close other programs, or lower --max-context."
            ) from error
