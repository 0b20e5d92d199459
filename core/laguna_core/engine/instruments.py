"""What benchmarks and tests may do to an idle engine, beside `Engine.tune`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from laguna_core.engine.engine import Engine
from laguna_core.kv.context import Context
from laguna_core.kv.snapshots import Match
from laguna_core.kv.tables import Table
from laguna_kernels.layout import Rows


@contextmanager
def opened(engine: Engine, context: Context, room: int = 0) -> Iterator[Table]:
    """A page table with the context's last turn and `room` more positions, for passes that commit nothing."""
    store = engine.store
    snapshot = context.snapshots[-1]
    table = Table()
    store.start(table, Match(snapshot, context.length), snapshot.pinned)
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
    engine.runner.disguise = disguise
    forget_graphs(engine)
    try:
        yield
    finally:
        engine.runner.disguise = None
        forget_graphs(engine)


def forget_graphs(engine: Engine) -> None:
    """They are captured again as they are needed."""
    runner = engine.runner
    runner.wait()
    if runner.graphs is not None:
        runner.graphs.clear()


def rewind(engine: Engine, context: Context, length: int) -> None:
    """Forgets the context's snapshots that are longer."""
    for snapshot in list(context.snapshots):
        if len(snapshot.prefix) > length:
            engine.store.snapshots.drop(snapshot)
