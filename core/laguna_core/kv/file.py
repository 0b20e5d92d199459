"""The KV file: a context's tokens, checkpoints and pages.

Pages are stored in the order of the text. Which of them were resident is not stored: the next prefill chunk chooses
again from the tokens and the queries alone. A file therefore suits a pool of any size.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from laguna_core.errors import UsageError
from laguna_core.kv.block_file import BlockReader, write_blocks
from laguna_core.kv.context import Checkpoint, Context
from laguna_core.kv.layout import pages_for
from laguna_core.kv.manager import KVManager
from laguna_core.kv.storage import COPY_PAGES, Storage
from laguna_kernels.layout import PAGE

FORMAT = "laguna-kv"
VERSION = "1"  # raise it when the layout of a page or of a checkpoint changes


def write_file(path: Path, storage: Storage, context: Context, state: dict[str, Any], ids: Sequence[int]) -> None:
    """The device must be idle. The first checkpoint in the file is the context as it is now."""
    pages, now = pages_for(context.length), Checkpoint(context.length, context.written, context.queries, -1)
    current = storage.windows(context.view().slot, pages)
    windows = [current, *(storage.copies[each.copy][0] for each in context.checkpoints)]
    blocks = {"tokens": torch.tensor(context.tokens, dtype=torch.int32), "ids": torch.tensor(ids, dtype=torch.int32)}
    blocks |= {f"rings.{number}": block for number, block in enumerate(windows)}
    runs = [range(first, min(first + COPY_PAGES, pages)) for first in range(0, pages, COPY_PAGES)]
    sizes = {name: block.nbytes for name, block in blocks.items()}
    sizes |= {f"pages.{run.start}": len(run) * storage.layout.page.size for run in runs}
    rings = [
        [each.position, each.written, each.queries.start, each.queries.stop] for each in (now, *context.checkpoints)
    ]
    text = json.dumps(state | {"pinned": context.pinned, "rings": rings})

    def contents() -> Iterator[list[Tensor]]:
        yield from ([block] for block in blocks.values())
        yield from (_gather(storage, context, run) for run in runs)

    write_blocks(path, {"format": FORMAT, "version": VERSION, "state": text}, sizes, contents())


class KVFile:
    """Raises ValueError or KeyError when the file is damaged."""

    def __init__(self, source: BinaryIO) -> None:
        self._reader = reader = BlockReader(source)
        if (reader.metadata.get("format"), reader.metadata.get("version")) != (FORMAT, VERSION):
            raise UsageError("The saved KV state comes from another version of laguna.")
        self.state: dict[str, Any] = json.loads(reader.metadata["state"])
        self.tokens, self.ids = (_integers(reader.read(name)) for name in ("tokens", "ids"))

    def fill(self, context: Context, kv: KVManager, storage: Storage, settle: Callable[[], object]) -> None:
        """Fills a context that has room. `settle` runs the manager's commands and waits for the device.

        Pages pass through the pool as a prefill's would, which copies and sketches them in the same way.
        """
        reader, layout = self._reader, kv.layout
        kv.pin(context, self.state["pinned"])
        for block in reader.stream(reader.names("pages.")):
            records = block.to(storage.ops.device).view(layout.page.dtype).view(-1, *layout.page.shape)
            for some in records.split(max(layout.pool_pages // 4, 1)):
                first = context.length // PAGE
                end = min((first + len(some)) * PAGE, len(self.tokens))
                if layout.overflows(end):
                    kv.evict(context, end)
                settle()
                storage.pool[_index(storage, context, range(first, first + len(some)))] = some
                kv.commit(context, self.tokens[context.length : end], 0)
        kv.retreat(context)

        for number, block in enumerate(reader.stream(reader.names("rings."))):
            position, written, start, stop = self.state["rings"][number]
            # Queries follow the windows, and exist only where pages are scored: one side may lack them.
            shared = min(len(block), layout.checkpoint_bytes)
            queries = range(start if shared == layout.checkpoint_bytes else stop, stop)
            settle()  # a queued copy may still be writing to a buffer that is used again
            buffer = storage.checkpoint_buffers.take()
            buffer[:shared], buffer[shared:] = block[:shared], 0
            storage.copies[kv.add_checkpoint(context, position, written, queries)] = (buffer,)
            if not number:
                kv.load_windows(context, context.checkpoints[0])
                kv.set_checkpoints(context, [])
        settle()


def _integers(block: Tensor) -> list[int]:
    return block.view(torch.int32).tolist() if len(block) else []


def _index(storage: Storage, context: Context, pages: range) -> tuple[Tensor, Tensor, Tensor]:
    """Indexes the pool as [pages, layers, kv heads, record], for pages that the host does not have yet."""
    physical = storage.tables[context.slot, ..., pages.start - context.dropped : pages.stop - context.dropped]
    layers, heads = (torch.arange(size, device=physical.device) for size in physical.shape[:2])
    return physical.permute(2, 0, 1).long(), layers[:, None], heads


def _gather(storage: Storage, context: Context, pages: range) -> list[Tensor]:
    on_host = range(pages.start, min(pages.stop, context.on_host))
    parts = [storage.host.pages.records[context.host_pages[page]] for page in on_host]
    if rest := pages[len(on_host) :]:
        parts.append(storage.pool[_index(storage, context, rest)])
    return parts
