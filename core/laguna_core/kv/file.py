"""Saves a chat's KV context to a file and restores it, so that the chat goes on with no prefill.

Pages are stored in the order of the text. Which of them were resident is not stored: the next prefill chunk chooses
again from the tokens and the queries alone. A file therefore suits a pool of any size.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from laguna_core.engine import Engine
from laguna_core.errors import MachineError, UsageError
from laguna_core.kv.block_file import BlockReader, write_blocks
from laguna_core.kv.context import Context, Mark
from laguna_core.kv.layout import pages_for
from laguna_core.kv.storage import COPY_FRAMES, Storage
from laguna_core.plan.setup import Setup
from laguna_core.platform.device import current
from laguna_kernels.layout import PAGE

FORMAT = "laguna-kv"
VERSION = "1"  # raise it when the layout of a page record or of a lane changes


@dataclass(frozen=True)
class Restored:
    tokens: int  # in the context
    ids: tuple[int, ...]  # as given to `save_context`
    note: str | None  # why later replies may differ from an unbroken chat's


def save_context(engine: Engine, context: Context, path: Path, ids: Sequence[int] = ()) -> int:
    """Gives the number of tokens saved. `ids` are kept for the caller. Raises OSError."""
    _check_idle(engine)
    if context.slot is None or not context.length:
        raise UsageError("This context holds no KV state. Run a request in it first.")
    storage, pages = engine.runner.storage, pages_for(context.length)
    engine.runner.wait()  # for the marks and the archive
    lane = Mark(
        context.length, context.written, context.queries, storage.lanes[context.slot, : storage.layout.checkpoint_bytes]
    )
    marks = [lane, *context.marks]
    blocks = {"tokens": torch.tensor(context.tokens, dtype=torch.int32), "ids": torch.tensor(ids, dtype=torch.int32)}
    blocks |= {f"rings.{number}": mark.state for number, mark in enumerate(marks)}
    runs = [range(first, min(first + COPY_FRAMES, pages)) for first in range(0, pages, COPY_FRAMES)]
    sizes = {name: block.nbytes for name, block in blocks.items()}
    sizes |= {f"pages.{run.start}": len(run) * storage.layout.page_bytes for run in runs}
    state = {
        "basis": _basis(engine.setup),
        "paging": _paging(engine.setup),
        "pinned": context.pinned,
        "rings": [[mark.position, mark.written, mark.queries.start, mark.queries.stop] for mark in marks],
    }

    def contents() -> Iterator[list[Tensor]]:
        yield from ([block] for block in blocks.values())
        yield from (_gather(storage, context, run) for run in runs)

    write_blocks(path, {"format": FORMAT, "version": VERSION, "state": json.dumps(state)}, sizes, contents())
    return context.length


def restore_context(engine: Engine, context: Context, path: Path) -> Restored:
    """Replaces what `context` holds. Raises UsageError for a stale or damaged file, of which nothing is then kept."""
    _check_idle(engine)
    try:
        with path.open("rb") as file, current(engine.runner.ops.device):
            reader = BlockReader(file)
            if (reader.metadata.get("format"), reader.metadata.get("version")) != (FORMAT, VERSION):
                raise UsageError("The saved KV state comes from another version of laguna.")
            state = json.loads(reader.metadata["state"])
            tokens, ids = (_integers(reader.read(name)) for name in ("tokens", "ids"))
            note = _compare(engine.setup, state, len(tokens))
            engine.close_context(context)
            try:
                _fill(engine, context, reader, state, tokens)
            except BaseException:
                engine.close_context(context)
                raise
    except (OSError, MachineError) as error:
        raise UsageError(f"The saved KV state cannot be loaded: {str(error).rstrip('.')}.") from None
    except (ValueError, KeyError) as error:
        raise UsageError(f"The saved KV state is damaged: {error}.") from None
    return Restored(len(tokens), tuple(ids), note)


def _check_idle(engine: Engine) -> None:
    if engine.setup.plan.ranks > 1:
        raise UsageError("A KV state cannot be saved or restored under --tp, where each rank holds its own heads.")
    if engine.busy:
        raise UsageError("A KV state can be saved or restored only while no request runs. Wait for them to finish.")


def _integers(block: Tensor) -> list[int]:
    return block.view(torch.int32).tolist() if len(block) else []


def _basis(setup: Setup) -> dict[str, str | int]:
    """What the stored bytes depend on."""
    plan = setup.plan
    return {
        "the model": setup.identity,
        "the DFlash drafter": setup.drafter_identity or "none",
        "the back end": setup.backend,
        "--dtype": plan.dtype,
        "--weights": plan.weights,
        "--kv-bits": plan.kv_bits,
    }


def _paging(setup: Setup) -> dict[str, Any]:
    return {"pool": setup.plan.kv_pool_tokens, "policy": setup.plan.kv_policy}


def _compare(setup: Setup, state: dict[str, Any], length: int) -> str | None:
    """Refuses a state that does not suit this engine, and gives a note for one that suits it only nearly."""
    then, now = state["paging"], _paging(setup)
    pairs = {name: (state["basis"][name], value) for name, value in _basis(setup).items()}
    if length > then["pool"] and then["policy"] != "exact":  # it has that policy's approximation in it
        pairs["--kv-policy"] = then["policy"], now["policy"]
    if changes := [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]:
        raise UsageError(f"The saved KV state is stale: {'; '.join(changes)}.")
    if length >= setup.plan.max_context:
        raise UsageError(f"The saved KV state has {length:,} tokens, and --max-context is {setup.plan.max_context:,}.")
    if then["pool"] == now["pool"] or length <= min(then["pool"], now["pool"]):
        return None
    return (
        f"The KV pool was {then['pool']:,} tokens and is now {now['pool']:,}, so replies may differ from those of an "
        f"unbroken chat. --kv-pool {then['pool']} keeps them the same."
    )


def _slots(storage: Storage, context: Context, pages: range) -> tuple[Tensor, Tensor, Tensor]:
    """Indexes the pool as [pages, layers, kv heads, record], for pages that the archive does not have yet."""
    frames = storage.tables[context.slot, ..., pages.start - context.dropped : pages.stop - context.dropped]
    layers, heads = (torch.arange(size, device=frames.device) for size in frames.shape[:2])
    return frames.permute(2, 0, 1).long(), layers[:, None], heads


def _gather(storage: Storage, context: Context, pages: range) -> list[Tensor]:
    archived = range(pages.start, min(pages.stop, context.archived))
    parts = [storage.archive.view.records[context.entries[page]] for page in archived]
    if rest := pages[len(archived) :]:
        parts.append(storage.pool[_slots(storage, context, rest)])
    return parts


def _fill(engine: Engine, context: Context, reader: BlockReader, state: dict[str, Any], tokens: list[int]) -> None:
    """Pages pass through the pool as a prefill's would, which archives and sketches them in the same way."""
    storage, pager = engine.runner.storage, engine.pager
    frame = storage.layout.page
    engine.scheduler.adopt(context, len(tokens))
    context.pinned = min(state["pinned"], max(storage.layout.pool_pages // 2, 1))
    for block in reader.stream(reader.names("pages.")):
        records = block.to(storage.ops.device).view(frame.dtype).view(-1, *frame.shape)
        for some in records.split(max(storage.layout.pool_pages // 4, 1)):
            first = context.length // PAGE
            end = min((first + len(some)) * PAGE, len(tokens))
            if pager.overflows(end):
                pager.open(context, end)
            storage.pool[_slots(storage, context, range(first, first + len(some)))] = some
            context.tokens += tokens[context.length : end]
    pager.retreat(context)

    for number, block in enumerate(reader.stream(reader.names("rings."))):
        position, written, start, stop = state["rings"][number]
        # Query histories follow the rings, and exist only where pages are scored: one side may lack them.
        size, shared = storage.layout.checkpoint_bytes, min(len(block), storage.layout.checkpoint_bytes)
        queries = range(start if shared == size else stop, stop)
        rings = storage.mark_buffers.take() if number else storage.lanes[context.slot, :size]
        engine.runner.wait()  # a queued copy may still be writing to a buffer that is used again
        rings[:shared], rings[shared:] = block[:shared], 0
        if number:
            context.marks.append(Mark(position, written, queries, rings))
        else:
            context.written, context.queries = written, queries
