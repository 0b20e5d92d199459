"""Asks the NVIDIA driver about itself, its cards and who holds their memory. Imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pynvml

from laguna_core.errors import MachineError


class Driver(NamedTuple):
    version: str
    cuda: int  # the newest major version of CUDA that it runs
    cards: list[str]
    capability: int  # of the newest card: 86 for sm_86


class Holder(NamedTuple):
    pid: int
    name: str
    size: int | None  # bytes; WSL does not tell


def driver() -> Driver | None:
    """None where no driver is installed. One that does not answer raises `MachineError`."""
    with suppress(pynvml.NVMLError_LibraryNotFound), _cards() as cards:
        newest = max(map(pynvml.nvmlDeviceGetCudaComputeCapability, cards), default=(0, 0))
        version, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
        return Driver(version, cuda, list(map(pynvml.nvmlDeviceGetName, cards)), 10 * newest[0] + newest[1])
    return None


def holders() -> list[Holder]:
    with _cards() as cards:
        processes = [each for card in cards for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
        return [Holder(each.pid, _name(each.pid), each.usedGpuMemory) for each in processes]


def _name(pid: int) -> str:
    with suppress(pynvml.NVMLError, UnicodeDecodeError):  # it has ended, or is in another container
        return pynvml.nvmlSystemGetProcessName(pid)
    return "a process"


@contextmanager
def _cards() -> Iterator[list[Any]]:
    try:
        pynvml.nvmlInit()
        try:
            yield [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        raise
    except pynvml.NVMLError as error:
        raise MachineError(f"the NVIDIA driver does not answer ({error})") from error
