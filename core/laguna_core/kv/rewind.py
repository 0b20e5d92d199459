"""Taking a context back to an earlier position without prefilling it again."""

from laguna_core.kv.context import Context, Mark
from laguna_core.kv.layout import ring_pages
from laguna_core.kv.paging.policy import Pager
from laguna_core.kv.storage import Storage
from laguna_core.settings import MAX_DRAFT_TOKENS
from laguna_kernels.layout import PAGE

MAX_CHECKPOINTS = 8
NEWEST_MARKS = 4  # two turns' worth are never thinned out


def settle(context: Context) -> None:
    """After a reply: assumes the longest rejected block, so that the next turn cannot depend on the draft width."""
    context.written = max(context.written, context.length + MAX_DRAFT_TOKENS)
    context.extend_queries(context.length + MAX_DRAFT_TOKENS)
    context.queries = _before(context.queries, context.length)


def mark(storage: Storage, context: Context) -> None:
    """Remembers the rings as they are now. The copy is queued on the device, so wait before reading it on the host."""
    marks = [old for old in context.marks if old.position < context.length]
    if len(marks) >= MAX_CHECKPOINTS:
        # Losing a mark costs a prefill from the one before it, so drop the one that costs least.
        before = [0, *(old.position for old in marks)]
        del marks[min(range(len(marks) - NEWEST_MARKS + 1), key=lambda index: marks[index].position - before[index])]
    state = storage.mark_buffers.take().copy_(
        storage.lanes[context.slot, : storage.layout.checkpoint_bytes], non_blocking=True
    )
    context.marks = [*marks, Mark(context.length, context.written, context.queries, state)]


def rewind(storage: Storage, context: Context, position: int) -> None:
    """Cuts a seated context to `position`, or to the latest position before it that the rings can go on from."""
    if position >= context.length:
        return
    usable = [old for old in context.marks if _remembers(storage, old.written, min(old.position, position))]
    best = max(usable, key=lambda old: min(old.position, position), default=None)
    remembered = _remembers(storage, context.written, position)
    # A mark that reaches the position is better than the lane itself: it still has the queries before it.
    if best is not None and (best.position >= position or not remembered):
        storage.lanes[context.slot, : len(best.state)] = best.state
        position, context.written, context.queries = min(best.position, position), best.written, best.queries
    elif not remembered:
        position = context.written = 0
    del context.tokens[position:]
    context.queries = _before(context.queries, position)
    # A later mark that still serves this position is kept, as a mark for it.
    earlier = [old for old in context.marks if old.position <= position]
    later = [old for old in context.marks if old.position > position and _remembers(storage, old.written, position)]
    context.marks = earlier + [
        Mark(position, old.written, _before(old.queries, position), old.state) for old in later[:1]
    ]
    Pager(storage).retreat(context)


def _before(positions: range, end: int) -> range:
    return range(min(positions.start, end), end)


def _remembers(storage: Storage, written: int, position: int) -> bool:
    """Whether rings that were written up to `written` still hold the window before `position`."""
    windows = {window for window, _ in storage.layout.windows}
    return all(written - ring_pages(window) * PAGE <= max(position - window + 1, 0) for window in windows)
