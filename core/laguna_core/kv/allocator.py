"""Which of some numbered things (slots, pages, host pages) are taken, and by how many. Integers only."""

from collections import Counter
from collections.abc import Iterable
from heapq import heappop, heappush


class Allocator:
    """The lowest free numbers are taken first, so that the end of the arena stays free for experts."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.owners: Counter[int] = Counter()
        self.extent = 0  # one more than the highest that is taken
        self._free = list(range(count))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        taken = [heappop(self._free) for _ in range(count)]
        self.extent = max(self.extent, taken[-1] + 1) if taken else self.extent
        return self.share(taken)

    def share(self, numbers: Iterable[int]) -> list[int]:
        self.owners.update(shared := list(numbers))
        return shared

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.owners[number] -= 1
            if not self.owners[number]:
                del self.owners[number]
                heappush(self._free, number)
        while self.extent and self.extent - 1 not in self.owners:
            self.extent -= 1
