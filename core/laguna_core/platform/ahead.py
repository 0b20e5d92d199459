"""Reading or writing ahead of a consumer, on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


def ahead(jobs: Iterable[Callable[[], _T]], count: int) -> Iterator[_T]:
    """Each job's result in turn. At most `count` jobs have begun, the one whose result was given last included."""
    with ThreadPoolExecutor(count) as pool:
        running: deque[Future[_T]] = deque()
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) == count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
