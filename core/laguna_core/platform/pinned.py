"""Host buffers that the GPU can reach, and the limits on how much is pinned."""

import ctypes
import mmap
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laguna_core.errors import MachineError
from laguna_core.platform.vendor import GPU_KINDS

HUGE_PAGE = 2 << 20
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91  # a CUdevice_attribute
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostRegister and cuMemHostAlloc
_NO_RAM = "The host would not give more memory. Close other programs, lower --max-context, or plan for less with --ram."
_NO_PIN = "The host would not pin more memory. Close other GPU programs, or plan for less with --pinned."


class PinRefused(MachineError):
    """The driver would not pin the memory, or that would pass a limit."""


class HostMemory(NamedTuple):
    data: Tensor  # uint8 [size]
    pinned: bool  # so the device can read it directly


class PinAllowance:
    """So many bytes of pinned memory. A block counts until it is unpinned, which is later than its last use."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.used = 0
        self.refused = False  # by the driver or the process's limit, as against this one
        self._lock = threading.Lock()

    def take(self, size: int, device: torch.device) -> HostMemory:
        """Pinned if that can be had, or else pageable. On the CPU all memory counts as pinned."""
        if not self.refused:
            try:
                return HostMemory(self.pin(size, device), pinned=True)
            except PinRefused:
                pass
        return HostMemory(pageable_bytes(size), pinned=False)

    def pin(self, size: int, device: torch.device) -> Tensor:
        """uint8 [size], for memory that a kernel reads. Raises `PinRefused`."""
        if device.type == "cpu" or not size:
            return pageable_bytes(size)
        whole = pinned_size(size)
        try:
            block = _idle[whole].pop()
        except IndexError:
            block = self._new_block(whole, device)
        view = memoryview(block.buffer)
        weakref.finalize(view, _idle[whole].append, block)
        return torch.frombuffer(view, dtype=torch.uint8, count=size)

    def _new_block(self, size: int, device: torch.device) -> "_Block":
        self._charge(size)
        try:
            buffer, unpin = _pin_within_the_limit(size, device)
        except MachineError:
            self._charge(-size)
            self.refused = True
            raise
        return _Block(buffer, size, unpin, payer=self)

    def _charge(self, size: int) -> None:
        with self._lock:
            if size > 0 and self.limit is not None and self.used + size > self.limit:
                raise PinRefused(f"More than the {self.limit >> 20:,} MiB allowed would be pinned. Raise --pinned.")
            self.used += size


@dataclass(frozen=True)
class _Block:
    buffer: Any
    size: int
    unpin: Callable[[], object]
    payer: PinAllowance


_Pinned = tuple[Any, Callable[[], object]]  # a buffer, and what unpins it
_idle: defaultdict[int, list[_Block]] = defaultdict(list)  # by size; unpinning could break a graph capture
_process = PinAllowance(None)  # the driver's cap is on the whole process, and so is --pinned
_loading_is_pinned = True


def limit_pinning(limit: int | None, loading: bool) -> None:
    """From now on this process pins at most `limit` in large blocks. Without `loading`, weights are read unpinned."""
    global _loading_is_pinned
    _process.limit = limit
    _loading_is_pinned = loading


def pinned_total() -> int:
    """This process's large blocks, idle ones included."""
    return _process.used


def pinned_size(size: int) -> int:
    """What a large block of this size takes."""
    return -(-size // HUGE_PAGE) * HUGE_PAGE


def registered_bytes(size: int, device: torch.device) -> Tensor:
    """As `host_bytes`, for much memory that is kept for long: torch would round each piece up to a power of two."""
    return PinAllowance(None).pin(size, device)


def pageable_bytes(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise MachineError(_NO_RAM) from error


def huge_pages(size: int) -> mmap.mmap:
    """Ordinary memory, in huge pages where the kernel has them."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MachineError(_NO_RAM) from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def host_bytes(size: int, device: torch.device) -> Tensor:
    """uint8 [size], from torch's cache of pinned memory if `device` is a GPU."""
    if device.type in ("cpu", "meta"):
        return pageable_bytes(size)
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        raise PinRefused(_NO_PIN) from error


def loading_bytes(size: int, device: torch.device) -> Tensor:
    """uint8 [size], for weights on their way to `device`. Pinned only if the plan has room for that."""
    if _loading_is_pinned:
        with suppress(PinRefused):
            return host_bytes(size, device)
    return pageable_bytes(size)


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    """int32 on the device. A copy from memory that is not pinned could wait for everything that is queued."""
    return torch.tensor(values, dtype=torch.int32, pin_memory=device.type != "cpu").to(device, non_blocking=True)


def release_idle() -> None:
    for blocks in _idle.values():
        while blocks:
            block = blocks.pop()
            block.unpin()
            block.payer._charge(-block.size)
            _process._charge(-block.size)


def _pin_within_the_limit(size: int, device: torch.device) -> _Pinned:
    _process._charge(size)
    try:
        if device.type == "xpu":
            return _from_torch(size, device)
        return _register(size, device) if _reaches_registered(device) else _allocate(size, device)
    except MachineError:
        _process._charge(-size)
        raise


def _driver() -> Any:
    """Unlike CUDA's runtime, it does not report a refused call again at the next launch."""
    return ctypes.CDLL("libcuda.so.1")


def _reaches_registered(device: torch.device) -> bool:
    """Whether kernels can use the host's own address for such memory. Not every driver lets them."""
    answer = ctypes.c_int(0)
    _driver().cuDeviceGetAttribute(ctypes.byref(answer), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device.index or 0)
    return bool(answer.value)


def _register(size: int, device: torch.device) -> _Pinned:
    """Pinning holds up other threads' launches, mostly while it faults the pages in. Here that is done beforehand."""
    memory = huge_pages(size)
    memory.madvise(mmap.MADV_DONTFORK)  # or a fork could leave the GPU with pages that this process no longer sees
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    ctypes.memset(address, 0, size)
    _ask_to_pin(_driver().cuMemHostRegister_v2, ctypes.c_void_p(address), size, device)
    return memory, partial(torch.cuda.cudart().cudaHostUnregister, address)


def _allocate(size: int, device: torch.device) -> _Pinned:
    """The driver's own pinned memory, which kernels can always reach by the host's address."""
    address = ctypes.c_void_p()
    _ask_to_pin(_driver().cuMemHostAlloc, ctypes.byref(address), size, device)
    return (ctypes.c_ubyte * size).from_address(address.value or 0), partial(_driver().cuMemFreeHost, address)


def _ask_to_pin(call: Any, address: object, size: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.mem_get_info(device)  # gives this thread the card's context
        if call(address, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED):
            raise PinRefused(_NO_PIN)


def _from_torch(size: int, device: torch.device) -> _Pinned:
    """An Intel GPU's kernels reach only host memory that SYCL allocated, as torch's is. See `xpu.pin_exactly`."""
    return host_bytes(size, device).numpy(), lambda: None


class PinnedBuffers:
    """Pinned ahead of need, on another thread: it takes about 0.7 s a GiB, and the GPU works meanwhile.

    With an `allowance`, a buffer that cannot be pinned is pageable. Without one, that raises `PinRefused`.
    """

    def __init__(self, size: int, device: torch.device, ahead: int = 1, allowance: PinAllowance | None = None) -> None:
        self._size = size
        self._device = device
        self._ahead = ahead if device.type in GPU_KINDS and size else 0
        self._allowance = allowance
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

    def _allocate(self) -> Tensor:
        if self._allowance is None:
            return registered_bytes(self._size, self._device)
        return self._allowance.take(self._size, self._device).data
