"""The KV cache's tensors, and the commands that fill, copy and swap them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from laguna_core.kv import commands as do
from laguna_core.kv.layout import SLAB_BYTES, Layout, Part
from laguna_core.kv.paging.host import HostStorage
from laguna_core.platform.pinned import PinnedBuffers, integers
from laguna_kernels.layout import Cache, PagedCache, WindowCache
from laguna_kernels.ops import Ops

SLABS_AHEAD = 4  # about what one turn of a conversation adds
COPY_PAGES = 16  # at a time, which bounds the temporary of a gather


def _views(memory: Tensor, parts: Sequence[Part], start: int = 0) -> list[Tensor]:
    """[rows, bytes] as one [rows, ...] for each part, from byte `start` of every row."""
    views = []
    for part in parts:
        piece, start = memory[:, start : start + part.size].view(part.dtype), start + part.size
        views.append(piece[:, : torch.Size(part.shape).numel()].unflatten(1, part.shape))
    return views


class Storage:
    """No tensor here ever moves, so captured graphs stay valid; only tables change.

    `tables[slot, layer, head]` lists a sequence's physical pages, and `held` the logical page that each holds or is
    about to. Where nothing is paged out, all layers and heads share one list.
    """

    def __init__(self, ops: Ops, layout: Layout, arena: Tensor, slots: int, pages: int, host_pages: int) -> None:
        self.ops = ops
        self.layout = layout
        self.host = HostStorage(ops, layout, slots, host_pages)
        self.checkpoint_buffers = PinnedBuffers(layout.checkpoint_bytes, ops.device)
        self.copies: dict[int, tuple[Tensor, ...]] = {}  # a checkpoint, or a swapped slot and its pages
        self._slab_pages, self._slabs = max(SLAB_BYTES // layout.page_bytes, 1), list[Tensor]()
        self.slab_buffers = PinnedBuffers(self._slab_pages * layout.page_bytes, ops.device, ahead=SLABS_AHEAD)
        self.pages = arena[: pages * layout.page_bytes].view(pages, -1)
        (self.pool,) = _views(self.pages, [layout.page])
        self.slots = torch.zeros(slots, layout.slot_bytes, dtype=torch.uint8, device=ops.device)
        *queries, self._window_table, self._tables, self._held = _views(self.slots, layout.slot_parts)
        self.histories, self.questions = queries[: len(queries) // 2], queries[len(queries) // 2 :]
        self.tables, self.held = (each.expand(-1, *layout.page.shape[:2], -1) for each in (self._tables, self._held))
        self._window_order = torch.tensor(layout.window_order, dtype=torch.int64, device=ops.device)
        self._windows = []
        for each in layout.windows:
            (records,) = _views(self.pages, [each.page], each.offset)
            self._windows.append(WindowCache(records, self._window_table[:, each.group, : each.ring], each.size))

        windows = iter(self._windows)
        streamed = self.host.pages if layout.streamed else None
        self.caches: list[Cache] = []
        for index, layer in enumerate(layout.shape.layers):
            if layer.window:
                self.caches.append(next(windows))
            else:
                full = layout.full_layers.index(index)
                history = self.histories[full] if self.histories else None
                self.caches.append(PagedCache(self.pool[:, full], self.tables[:, full], full, history, streamed))
        self.drafter_caches = list(windows)

    def apply(self, command: do.StorageCommand) -> None:
        device = self.ops.device
        match command:
            case do.ClearSlot(slot):
                self.slots[slot].zero_()
            case do.ClearPages(pages):  # attention multiplies what it cannot see by zero, so it must be finite
                self.pages.view(torch.int64).index_fill_(0, integers(pages, device).long(), 0)
            case do.MapPages(slot, first, pages):
                end = first + len(pages)
                self._tables[slot, ..., first:end] = integers(pages, device)
                if self.layout.pages_out:
                    self._held[slot, ..., first:end] = integers(range(first, end), device)
            case do.MapWindowPages(slot, first, pages):
                entries = self._window_order[first : first + len(pages)]
                self._window_table[slot].view(-1).index_copy_(0, entries, integers(pages, device))
            case do.MapHostPages(slot, first, pages):
                self.host.pages.table[slot, first : first + len(pages)] = integers(pages, device)
            case do.CopyPages(sources, targets):
                words, pairs = self.pages.view(torch.int64), integers([*sources, *targets], device).long().view(2, -1)
                for source, target in pairs.split(COPY_PAGES, 1):
                    words[target] = words[source]
            case do.Offload(pages, host):
                for page, kept in self._kept_runs(pages, host):
                    kept.copy_(page, non_blocking=True)
            case do.Reload(pages, host):
                for page, kept in self._kept_runs(pages, host):
                    page.copy_(kept, non_blocking=True)
            case do.SwapOut(slot, pages, window_pages, copy):
                self.copies[copy] = self._swap_out(slot, pages, window_pages)
            case do.SwapIn(slot, pages, window_pages, copy):
                self._swap_in(slot, pages, window_pages, *self.copies[copy])
            case do.SaveWindows(slot, ring, copy):
                self.copies[copy] = (self.checkpoint_buffers.take().copy_(self.windows(slot, ring), non_blocking=True),)
            case do.LoadWindows(slot, ring, copy):
                self._load_windows(slot, ring, self.copies[copy][0].to(device))
            case do.DropCopy(copy):
                self.copies.pop(copy, None)  # a KV file may have been refused before it filled this one

    def windows(self, slot: int, ring: int) -> Tensor:
        """The bytes of a checkpoint: every window, of which `ring` pages are in use, and then the slot's queries."""
        state = torch.zeros(self.layout.checkpoint_bytes, dtype=torch.uint8, device=self.ops.device)
        for window, stored in self._rings(state, ring):
            torch.index_select(window.records, 0, window.table[slot, :ring], out=stored)
        queries = self.layout.query_bytes
        state[len(state) - queries :] = self.slots[slot, :queries]
        return state

    def _load_windows(self, slot: int, ring: int, state: Tensor) -> None:
        for window, stored in self._rings(state, ring):
            window.records[window.table[slot, :ring]] = stored
        queries = self.layout.query_bytes
        self.slots[slot, :queries] = state[len(state) - queries :]

    def _rings(self, state: Tensor, ring: int) -> Iterator[tuple[WindowCache, Tensor]]:
        return zip(self._windows, (view[0, :ring] for view in _views(state[None], self.layout.rings)), strict=True)

    def _kept_runs(self, pages: Sequence[int], host: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Pages beside their places in the prefix cache's host memory, neighbours on both sides taken together."""
        size, pairs = self._slab_pages, enumerate(sorted(zip(host, pages, strict=True)))
        for (slab, *_), group in groupby(pairs, lambda at: (at[1][0] // size, at[1][0] - at[0], at[1][1] - at[0])):
            run = [pair for _, pair in group]
            while len(self._slabs) <= slab:
                self._slabs.append(self.slab_buffers.take().view(size, -1))
            yield self.pages[run[0][1] :][: len(run)], self._slabs[slab][run[0][0] % size :][: len(run)]

    def _runs(self, pages: Sequence[int], copies: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(integers(pages, self.ops.device).long().split(COPY_PAGES), copies.split(COPY_PAGES), strict=True)

    def _swap_out(self, slot: int, pages: Sequence[int], window_pages: Sequence[int]) -> tuple[Tensor, Tensor]:
        """In the copy, the page table counts `pages` from 0."""
        words = self.pages.view(torch.int64)
        copies = torch.empty(len(pages) + len(window_pages), words.shape[1], dtype=torch.int64)
        for physical, copy in self._runs([*pages, *window_pages], copies):
            copy.copy_(words[physical])
        state = self.slots[slot].to("cpu", copy=True)
        table = _views(state[None], self.layout.slot_parts)[-2][..., : len(pages)]
        ranks = torch.zeros(len(words), dtype=torch.int32)
        ranks[list(pages)] = torch.arange(len(pages), dtype=torch.int32)
        table.copy_(ranks[table])
        return state, copies

    def _swap_in(
        self, slot: int, pages: Sequence[int], window_pages: Sequence[int], state: Tensor, copies: Tensor
    ) -> None:
        for physical, copy in self._runs([*pages, *window_pages], copies):
            self.pages.view(torch.int64)[physical] = copy.to(self.ops.device)
        self.slots[slot] = state
        table = self._tables[slot, ..., : len(pages)]
        table.copy_(integers(pages, self.ops.device)[table])
        self.apply(do.MapWindowPages(slot, 0, tuple(window_pages)))
