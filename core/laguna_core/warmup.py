"""Compiles and loads every kernel before the first request, so that no reply stalls on a compiler."""

from collections.abc import Callable

import torch

from laguna_core.blocks import Block, Mailbox
from laguna_core.events import OnProgress, Progress
from laguna_core.kv.context import Context
from laguna_core.memory import Plan
from laguna_core.runner import Runner
from laguna_core.settings import Sampling
from laguna_kernels.layout import PAGE

ROW_TILES = (1, 16, 32)  # a row count for each size of tile


def passes(runner: Runner, context: Context, plan: Plan) -> list[Callable[[], object]]:
    """Between them these launch every variant of every kernel."""
    block = Block(context, Sampling(), [0])

    def cycle(rows: int) -> Callable[[], object]:
        mailbox = Mailbox(max(rows // 16, 1), min(rows, 16), runner.ops.device)
        mailbox.write([block])
        return lambda: runner.run_cycle(mailbox.board, runner.dflash is not None)

    work = [cycle(rows) for rows in ROW_TILES if rows <= 16 * plan.lanes]
    work.append(lambda: runner.prefill(Block(context, Sampling(), [0] * 3)))
    work.append(lambda: runner.prefill(Block(Context([0] * 3, lane=context.lane), Sampling(), [0])))
    return [*work, lambda: _page(runner)] if runner.store.geometry.pages_out else work


def warm_up(
    runner: Runner, plan: Plan, precompile: Callable[[Callable[[], object]], None], on_progress: OnProgress
) -> None:
    context = Context()
    runner.store.seat(context, PAGE, PAGE)
    work = passes(runner, context, plan)
    on_progress(Progress("compile", "kernels (slow only the first time)", 0, None))
    precompile(lambda: [each() for each in work])
    for done, each in enumerate(work, 1):
        each()
        runner.wait()
        on_progress(Progress("compile", "kernels (slow only the first time)", done, len(work)))
    runner.store.clear(context)


def _page(runner: Runner) -> None:
    store, ops = runner.store, runner.ops
    frames = store.tables[0, ..., :1]
    for to_host in (True, False):
        ops.move_pages(store.pool, store.archive.view, 0, 0, torch.full_like(frames, -1), frames, to_host)
    if (sketch := store.archive.sketch) is not None:
        entries = store.integers([0])
        ops.sketch_pages(store.pool, sketch, entries, frames)
        for layer, history in enumerate(store.histories):
            ops.page_mass(history[0], sketch, layer, entries)
