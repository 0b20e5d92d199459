"""Sealed pages in pinned host memory, which grows with the context, and their sketches on the device."""

import torch
from torch import Tensor

from laguna_core.kv.context import Context
from laguna_core.kv.layout import Layout
from laguna_core.platform.pinned import PinnedBuffers, registered_bytes
from laguna_kernels.layout import PAGE, HostPages, Sketch
from laguna_kernels.ops import Ops


class HostArchive:
    def __init__(self, ops: Ops, layout: Layout, lanes: int, entries: int) -> None:
        self._ops = ops
        self._layout = layout
        pages = torch.zeros(lanes, layout.max_pages if entries else 0, dtype=torch.int32, device=ops.device)
        self.view = HostPages(pages, torch.zeros(entries, dtype=torch.int64, device=ops.device))
        slab_bytes = min(layout.slab_pages, entries) * layout.page_bytes
        self._slabs = PinnedBuffers(slab_bytes, ops.device, registered_bytes)
        self.sketch: Sketch | None = None
        if layout.scored:
            layers, heads, _ = layout.page.shape
            dim = layout.shape.head_dim
            self.sketch = Sketch(
                torch.zeros(layers, entries, heads, dim, dtype=ops.dtype, device=ops.device),
                torch.zeros(layers, entries, heads, PAGE, dtype=ops.dtype, device=ops.device),
                torch.empty(layers, entries, heads, PAGE, dim // 4, dtype=torch.uint8, device=ops.device),
            )

    @property
    def host_bytes(self) -> int:
        return self._layout.host_bytes(len(self.view.records))

    def enrol(self, context: Context, first: int = 0) -> None:
        """Tells the kernels which entry each page of a seated context has, from page `first` on."""
        if first < len(context.entries):
            entries = torch.tensor(context.entries[first:], dtype=torch.int32)
            self.view.table[context.slot, first : len(context.entries)].copy_(entries, non_blocking=True)

    def spill(self, context: Context, pool: Tensor, table: Tensor, sealed: int) -> None:
        """Copies and sketches the pages up to `sealed` that are not archived yet. They are the newest in `table`."""
        assert context.slot is not None
        first = context.archived
        if first >= sealed:
            return
        self.allocate(context.entries[first:sealed])
        frames = table[..., first - context.dropped : sealed - context.dropped]
        pages = torch.arange(first, sealed, dtype=torch.int32, device=pool.device).expand_as(frames)
        self._ops.move_pages(pool, self.view, context.slot, 0, pages, frames, to_host=True)
        if self.sketch is not None:
            self._ops.sketch_pages(pool, self.sketch, self.view.table[context.slot, first:sealed], frames)
        context.archived = sealed

    def allocate(self, entries: list[int]) -> None:
        """Backs entries with host memory, a slab at a time."""
        size, frame = self._layout.slab_pages, self._layout.page
        for first in sorted({entry // size * size for entry in entries} - self.view.records.keys()):
            count = min(size, len(self.view.addresses) - first)
            slab = self._slabs.take().view(frame.dtype).view(-1, *frame.shape)[:count]
            self.view.records.update(enumerate(slab, first))
            offsets = torch.arange(count, device=self._ops.device) * self._layout.page_bytes
            self.view.addresses[first : first + count] = offsets + slab.data_ptr()
