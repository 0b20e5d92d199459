"""The owner of every context: it allocates, swaps, pages and rewinds, and queues the commands that carry this out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from laguna_core.kv import commands as do
from laguna_core.kv.allocator import Allocator
from laguna_core.kv.context import Checkpoint, Context, Swapped
from laguna_core.kv.layout import Layout, pages_for
from laguna_kernels.layout import PAGE, QUERY_HISTORY

MAX_CHECKPOINTS = 8
NEWEST_CHECKPOINTS = 4  # two turns' worth are never thinned out


class KVManager:
    def __init__(self, layout: Layout, slots: int, pages: int, host_pages: int) -> None:
        self.layout = layout
        self.slots, self.pages, self.host_pages = Allocator(slots), Allocator(pages), Allocator(host_pages)
        self.copies: Counter[int] = Counter()  # how many refer to each
        self._copy_numbers = count()
        self._commands: list[do.Command] = []
        self._granted = self._peak = 0  # the extent of the pages: as the device knows it, and the most since

    def take_commands(self) -> list[do.Command]:
        """All that was decided since the last call. It must reach the device before any later pass."""
        commands, self._commands = self._commands, []
        if self._peak > self._granted:
            commands.insert(0, do.Resize(self._peak))
        if self.pages.extent < self._peak:
            commands.append(do.Resize(self.pages.extent))
        self._granted = self._peak = self.pages.extent
        return commands

    def queue(self, command: do.Command) -> None:
        self._commands.append(command)

    def take_pages(self, count: int) -> list[int]:
        pages = self.pages.take(count)
        self._peak = max(self._peak, self.pages.extent)
        return pages

    def lacking(self, context: Context, positions: int) -> int:
        """The pages that a context must be given to be on the device with room for `positions`."""
        swapped = context.swapped or Swapped(0, 0, 0)
        full = max(self._pages_for(positions), swapped.pages) - len(context.pages)
        windows = max(self.layout.window_pages(positions), swapped.window_pages) - len(context.window_pages)
        return max(full, 0) + max(windows, 0) + len(self._to_copy(context, positions))

    def attach(self, context: Context, tokens: list[int], sealed: list[int], written: int) -> None:
        """Gives an empty context a slot, shared `sealed` pages, and blank ones for the rest of `tokens`."""
        (context.slot,), context.pages = self.slots.take(1), self.pages.share(sealed)
        context.tokens, context.written, context.queries = tokens, written, range(len(tokens), len(tokens))
        context.shares = True
        self.queue(do.ClearSlot(context.slot))
        if sealed:
            self.queue(do.MapPages(context.slot, 0, tuple(sealed)))
        self._extend(context, pages_for(len(tokens)), self.layout.window_pages(len(tokens)))

    def allocate(self, context: Context, positions: int, final: int) -> bool:
        """Gives a context a slot, pages for `positions`, and host pages for `final`; or changes nothing."""
        if (
            (context.slot is None and not self.slots.free)
            or self.lacking(context, positions) > self.pages.free
            or self._lacking_host_pages(context, final) > self.host_pages.free
        ):
            return False
        if context.slot is None:
            (context.slot,), swapped, context.swapped = self.slots.take(1), context.swapped, None
            if swapped is None:
                self.queue(do.ClearSlot(context.slot))
            else:
                context.pages, context.window_pages = map(self.take_pages, (swapped.pages, swapped.window_pages))
                pages = tuple(context.pages), tuple(context.window_pages)
                self.queue(do.SwapIn(context.slot, *pages, swapped.copy))
                self._release(swapped.copy)
            if context.host_pages:
                self.queue(do.MapHostPages(context.slot, 0, tuple(context.host_pages)))
        return self.reserve(context, positions) and self.reserve_host(context, final)

    def reserve(self, context: Context, positions: int) -> bool:
        """Makes room to write up to `positions`, if there are pages for it."""
        lacking = self.lacking(context, positions)
        if not 0 < lacking <= self.pages.free:
            return not lacking
        if shared := self._to_copy(context, positions):
            old, new = [context.pages[index] for index in shared], self.take_pages(len(shared))
            for index, page in zip(shared, new, strict=True):
                context.pages[index] = page
            self.queue(do.CopyPages(tuple(old), tuple(new)))
            self.queue(do.MapPages(context.view().slot, 0, tuple(context.pages)))
            self.pages.release(old)
            context.shares = False
        self._extend(context, self._pages_for(positions), self.layout.window_pages(positions))
        return True

    def ring(self, context: Context) -> int:
        """The pages of each window that the context has. A shorter ring may be full with fewer."""
        longest, has = max(self.layout.groups, default=0), len(context.window_pages)
        return next(ring for ring in range(longest + 1) if self.layout.window_pages(ring * PAGE) >= has)

    def reserve_host(self, context: Context, positions: int) -> bool:
        """Makes room to page a context up to `positions`, if there are host pages for it."""
        first, lacking = len(context.host_pages), self._lacking_host_pages(context, positions)
        if lacking > self.host_pages.free:
            return False
        if lacking:
            context.host_pages += self.host_pages.take(lacking)
            self.queue(do.MapHostPages(context.view().slot, first, tuple(context.host_pages[first:])))
        return True

    def commit(self, context: Context, tokens: Sequence[int], written: int) -> None:
        """Keeps the first rows of a pass that wrote `written` rows. The rest are overwritten before they are read."""
        context.written = max(context.written, context.length + written)
        self.expect_queries(context, context.length + written)
        context.tokens += tokens

    def free(self, context: Context) -> None:
        """Leaves the context empty, and fit to be used again."""
        self._leave_device(context)
        self.host_pages.release(context.host_pages)
        self.set_checkpoints(context, [])
        if context.swapped is not None:
            self._release(context.swapped.copy)
        vars(context).update(vars(Context()))

    # Swapping and sharing

    def swap_bytes(self, context: Context) -> int:
        return (
            self.layout.slot_bytes + (self._used_pages(context) + self._window_pages(context)) * self.layout.page_bytes
        )

    def swap_out(self, context: Context) -> None:
        """Moves a context to the host, until `allocate` brings it back bit for bit."""
        context.swapped = self._copy_to_host(context)
        self._leave_device(context)

    def fork(self, source: Context, into: Context) -> None:
        """Makes an empty context a swapped-out copy of another. Sealed host pages are shared."""
        if source.swapped is not None:
            self.copies[source.swapped.copy] += 1
        copy = replace(
            source, tokens=list(source.tokens), slot=None, pages=[], window_pages=[], checkpoints=[], shares=False,
            swapped=source.swapped or self._copy_to_host(source),
            host_pages=self.host_pages.share(source.host_pages[: source.on_host]),
        )  # fmt: skip
        vars(into).update(vars(copy))

    # Rewinding

    def checkpoint(self, context: Context) -> None:
        """Remembers the window layers as they are now."""
        kept = [old for old in context.checkpoints if old.position < context.length]
        if len(kept) >= MAX_CHECKPOINTS:
            # Losing one costs a prefill from the one before it, so drop the one that costs least.
            before = [0, *(old.position for old in kept)]
            del kept[min(range(len(kept) - NEWEST_CHECKPOINTS + 1), key=lambda at: kept[at].position - before[at])]
        self.set_checkpoints(context, kept)
        copy = self.add_checkpoint(context, context.length, context.written, context.queries)
        self.queue(do.SaveWindows(context.view().slot, self.ring(context), copy))

    def add_checkpoint(self, context: Context, position: int, written: int, queries: range) -> int:
        """Gives the copy that must be filled."""
        copy = next(self._copy_numbers)
        self.set_checkpoints(context, [*context.checkpoints, Checkpoint(position, written, queries, copy)])
        return copy

    def end_turn(self, context: Context) -> None:
        """Assumes the longest rejected block, so that the next turn cannot depend on the draft width."""
        self.commit(context, (), self.layout.most_drafts)
        context.queries = _before(context.queries, context.length)
        if context.slot is not None:
            self.checkpoint(context)

    def rewind(self, context: Context, position: int) -> None:
        """Cuts a context to `position`, or to the latest position before it that the window layers can go on from."""
        if position >= context.length:
            return
        usable = [old for old in context.checkpoints if self.remembers(old.written, min(old.position, position))]
        best = max(usable, key=lambda old: min(old.position, position), default=None)
        remembered = self.remembers(context.written, position)
        # A checkpoint that reaches the position is better than the slot itself: it still has the queries before it.
        if best is not None and (best.position >= position or not remembered):
            position = min(best.position, position)
            self.load_windows(context, best)
        elif not remembered:
            position = context.written = 0
        del context.tokens[position:]
        context.queries = _before(context.queries, position)
        # A later checkpoint that still serves this position is kept, as one for it.
        earlier = [old for old in context.checkpoints if old.position <= position]
        later = [old for old in context.checkpoints[len(earlier) :] if self.remembers(old.written, position)]
        moved = [replace(old, position=position, queries=_before(old.queries, position)) for old in later[:1]]
        self.set_checkpoints(context, earlier + moved)
        self.retreat(context)

    def load_windows(self, context: Context, checkpoint: Checkpoint) -> None:
        self.queue(do.LoadWindows(context.view().slot, self.ring(context), checkpoint.copy))
        context.written, context.queries = checkpoint.written, checkpoint.queries

    # Paging

    def may_share(self, context: Context) -> bool:
        """Whether the prefix cache may hold on to the context's full pages from now on, instead of copying them."""
        context.shares = not (self.layout.pages_out and len(context.pages) >= self.layout.pool_pages)
        return context.shares

    def pin(self, context: Context, pages: int) -> None:
        """Keeps the first pages on the device: one at least, and half of the pool at most."""
        context.pinned = self.layout.pinnable(pages)

    def evict(self, context: Context, end: int) -> None:
        """Copies what is sealed to the host, and drops enough to write up to `end`, which must overflow the pool.

        Under the scored policy this recalls nothing: a choice must follow for every layer before it attends.
        """
        sealed = context.length // PAGE
        resident, new = sealed - context.dropped, tuple(context.host_pages[context.on_host : sealed])
        context.on_host, context.shuffled = max(context.on_host, sealed), True
        context.dropped = pages_for(end) - self.layout.pool_pages
        self.queue(do.Evict(context.view(), resident, new))

    def retreat(self, context: Context) -> None:
        """After a rewind: makes the resident pages end at the context's last page again."""
        if context.dropped:
            context.dropped = max(pages_for(context.length) - self.layout.pool_pages, 0)
            self.queue(do.Retreat(context.view(), context.on_host))
        context.on_host = min(context.on_host, context.length // PAGE)

    def expect_queries(self, context: Context, end: int) -> None:
        """Notes that a pass writes its queries up to `end`, over the oldest ones."""
        context.queries = range(max(context.queries.start, end - QUERY_HISTORY), end)

    def keep_question(self, context: Context) -> None:
        self.queue(do.KeepQuestion(context.view()))

    def choose_for_reply(self, context: Context, end: int) -> None:
        """Settles the resident pages for decoding up to `end`."""
        self.evict(context, end)
        if self.layout.scored:
            self.queue(do.ChooseForReply(context.view()))

    def _pages_for(self, positions: int) -> int:
        """A sequence that fills its pool also takes the spare page."""
        pages = pages_for(positions)
        return pages if pages < self.layout.pool_pages else self.layout.table_length

    def _used_pages(self, context: Context) -> int:
        return self.layout.table_length if context.shuffled else self._pages_for(context.length)

    def _to_copy(self, context: Context, positions: int) -> list[int]:
        """Where it shares pages that it may write over: by a rewind, or by paging."""
        fills_pool = self.layout.pages_out and pages_for(positions) >= self.layout.pool_pages
        if context.shares and (context.rewinds or fills_pool):
            return [index for index, page in enumerate(context.pages) if self.pages.owners[page] > 1]
        return []

    def _extend(self, context: Context, pages: int, window_pages: int) -> None:
        slot, counts = context.view().slot, (pages - len(context.pages), window_pages - len(context.window_pages))
        windows, full = (tuple(self.take_pages(max(count, 0))) for count in reversed(counts))
        if windows or full:
            self.queue(do.ClearPages(windows + full))
        if windows:
            self.queue(do.MapWindowPages(slot, len(context.window_pages), windows))
        if full:
            self.queue(do.MapPages(slot, len(context.pages), full))
        context.window_pages += windows
        context.pages += full

    def _window_pages(self, context: Context) -> int:
        return self.layout.window_pages(context.length)

    def _lacking_host_pages(self, context: Context, positions: int) -> int:
        return max(pages_for(positions) - len(context.host_pages), 0) if self.layout.overflows(positions) else 0

    def remembers(self, written: int, position: int) -> bool:
        """Whether window layers that were written up to `written` still hold the window before `position`."""
        return all(written - each.ring * PAGE <= max(position - each.size + 1, 0) for each in self.layout.windows)

    def _copy_to_host(self, context: Context) -> Swapped:
        swapped = Swapped(next(self._copy_numbers), self._used_pages(context), self._window_pages(context))
        self.copies[swapped.copy] = 1
        pages = tuple(context.pages[: swapped.pages]), tuple(context.window_pages[: swapped.window_pages])
        self.queue(do.SwapOut(context.view().slot, *pages, swapped.copy))
        return swapped

    def _leave_device(self, context: Context) -> None:
        if context.slot is not None:
            self.slots.release([context.slot])
        self.pages.release([*context.pages, *context.window_pages])
        context.slot, context.pages, context.window_pages = None, [], []

    def set_checkpoints(self, context: Context, checkpoints: list[Checkpoint]) -> None:
        self.copies.update(new.copy for new in checkpoints)
        for old in context.checkpoints:
            self._release(old.copy)
        context.checkpoints = checkpoints

    def _release(self, copy: int) -> None:
        self.copies[copy] -= 1
        if not self.copies[copy]:
            del self.copies[copy]
            self.queue(do.DropCopy(copy))


def _before(positions: range, end: int) -> range:
    return range(min(positions.start, end), end)
