"""The KV storage's memory: rings, pool and tables, and what reserves, commits and frees them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from laguna_core.kv.allocator import Allocator
from laguna_core.kv.context import Context, Snapshot
from laguna_core.kv.layout import Layout, Part, pages_for
from laguna_core.kv.paging.host import HostArchive
from laguna_core.platform.pinned import PinnedBuffers
from laguna_kernels.layout import Cache, PagedCache, WindowCache
from laguna_kernels.ops import Ops

COPY_FRAMES = 16  # at a time, which bounds the temporary of a gather


class Storage:
    """No tensor here ever moves, so captured graphs stay valid; paging rewrites `tables`.

    `tables[lane, layer, head]` lists a sequence's frames, and `held` the page that each holds or is about to.
    """

    def __init__(self, ops: Ops, layout: Layout, lanes: int, frames: int, entries: int) -> None:
        self.ops = ops
        self.layout = layout
        self.space = Allocator(layout, lanes, frames, entries)
        self.archive = HostArchive(ops, layout, lanes, entries)
        self.mark_buffers = PinnedBuffers(layout.checkpoint_bytes, ops.device)
        memory = torch.empty(frames * layout.page_bytes, dtype=torch.uint8, device=ops.device)
        self.pool = memory.view(layout.page.dtype).view(frames, *layout.page.shape)
        self.lanes = memory[: lanes * layout.slot_bytes].view(lanes, -1)

        views = self.split_lanes(self.lanes)
        rings = [WindowCache(view, window) for view, (window, _) in zip(views, layout.windows, strict=False)]
        queries, (self.tables, self.held) = views[len(rings) : -2], views[-2:]
        self.histories, self.questions = queries[: len(queries) // 2], queries[len(queries) // 2 :]
        streamed = self.archive.view if layout.pages_out and layout.policy == "exact" else None
        self.caches: list[Cache] = []
        for index, layer in enumerate(layout.shape.layers):
            if layer.window:
                self.caches.append(rings.pop(0))
            else:
                full = layout.full_layers.index(index)
                history = self.histories[full] if self.histories else None
                self.caches.append(PagedCache(self.pool[:, full], self.tables[:, full], full, history, streamed))
        self.drafter_rings = rings

    def split_lanes(self, lanes: Tensor) -> list[Tensor]:
        """Views of [lanes, bytes] as each ring, each query history, each question, the tables and the held pages."""
        layout = self.layout
        parts: list[Part] = [*layout.rings, *layout.histories, *layout.questions, layout.table, layout.table]
        pieces = lanes.split([part.size for part in parts], 1)
        return [
            piece.view(part.dtype)[:, : torch.Size(part.shape).numel()].unflatten(1, part.shape)
            for piece, part in zip(pieces, parts, strict=True)
        ]

    def frames_for(self, positions: int) -> int:
        """A sequence that fills its pool also takes the spare frame."""
        pages = pages_for(positions)
        return pages if pages < self.layout.pool_pages else self.layout.table_length

    def seat(self, context: Context, positions: int, final: int) -> bool:
        """Gives a context a lane, frames for `positions`, and archive entries for `final`; or changes nothing."""
        if self._lacking_entries(context, final) > len(self.space.free_entries):
            return False
        if context.slot is None:
            stored = len(context.snapshot.frames) if context.snapshot else 0
            context.slot = self.space.take_lane(max(self.frames_for(positions), stored))
            if context.slot is None:
                return False
            self._fill_lane(context, context.slot)
            self.archive.enrol(context)
        return self.reserve(context, positions) and self.reserve_entries(context, final)

    def reserve_entries(self, context: Context, positions: int) -> bool:
        """Makes room to page a seated context up to `positions`, if the archive has entries for it."""
        first, count = len(context.entries), self._lacking_entries(context, positions)
        if count > len(self.space.free_entries):
            return False
        if count:
            context.entries += self.space.take_entries(count)
            self.archive.enrol(context, first)
        return True

    def reserve(self, context: Context, positions: int) -> bool:
        """Makes room to write up to `positions`, if there are frames for it."""
        first, end = len(context.frames), self.frames_for(positions)
        if end <= first:
            return True
        if end - first > len(self.space.free_frames):
            return False
        context.frames += self.space.take_frames(end - first)
        frames = self.integers(context.frames[first:])
        self.pool.index_fill_(0, frames.long(), 0)  # attention multiplies unseen slots by zero, so they must be finite
        self.tables[context.slot, ..., first:end] = frames
        self.held[context.slot, ..., first:end] = self.integers(range(first, end))
        return True

    def commit(self, context: Context, tokens: Sequence[int], written: int) -> None:
        """Keeps the first rows of a pass that wrote `written` rows. The rest are overwritten before they are read."""
        context.written = max(context.written, context.length + written)
        context.extend_queries(context.length + written)
        context.tokens += tokens

    def snapshot_bytes(self, context: Context) -> int:
        return self.layout.slot_bytes + self._used_frames(context) * self.layout.page_bytes

    def snapshot(self, context: Context) -> Snapshot:
        count = self._used_frames(context)
        frames = self.integers(context.frames[:count]).long()
        copies = torch.empty(len(frames), *self.pool.shape[1:], dtype=self.pool.dtype)
        for copy, some in zip(copies.split(COPY_FRAMES), frames.split(COPY_FRAMES), strict=True):
            copy.copy_(self.pool[some])
        lane = self.lanes[context.slot].to("cpu", copy=True)
        table = self.split_lanes(lane[None])[-2][..., :count]
        ranks = torch.zeros(len(self.pool), dtype=torch.int32)
        ranks[frames.cpu()] = torch.arange(len(frames), dtype=torch.int32)
        table.copy_(ranks[table])
        return Snapshot(lane, copies)

    def suspend(self, context: Context) -> None:
        """Moves a context to the host, until `seat` brings it back bit for bit."""
        context.snapshot = self.snapshot(context)
        self._vacate(context)

    def clear(self, context: Context) -> None:
        self._vacate(context)
        self.space.free_entries_of(context.entries)
        vars(context).update(vars(Context()))

    def integers(self, values: Sequence[int]) -> Tensor:
        # A copy from memory that is not pinned can wait for everything that is queued.
        host = torch.tensor(values, dtype=torch.int32, pin_memory=self.ops.device.type != "cpu")
        return host.to(self.ops.device, non_blocking=True)

    def _lacking_entries(self, context: Context, positions: int) -> int:
        pages = pages_for(positions)
        return max(pages - len(context.entries), 0) if pages > self.layout.pool_pages else 0

    def _used_frames(self, context: Context) -> int:
        return self.layout.table_length if context.shuffled else self.frames_for(context.length)

    def _vacate(self, context: Context) -> None:
        if context.slot is not None:
            self.space.free_lane(context.slot)
        self.space.free_frames.update(context.frames)
        context.slot, context.frames = None, []

    def _fill_lane(self, context: Context, lane: int) -> None:
        snapshot, context.snapshot = context.snapshot, None
        if snapshot is None:
            self.lanes[lane].zero_()
            return
        context.frames = self.space.take_frames(len(snapshot.frames))
        frames = self.integers(context.frames)
        for copy, some in zip(snapshot.frames.split(COPY_FRAMES), frames.long().split(COPY_FRAMES), strict=True):
            self.pool[some] = copy.to(self.ops.device)
        self.lanes[lane] = snapshot.slot
        table = self.tables[lane, ..., : len(frames)]
        table.copy_(frames[table])
