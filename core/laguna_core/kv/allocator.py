"""Who owns each lane, frame and archive entry. Integers only."""

from collections import Counter
from collections.abc import Iterable
from heapq import nsmallest

from laguna_core.kv.layout import Layout


class Allocator:
    """Lanes and frames share one block of memory: lanes fill it from the bottom and frames from the top.

    One long sequence can therefore have all the room that many short ones would use for their rings.
    """

    def __init__(self, layout: Layout, lanes: int, frames: int, entries: int) -> None:
        self._layout = layout
        self._lanes = lanes
        self.taken_lanes: set[int] = set()
        self.free_frames = set(range(frames))
        self.free_entries = set(range(entries))
        self.entry_owners: Counter[int] = Counter()

    def frames_under(self, lanes: Iterable[int]) -> set[int]:
        slot_bytes, page_bytes = self._layout.slot_bytes, self._layout.page_bytes
        spans = (range(lane * slot_bytes // page_bytes, self._layout.slot_pages(lane + 1)) for lane in lanes)
        return set().union(*spans)

    def take_lane(self, frames: int) -> int | None:
        """The lowest lane that is free and leaves `frames` frames."""
        shared = self.frames_under(self.taken_lanes)
        for lane in range(self._lanes):
            if lane in self.taken_lanes:
                continue
            needed = self.frames_under([lane]) - shared
            if needed <= self.free_frames and len(self.free_frames) - len(needed) >= frames:
                self.taken_lanes.add(lane)
                self.free_frames -= needed
                return lane
        return None

    def free_lane(self, lane: int) -> None:
        self.taken_lanes.remove(lane)
        self.free_frames |= self.frames_under([lane]) - self.frames_under(self.taken_lanes)

    def take_frames(self, count: int) -> list[int]:
        frames = sorted(self.free_frames, reverse=True)[:count]
        assert len(frames) == count
        self.free_frames.difference_update(frames)
        return frames

    def take_entries(self, count: int) -> list[int]:
        entries = nsmallest(count, self.free_entries)
        assert len(entries) == count
        self.free_entries.difference_update(entries)
        return self.share_entries(entries)

    def share_entries(self, entries: list[int]) -> list[int]:
        self.entry_owners.update(entries)
        return list(entries)

    def free_entries_of(self, entries: Iterable[int]) -> None:
        for entry in entries:
            self.entry_owners[entry] -= 1
            if not self.entry_owners[entry]:
                del self.entry_owners[entry]
                self.free_entries.add(entry)
