"""Host buffers that the GPU can reach."""

import ctypes
import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laguna_core.errors import MachineError

_REFUSED = (
    "The host would not give or pin more memory. Close other programs, or lower --max-context, or plan for less with "
    "--ram. Under WSL2, which pins only part of its memory, raise `memory` in .wslconfig and run `wsl --shutdown`."
)
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91  # a CUdevice_attribute
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister, and of cuMemHostAlloc
HUGE_PAGE = 2 << 20
_Pinned = tuple[Any, Callable[[], object]]  # a buffer, and what unpins it
_idle: defaultdict[int, list[_Pinned]] = defaultdict(list)  # by size; unpinning could break a graph capture


def host_bytes(size: int, device: torch.device) -> Tensor:
    """uint8 [size], from torch's cache of pinned memory if `device` is a GPU."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type in ("cuda", "xpu"))
    except RuntimeError as error:
        raise MachineError(_REFUSED) from error


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    """int32 on the device. A copy from memory that is not pinned could wait for everything that is queued."""
    return torch.tensor(values, dtype=torch.int32, pin_memory=device.type != "cpu").to(device, non_blocking=True)


def registered_bytes(size: int, device: torch.device) -> Tensor:
    """As `host_bytes`, for much memory that is kept for long: torch would round each piece up to a power of two."""
    if device.type == "cpu":
        return host_bytes(size, device)
    whole = -(-size // HUGE_PAGE) * HUGE_PAGE
    try:
        pinned = _idle[whole].pop()
    except IndexError:
        pin = _from_torch if device.type == "xpu" else _register if _reaches_registered(device) else _allocate
        pinned = pin(whole, device)
    view = memoryview(pinned[0])
    weakref.finalize(view, _idle[whole].append, pinned)
    return torch.frombuffer(view, dtype=torch.uint8, count=size)


def release_idle() -> None:
    for idle in _idle.values():
        while idle:
            idle.pop()[1]()


def _reaches_registered(device: torch.device) -> bool:
    """Whether kernels can use the host's own address for such memory. Not every driver lets them."""
    answer = ctypes.c_int(0)
    ask = ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute
    ask(ctypes.byref(answer), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device.index or 0)
    return bool(answer.value)


def _register(size: int, device: torch.device) -> _Pinned:
    """Pinning holds up other threads' launches, mostly while it faults the pages in. Here that is done beforehand."""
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
    return memory, partial(torch.cuda.cudart().cudaHostUnregister, address)


def _allocate(size: int, device: torch.device) -> _Pinned:
    """The driver's own pinned memory, which kernels can always reach by the host's address."""
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.mem_get_info(device)  # gives this thread the card's context
        if driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED):
            raise MachineError(_REFUSED)
    return (ctypes.c_ubyte * size).from_address(address.value or 0), partial(driver.cuMemFreeHost, address)


def _from_torch(size: int, device: torch.device) -> _Pinned:
    """An Intel GPU's kernels reach only host memory that SYCL allocated, as torch's is. See `xpu.pin_exactly`."""
    return host_bytes(size, device).numpy(), lambda: None


class PinnedBuffers:
    """Pinned ahead of need, on another thread: it takes about 0.7 s a GiB, and the GPU works meanwhile."""

    def __init__(self, size: int, device: torch.device, ahead: int = 1) -> None:
        self._ahead = ahead if device.type in ("cuda", "xpu") and size else 0
        self._allocate = partial(registered_bytes if size else host_bytes, size, device)
        self._worker = ThreadPoolExecutor(1, "laguna-pin")
        self._next: deque[Future[Tensor]] = deque()

    def expect(self) -> None:
        """Starts on the next buffers, unless they are ready."""
        while len(self._next) < self._ahead:
            self._next.append(self._worker.submit(self._allocate))

    def take(self) -> Tensor:
        """uint8 [size]."""
        buffer = self._next.popleft().result() if self._next else self._allocate()
        self.expect()
        return buffer
