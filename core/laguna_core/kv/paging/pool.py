"""All that the store and the scheduler know of paging: when pages go to the archive and when they are chosen again."""

from collections.abc import Sequence

from laguna_core.kv import commands as do
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.kv.pages import Page, Pages
from laguna_core.kv.tables import Table
from laguna_kernels.layout import PAGE, QUERY_HISTORY


class Paging:
    def __init__(self, layout: Layout, pages: Pages) -> None:
        self._layout = layout
        self._pages = pages

    def open(self, table: Table, pinned: int, queries: range) -> None:
        """For a table that has just got its slot. `queries` are those of its snapshot."""
        pool = table.pool
        pool.pinned = pinned
        pool.queries = cut_queries(queries, table.length)
        pool.dropped = max(pages_for(table.length) - self._layout.pool_pages, 0)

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

    def expect_queries(self, table: Table, end: int) -> None:
        """Notes that a pass writes its queries up to `end`, over the oldest ones."""
        pool = table.pool
        pool.queries = range(max(pool.queries.start, end - QUERY_HISTORY), end)

    def forget_draft_queries(self, table: Table) -> None:
        table.pool.queries = cut_queries(table.pool.queries, table.length)

    def evict(self, table: Table, end: int) -> None:
        """Drops enough pages to write up to `end`, which must overflow the pool.

        Under the scored policy this recalls nothing: a choice must follow for every layer before it attends.
        """
        pool = table.pool
        sealed = table.length // PAGE
        self._archive(table)
        if not table.paged:
            self._pages.give_up(table.pages[:sealed], pool.archive[:sealed])
        resident = sealed - pool.dropped
        pool.dropped = pages_for(end) - self._layout.pool_pages
        self._pages.queue(do.Evict(table.view(), resident))

    def keep_question(self, table: Table) -> None:
        self._pages.queue(do.KeepQuestion(table.view()))

    def choose_for_reply(self, table: Table, end: int) -> None:
        """Settles the resident pages for decoding up to `end`."""
        self.evict(table, end)
        if self._layout.scored:
            self._pages.queue(do.ChooseForReply(table.view()))

    # Snapshots

    def save(self, table: Table) -> None:
        """Puts all full pages of a paged table in the archive, and the rest of its state in its scratch pages."""
        if table.paged:
            self._archive(table)
        if table.paged or self._layout.scored:
            open_page, *slot_pages = table.scratch_pages
            self._pages.queue(do.SaveSlot(table.view(), open_page, tuple(slot_pages)))

    def attach(self, table: Table, sealed: Sequence[Page]) -> None:
        """Gives a new, paged table its full pages. The archive must have room for those that it lacks.

        They get there through the table's first pages. Raises `UnreadableFile`.
        """
        archive = self._pages.archive
        missing = [at for at, page in enumerate(sealed) if page.archive is None]
        archive.share(page.archive for page in sealed if page.archive is not None)
        fresh = iter(archive.take(len(missing)))
        numbers = [next(fresh) if page.archive is None else page.archive for page in sealed]
        self._append(table, numbers)
        table.pool.archived = len(sealed)

        for run in _runs(missing, self._layout.pool_pages - 1):  # the pool's last page is the open one
            pages = sealed[run]
            self._pages.copy_into(pages, table.pages[: len(pages)])
            self._pages.queue(do.Archive(table.view().slot, 0, run.start, tuple(numbers[run])))
            for page, number in zip(pages, numbers[run], strict=True):
                self._pages.note_archived(page, number)

    def load(self, table: Table, same_pages: bool) -> None:
        """The reverse of `save`. Only decoding needs the `same_pages`, because a prefill chooses its own."""
        if table.paged or self._layout.scored:
            same_pages = same_pages and self._layout.scored
            self._pages.queue(do.LoadSlot(table.view(), tuple(table.scratch_pages[1:]), same_pages))

    def _append(self, table: Table, numbers: list[int]) -> None:
        if numbers:
            self._pages.queue(do.MapArchive(table.view().slot, len(table.pool.archive), tuple(numbers)))
            table.pool.archive += numbers

    def _archive(self, table: Table) -> None:
        """The pages that the archive lacks are the newest, which are always resident."""
        pool = table.pool
        new = tuple(pool.archive[pool.archived : table.length // PAGE])
        if new:
            self._pages.queue(do.Archive(table.view().slot, pool.archived - pool.dropped, pool.archived, new))
            pool.archived += len(new)


def cut_queries(queries: range, end: int) -> range:
    return range(min(queries.start, end), end)


def _runs(indexes: Sequence[int], longest: int) -> list[slice]:
    """Rising indexes, as slices of neighbours."""
    runs: list[slice] = []
    for index in indexes:
        if runs and runs[-1].stop == index and index - runs[-1].start < longest:
            runs[-1] = slice(runs[-1].start, index + 1)
        else:
            runs.append(slice(index, index + 1))
    return runs
