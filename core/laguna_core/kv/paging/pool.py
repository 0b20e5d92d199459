"""All that the store and the scheduler know of paging: when pages go to the archive, and which the table lists.

A paged table begins with the newest pages of the text. Under `exact` these fill it. Where rows choose their keys, a
reply needs only the first few entries for them, and the kernels use the others as a cache of runs.
"""

from collections.abc import Sequence

from laguna_core.kv import commands as do
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.kv.pages import Page, Pages
from laguna_core.kv.tables import Table
from laguna_kernels.flash import LOCAL_PAGES, TAIL_PAGES
from laguna_kernels.layout import BLOCK, PAGE


class Paging:
    def __init__(self, layout: Layout, pages: Pages) -> None:
        self._layout = layout
        self._pages = pages

    def open(self, table: Table, pinned: int) -> None:
        """For a table that has just got its slot."""
        table.pool.pinned = pinned
        if self._layout.overflows(table.length):
            table.pool.dropped = self._dropped(table.length, table.length)

    def close(self, table: Table) -> None:
        self._pages.archive.release(table.pool.archive)

    def lacking(self, table: Table, positions: int) -> int:
        """The free pages of the archive that `grow` needs."""
        if not self._layout.overflows(positions):
            return 0
        return max(pages_for(positions) - len(table.pool.archive), 0)

    def grow(self, table: Table, positions: int) -> None:
        self._append(table, self._pages.archive.take(self.lacking(table, positions)))

    # While a sequence runs

    def before_chunk(self, table: Table, end: int) -> None:
        if self._layout.overflows(end):
            self._slide(table, end)

    def before_block(self, table: Table) -> None:
        """An earlier block may still be running, if the two together are no longer than one can be."""
        if self._layout.overflows(table.length + 1):
            self._slide(table, table.length + BLOCK)
            table.pool.caches_runs = self._layout.chooses

    # Snapshots

    def save(self, table: Table) -> None:
        """Puts all full pages of a paged table in the archive."""
        if table.paged:
            self._archive(table)

    def attach(self, table: Table, sealed: Sequence[Page]) -> None:
        """Gives a new, paged table its full pages. The archive must have room for those that it lacks.

        They get there through the table's own pages, of which only the open one is filled. Raises `UnreadableFile`.
        """
        archive = self._pages.archive
        missing = [at for at, page in enumerate(sealed) if page.archive is None]
        archive.share(page.archive for page in sealed if page.archive is not None)
        fresh = iter(archive.take(len(missing)))
        numbers = [next(fresh) if page.archive is None else page.archive for page in sealed]
        self._append(table, numbers)
        table.pool.archived = len(sealed)

        newest = sealed[table.pool.dropped :]
        blank = table.pages[: len(newest)] + table.pages[len(newest) + 1 :]
        for first in range(0, len(missing), len(blank)):
            some = missing[first : first + len(blank)]
            through = blank[: len(some)]
            self._pages.copy_into([sealed[at] for at in some], through)
            self._pages.queue(do.Archive(tuple(through), tuple(numbers[at] for at in some)))
            for at in some:
                self._pages.note_archived(sealed[at], numbers[at])
        self._pages.copy_into(newest, table.pages[: len(newest)])

    def _dropped(self, length: int, end: int) -> int:
        """The leading pages that a table leaves out while a pass writes from `length` up to `end`."""
        if self._layout.chooses:
            return length // PAGE - LOCAL_PAGES
        return pages_for(end) - self._layout.pool_pages

    def _slide(self, table: Table, end: int) -> None:
        """The table's oldest pages go to its end, to be written again."""
        pool = table.pool
        count = self._dropped(table.length, end) - pool.dropped
        if count <= 0:
            return
        self._archive(table)
        if not table.paged:
            self._pages.give_up(table.pages[: pool.archived], pool.archive[: pool.archived])
        span = TAIL_PAGES if pool.caches_runs else len(table.pages)
        table.pages[:span] = table.pages[count:span] + table.pages[:count]
        pool.dropped += count
        self._pages.queue(do.MapPages(table.view().slot, 0, tuple(table.pages[:span])))

    def _append(self, table: Table, numbers: list[int]) -> None:
        if numbers:
            self._pages.queue(do.MapArchive(table.view().slot, len(table.pool.archive), tuple(numbers)))
            table.pool.archive += numbers

    def _archive(self, table: Table) -> None:
        """The pages that the archive lacks are the newest, which the table lists."""
        pool = table.pool
        sealed = table.length // PAGE
        if sealed > pool.archived:
            sources = table.pages[pool.archived - pool.dropped : sealed - pool.dropped]
            self._pages.queue(do.Archive(tuple(sources), tuple(pool.archive[pool.archived : sealed])))
            pool.archived = sealed
