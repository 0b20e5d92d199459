"""Which slots, pages and host pages are taken. Integers only."""

from collections import Counter
from collections.abc import Iterable
from heapq import nsmallest

from laguna_core.kv.layout import Layout


class Shared:
    """Numbered things with reference counts. The lowest free ones are taken first."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.free = set(range(count))
        self.owners: Counter[int] = Counter()

    def take(self, count: int) -> list[int]:
        taken = nsmallest(count, self.free)
        assert len(taken) == count
        self.free.difference_update(taken)
        return self.share(taken)

    def share(self, numbers: list[int]) -> list[int]:
        self.owners.update(numbers)
        return list(numbers)

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.owners[number] -= 1
            if not self.owners[number]:
                del self.owners[number]
                self.free.add(number)


class Allocator:
    """Slots and pages share one block of memory: slots fill it from the bottom and pages from the top.

    One long sequence can therefore have all the room that many short ones would use for their window layers.
    """

    def __init__(self, layout: Layout, slots: int, pages: int, host_pages: int) -> None:
        self._layout = layout
        self._slots = slots
        self.taken_slots: set[int] = set()
        self.page_count = pages
        self.free_pages = set(range(pages))
        self.host = Shared(host_pages)

    def pages_under(self, slots: Iterable[int]) -> set[int]:
        layout = self._layout
        spans = (range(slot * layout.slot_bytes // layout.page_bytes, layout.slot_pages(slot + 1)) for slot in slots)
        return set().union(*spans)

    def take_slot(self, pages: int) -> int | None:
        """The lowest slot that is free and leaves `pages` pages."""
        shared = self.pages_under(self.taken_slots)
        for slot in range(self._slots):
            if slot in self.taken_slots:
                continue
            needed = self.pages_under([slot]) - shared
            if needed <= self.free_pages and len(self.free_pages) - len(needed) >= pages:
                self.taken_slots.add(slot)
                self.free_pages -= needed
                return slot
        return None

    def free_slot(self, slot: int) -> None:
        self.taken_slots.remove(slot)
        self.free_pages |= self.pages_under([slot]) - self.pages_under(self.taken_slots)

    def take_pages(self, count: int) -> list[int]:
        pages = sorted(self.free_pages, reverse=True)[:count]
        assert len(pages) == count
        self.free_pages.difference_update(pages)
        return pages
