"""Keeps long work off the event loop, and stops it when its client leaves."""

import asyncio
import threading
from bisect import bisect
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.types import Receive

T = TypeVar("T")
_LANE_BYTES = (64 << 10, 4 << 20)  # where one lane's bodies end and the next one's begin
_LANE_THREADS = (4, 2, 1)


class ClientGone(Exception):
    """It closed the connection, or stopped reading."""


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Ends its block with ClientGone as soon as the client leaves. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientGone from None


class Readers:
    """Threads that turn bodies into prompts. A body waits only behind others of about its own size."""

    def __init__(self) -> None:
        self._lanes = [ThreadPoolExecutor(threads, "prompt") for threads in _LANE_THREADS]

    async def run(self, size: int, work: Callable[[threading.Event], T]) -> T:
        """If the caller is cancelled, work that has not begun never does, and work that has gets its event set."""
        gone = threading.Event()
        try:
            return await asyncio.wrap_future(self._lanes[bisect(_LANE_BYTES, size)].submit(work, gone))
        except asyncio.CancelledError:
            gone.set()
            raise


def check_wanted(gone: threading.Event | None) -> None:
    if gone is not None and gone.is_set():
        raise ClientGone
