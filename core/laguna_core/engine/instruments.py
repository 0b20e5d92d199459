"""What benchmarks and tests may do to an idle engine, beside `Engine.tune`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from laguna_core.engine.engine import Engine
from laguna_core.engine.sequence import Sequence
from laguna_core.kv.context import Context
from laguna_core.kv.snapshots import Match
from laguna_core.kv.tables import Table
from laguna_core.runner.batch import Batch
from laguna_kernels.layout import Rows


@contextmanager
def opened(engine: Engine, context: Context, room: int = 0, as_left: bool = True) -> Iterator[Table]:
    """A page table with the context's last turn and `room` more positions, for passes that commit nothing.

    A paged one has the resident pages that the turn left, or without `as_left` the newest.
    """
    store = engine.store
    snapshot = context.snapshots[-1]
    table = Table()
    store.start(table, Match(snapshot, context.length, as_left=as_left), snapshot.pinned)
    try:
        reserved = store.reserve(table, context.length + room)
        assert reserved, "the plan has room for any one context"
        store.pages.flush()
        yield table
    finally:
        store.free(table)


@contextmanager
def disguising(engine: Engine, disguise: Callable[[Tensor, Rows], Tensor]) -> Iterator[None]:
    """Has the target read other tokens than a pass's own. `disguise` runs on the device, inside the graphs."""
    runner = engine.runner

    def change(function: Callable[[Tensor, Rows], Tensor] | None) -> None:
        runner.wait()
        runner.disguise = function
        if runner.graphs is not None:
            runner.graphs.clear()

    change(disguise)
    try:
        yield
    finally:
        change(None)


def rewind(engine: Engine, context: Context, length: int) -> None:
    """Forgets the context's snapshots that are longer."""
    for snapshot in list(context.snapshots):
        if len(snapshot.prefix) > length:
            engine.store.snapshots.drop(snapshot)


def turn_page(engine: Engine, table: Table, tokens: list[int]) -> None:
    """Chooses the resident pages as decoding does at a page boundary, and waits. `tokens` end with the anchor."""
    sequence = Sequence(0, tokens, table.length, len(tokens), table=table)
    commands = engine.scheduler.turn_page(sequence)
    engine.runner.launch(Batch((*commands, *engine.store.pages.take_commands())))
    engine.runner.wait()
