"""A limit on the processor time and memory that a piece of the user's code may take."""

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_PROCESS = psutil.Process()


class OutOfTime(BaseException):
    """Not an Exception, which the code that it stops might catch."""


@contextmanager
def bounded(seconds: float, memory: int) -> Iterator[None]:
    """Raises OutOfTime after `seconds` of processor time, and MemoryError past `memory` more bytes.

    The limits are the process's own, so this is for the main thread, while the others are idle.
    """
    limits = resource.getrlimit(resource.RLIMIT_AS)
    most = _PROCESS.memory_info().vms + memory
    if limits[0] != resource.RLIM_INFINITY:
        most = min(most, limits[0])
    handler = signal.signal(signal.SIGPROF, _stop)
    try:
        try:
            resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)


def _stop(number: int, frame: object) -> None:
    raise OutOfTime
