"""Host buffers that the GPU can reach."""

import ctypes
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from laguna_core.errors import MachineError
from laguna_kernels.layout import power_of_two

_REFUSED = "The host would not give or pin more memory. Close other programs, or lower --max-context."
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91  # a CUdevice_attribute
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size; unregistering could break a graph capture


def host_bytes(size: int, device: torch.device) -> Tensor:
    """uint8 [size], from torch's cache of pinned memory if `device` is a GPU."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    except RuntimeError as error:
        raise MachineError(_REFUSED) from error


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    """int32 on the device. A copy from memory that is not pinned could wait for everything that is queued."""
    return torch.tensor(values, dtype=torch.int32, pin_memory=device.type != "cpu").to(device, non_blocking=True)


def registered_bytes(size: int, device: torch.device) -> Tensor:
    """As `host_bytes`, for memory that is kept for long and taken while kernels are being launched.

    Pinning holds up other threads' launches, mostly while it faults the pages in. Here that part is done beforehand.
    """
    if not _reaches_registered(device):
        return host_bytes(size, device)
    whole = power_of_two(size)
    memory = _idle[whole].pop() if _idle[whole] else _register(whole, device)
    view = memoryview(memory)
    weakref.finalize(view, _idle[whole].append, memory)
    return torch.frombuffer(view, dtype=torch.uint8, count=size)


def _reaches_registered(device: torch.device) -> bool:
    """Whether kernels can use the host's own address for such memory. Not every driver lets them."""
    answer = ctypes.c_int(0)
    if device.type == "cuda" and sys.platform == "linux":
        ask = ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute
        ask(ctypes.byref(answer), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device.index or 0)
    return bool(answer.value)


def _register(size: int, device: torch.device) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MachineError(_REFUSED) from error
    memory.madvise(mmap.MADV_DONTFORK)  # or a fork could leave the GPU with pages that this process no longer sees
    with suppress(OSError):  # not every kernel has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    ctypes.memset(address, 0, size)
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)):
            raise MachineError(_REFUSED)
    return memory


class PinnedBuffers:
    """Pinned one ahead of need, on another thread: it takes about 0.7 s a GiB, and the GPU works meanwhile."""

    def __init__(
        self, size: int, device: torch.device, allocate: Callable[[int, torch.device], Tensor] = host_bytes
    ) -> None:
        self._pins = device.type == "cuda"
        self._allocate = partial(allocate, size, device)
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
