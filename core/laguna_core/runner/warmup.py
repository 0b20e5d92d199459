"""Compiles every kernel and captures every graph before the first request, so that replies neither stall nor grow."""

from collections.abc import Callable
from functools import partial

import torch

from laguna_core.events import OnProgress, Progress
from laguna_core.kv.context import Context
from laguna_core.plan.memory import Plan
from laguna_core.runner.batch import Block, Mailbox
from laguna_core.runner.runner import Runner
from laguna_core.settings import MAX_DRAFT_TOKENS, Sampling
from laguna_kernels.layout import PAGE

ROW_TILES = (1, 16, 32)  # a row count for each size of tile


def passes(runner: Runner, context: Context, plan: Plan) -> list[Callable[[], object]]:
    """Between them these launch every variant of every kernel."""
    block = Block(context, Sampling(), [0])

    def cycle(rows: int) -> Callable[[], object]:
        mailbox = Mailbox(max(rows // 16, 1), min(rows, 16), runner.ops.device)
        mailbox.write([block])
        return lambda: runner.run_cycle(mailbox.board, runner.dflash is not None)

    work = [cycle(rows) for rows in ROW_TILES if rows <= 16 * plan.slots]
    work.append(lambda: runner.prefill(Block(context, Sampling(), [0] * 3)))
    work.append(lambda: runner.prefill(Block(Context([0] * 3, slot=context.slot), Sampling(), [0])))
    return [*work, lambda: _page(runner)] if runner.storage.layout.pages_out else work


def captures(runner: Runner, context: Context, plan: Plan, draft_tokens: int | None) -> list[Callable[[], object]]:
    """A cycle of each size that decoding can ask for. The largest come first, and the rest reuse their memory."""
    scored, dflash = runner.storage.layout.scored, runner.dflash
    widest = runner.padded(1 + (MAX_DRAFT_TOKENS if draft_tokens is None else draft_tokens))
    sizes = [
        (sequences, width)
        for sequences in {runner.padded(count + 1) for count in range(plan.slots)}
        for width in {runner.padded(count + 1) for count in range(MAX_DRAFT_TOKENS + 1)}
        if sequences * width <= plan.step_rows and width <= widest
    ]

    def capture(sequences: int, width: int, drafting: bool, probing: bool = False) -> None:
        blocks = [Block(context, Sampling(), [0] * width)] * sequences
        runner.finish(runner.start(blocks, drafting, draft_tokens != 0 or scored, probing))

    cycles: list[Callable[[], object]] = [
        partial(capture, sequences, width, drafting)
        for sequences, width in sorted(sizes, key=lambda size: (-size[0] * size[1], size))
        for drafting in ((True, False) if dflash and width > 1 else (False,))
    ]
    if scored and dflash:
        cycles.append(partial(capture, 1, min(dflash.shape.block, MAX_DRAFT_TOKENS + 1), True, probing=True))
    return cycles


def warm_up(
    runner: Runner,
    plan: Plan,
    draft_tokens: int | None,
    precompile: Callable[[Callable[[], object]], None],
    on_progress: OnProgress,
) -> None:
    context, label = Context(), "kernels (slow only the first time)"
    runner.storage.seat(context, PAGE, PAGE)
    work = passes(runner, context, plan)
    on_progress(Progress("compile", label, 0, None))
    precompile(lambda: [each() for each in work])
    if runner.graphs is not None:
        work += captures(runner, context, plan, draft_tokens)
    for done, each in enumerate(work, 1):
        each()
        runner.wait()
        on_progress(Progress("compile", label, done, len(work)))
    runner.storage.clear(context)
    # torch keeps this block and cuts prefill's temporaries from it, instead of asking the driver for each new size.
    torch.empty(plan.parts["workspace"], dtype=torch.uint8, device=runner.ops.device)


def _page(runner: Runner) -> None:
    storage, ops = runner.storage, runner.ops
    frames = storage.tables[0, ..., :1]
    for to_host in (True, False):
        ops.move_pages(storage.pool, storage.archive.view, 0, 0, torch.full_like(frames, -1), frames, to_host)
    if (sketch := storage.archive.sketch) is not None:
        entries = storage.integers([0])
        ops.sketch_pages(storage.pool, sketch, entries, frames)
        for layer, history in enumerate(storage.histories):
            ops.top_shares(ops.page_mass(history[0], sketch, layer, entries))
