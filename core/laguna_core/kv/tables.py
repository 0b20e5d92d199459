"""The page tables of running sequences. Integers only."""

from dataclasses import dataclass, field

from laguna_core.kv import commands as do
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.kv.pages import Allocator, Pages
from laguna_kernels.layout import PAGE


@dataclass(eq=False)
class Pool:
    """A table's share of paging. Only `Paging` changes it."""

    archive: list[int] = field(default_factory=list)  # in the order of the text; the last are only reserved
    archived: int = 0  # pages that have been copied to those
    dropped: int = 0  # leading pages of the text that the table leaves out
    pinned: int = 1  # leading pages that every row sees
    caches_runs: bool = False  # a reply has begun, and the table's later pages hold runs


@dataclass(eq=False)
class Table:
    """Where one sequence's keys and values are. It is empty unless the sequence runs. `Tables` fills it, and `Paging`
    reorders its pages.
    """

    slot: int | None = None
    length: int = 0
    written: int = 0  # the window layers were written up to here, rejected drafts included
    exact: bool = True  # it started with the bits that a cold start computes
    room: int = 0  # positions that it can hold as it is
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    pool: Pool = field(default_factory=Pool)

    @property
    def paged(self) -> bool:
        """Whether it has outgrown the pool. It then writes over its full pages, so it shares none."""
        return self.pool.dropped > 0

    @property
    def device_pages(self) -> list[int]:
        return [*self.pages, *self.window_pages]

    def view(self) -> do.View:
        assert self.slot is not None
        pool = self.pool
        return do.View(self.slot, self.length, pool.dropped, pool.pinned)


class Tables:
    def __init__(self, layout: Layout, slots: int, pages: Pages) -> None:
        self.slots = Allocator(slots)
        self.running: list[Table] = []
        self._layout = layout
        self._pages = pages

    def open(self, table: Table, length: int = 0, written: int = 0, exact: bool = True) -> None:
        """Gives an empty table a slot. The caller must `append` the pages of its `length`."""
        (table.slot,) = self.slots.take(1)
        table.length = length
        table.written = written
        table.exact = exact
        self.running.append(table)
        self._pages.queue(do.ClearSlot(table.slot))

    def append(self, table: Table, pages: list[int], window_pages: list[int]) -> None:
        """The table takes over the caller's reference to each."""
        slot = table.view().slot
        if window_pages:
            self._pages.queue(do.MapWindowPages(slot, len(table.window_pages), tuple(window_pages)))
        if pages:
            self._pages.queue(do.MapPages(slot, len(table.pages), tuple(pages)))
        table.pages += pages
        table.window_pages += window_pages

    def lacking(self, table: Table, positions: int) -> int:
        """The free pages that `grow` needs."""
        return sum(self._growth(table, positions)) + len(self._to_unshare(table, positions))

    def grow(self, table: Table, positions: int) -> None:
        """Makes room to write up to `positions`."""
        self._unshare(table, self._to_unshare(table, positions))
        full_count, window_count = self._growth(table, positions)
        window_pages = self._pages.take(window_count)
        pages = self._pages.take(full_count)
        new = (*window_pages, *pages)
        if new:
            self._pages.queue(do.ClearPages(new))
        self.append(table, pages, window_pages)

        room = pages_for(positions)
        if not table.paged:  # its pages may be shared again before it starts to page
            room = min(room, self._layout.pool_pages)
        table.room = max(table.room, room * PAGE)

    def commit(self, table: Table, kept: int, written: int) -> None:
        """Keeps the first rows of a pass that wrote `written` rows. The rest are overwritten before they are read."""
        table.written = max(table.written, table.length + written)
        table.length += kept

    def close(self, table: Table) -> None:
        assert table.slot is not None
        self.slots.release([table.slot])
        self._pages.device.release(table.device_pages)
        self.running.remove(table)
        vars(table).update(vars(Table()))

    def check(self) -> None:
        self.slots.check([table.view().slot for table in self.running])
        assert len(self.slots.owners) == len(self.running)
        for table in self.running:
            sealed = 0 if table.paged else table.length // PAGE
            for number in table.device_pages[sealed:]:
                assert self._pages.device.owners[number] == 1, "a page that may be written has one owner"

    def _growth(self, table: Table, positions: int) -> tuple[int, int]:
        layout = self._layout
        return (
            max(layout.full_pages(positions) - len(table.pages), 0),
            max(layout.window_pages(positions) - len(table.window_pages), 0),
        )

    def _to_unshare(self, table: Table, positions: int) -> list[int]:
        """Paging writes over full pages, so a table that is about to page needs copies of those that others read."""
        if table.paged or not self._layout.overflows(positions):
            return []
        return [entry for entry, number in enumerate(table.pages) if self._pages.tables_using(number) > 1]

    def _unshare(self, table: Table, entries: list[int]) -> None:
        if not entries:
            return
        shared = [table.pages[entry] for entry in entries]
        copies = self._pages.take(len(entries))
        for entry, number in zip(entries, copies, strict=True):
            table.pages[entry] = number
        self._pages.queue(do.CopyIn("device", tuple(shared), tuple(copies)))
        self._pages.queue(do.MapPages(table.view().slot, 0, tuple(table.pages)))
        self._pages.device.release(shared)
