"""The KV cache's tensors, and the commands that fill, copy and swap them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from laguna_core.kv import commands as do
from laguna_core.kv.layout import Layout, Part
from laguna_core.kv.paging.host import HostStorage
from laguna_core.platform.pinned import PinnedBuffers, integers
from laguna_kernels.layout import Cache, PagedCache, WindowCache
from laguna_kernels.ops import Ops

COPY_PAGES = 16  # at a time, which bounds the temporary of a gather


class Storage:
    """No tensor here ever moves, so captured graphs stay valid; paging rewrites `tables`.

    `tables[slot, layer, head]` lists a sequence's physical pages, and `held` the logical page that each holds or is
    about to.
    """

    def __init__(self, ops: Ops, layout: Layout, slots: int, pages: int, host_pages: int) -> None:
        self.ops = ops
        self.layout = layout
        self.host = HostStorage(ops, layout, slots, host_pages)
        self.checkpoint_buffers = PinnedBuffers(layout.checkpoint_bytes, ops.device)
        self.copies: dict[int, tuple[Tensor, ...]] = {}  # a checkpoint, or a swapped slot and its pages
        memory = torch.empty(pages * layout.page_bytes, dtype=torch.uint8, device=ops.device)
        self.pool = memory.view(layout.page.dtype).view(pages, *layout.page.shape)
        self.slots = memory[: slots * layout.slot_bytes].view(slots, -1)

        views = self._split(self.slots)
        windows = [WindowCache(view, window) for view, (window, _) in zip(views, layout.windows, strict=False)]
        queries, (self.tables, self.held) = views[len(windows) : -2], views[-2:]
        self.histories, self.questions = queries[: len(queries) // 2], queries[len(queries) // 2 :]
        streamed = self.host.pages if layout.pages_out and layout.policy == "exact" else None
        self.caches: list[Cache] = []
        for index, layer in enumerate(layout.shape.layers):
            if layer.window:
                self.caches.append(windows.pop(0))
            else:
                full = layout.full_layers.index(index)
                history = self.histories[full] if self.histories else None
                self.caches.append(PagedCache(self.pool[:, full], self.tables[:, full], full, history, streamed))
        self.drafter_caches = windows

    def apply(self, command: do.StorageCommand) -> None:
        device = self.ops.device
        match command:
            case do.ClearSlot(slot):
                self.slots[slot].zero_()
            case do.MapPages(slot, first, pages):
                physical, end = integers(pages, device), first + len(pages)
                self.pool.index_fill_(0, physical.long(), 0)  # attention multiplies what it cannot see by zero
                self.tables[slot, ..., first:end] = physical
                self.held[slot, ..., first:end] = integers(range(first, end), device)
            case do.MapHostPages(slot, first, pages):
                self.host.pages.table[slot, first : first + len(pages)] = integers(pages, device)
            case do.SwapOut(slot, pages, copy):
                self.copies[copy] = self._swap_out(slot, pages)
            case do.SwapIn(slot, pages, copy):
                self._swap_in(slot, pages, *self.copies[copy])
            case do.SaveWindows(slot, copy):
                self.copies[copy] = (self.checkpoint_buffers.take().copy_(self.windows(slot), non_blocking=True),)
            case do.LoadWindows(slot, copy):
                self.windows(slot).copy_(self.copies[copy][0])
            case do.DropCopy(copy):
                self.copies.pop(copy, None)  # a KV file may have been refused before it filled this one

    def windows(self, slot: int) -> Tensor:
        """The bytes of a checkpoint: the window layers, then the latest queries and the question's."""
        return self.slots[slot, : self.layout.checkpoint_bytes]

    def _split(self, slots: Tensor) -> list[Tensor]:
        """Views of [slots, bytes] as each window, each query history, each question, the tables and the held pages."""
        layout = self.layout
        parts: list[Part] = [*layout.rings, *layout.histories, *layout.questions, layout.table, layout.table]
        pieces = slots.split([part.size for part in parts], 1)
        return [
            piece.view(part.dtype)[:, : torch.Size(part.shape).numel()].unflatten(1, part.shape)
            for piece, part in zip(pieces, parts, strict=True)
        ]

    def _runs(self, pages: Sequence[int], copies: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(integers(pages, self.ops.device).long().split(COPY_PAGES), copies.split(COPY_PAGES), strict=True)

    def _swap_out(self, slot: int, pages: Sequence[int]) -> tuple[Tensor, Tensor]:
        """In the copy, the page table counts `pages` from 0."""
        copies = torch.empty(len(pages), *self.pool.shape[1:], dtype=self.pool.dtype)
        for physical, copy in self._runs(pages, copies):
            copy.copy_(self.pool[physical])
        state = self.slots[slot].to("cpu", copy=True)
        table = self._split(state[None])[-2][..., : len(pages)]
        ranks = torch.zeros(len(self.pool), dtype=torch.int32)
        ranks[list(pages)] = torch.arange(len(pages), dtype=torch.int32)
        table.copy_(ranks[table])
        return state, copies

    def _swap_in(self, slot: int, pages: Sequence[int], state: Tensor, copies: Tensor) -> None:
        for physical, copy in self._runs(pages, copies):
            self.pool[physical] = copy.to(self.ops.device)
        self.slots[slot] = state
        table = self.tables[slot, ..., : len(pages)]
        table.copy_(integers(pages, self.ops.device)[table])
