"""Sealed pages in pinned host memory, which grows with the context, and their sketches on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from laguna_core.kv.context import View
from laguna_core.kv.layout import Layout
from laguna_core.platform.pinned import PinnedBuffers
from laguna_kernels.layout import PAGE, HostPages, Sketch
from laguna_kernels.ops import Ops


class HostStorage:
    def __init__(self, ops: Ops, layout: Layout, slots: int, pages: int) -> None:
        self._ops = ops
        self._layout = layout
        table = torch.zeros(slots, layout.max_pages if pages else 0, dtype=torch.int32, device=ops.device)
        self.pages = HostPages(table, torch.zeros(pages, dtype=torch.int64, device=ops.device))
        self._slabs = PinnedBuffers(min(layout.slab_pages, pages) * layout.page.size, ops.device)
        self.sketch: Sketch | None = None
        if layout.scored:
            layers, heads, _ = layout.page.shape
            dim = layout.shape.head_dim
            self.sketch = Sketch(
                torch.zeros(layers, pages, heads, dim, dtype=ops.dtype, device=ops.device),
                torch.zeros(layers, pages, heads, PAGE, dtype=ops.dtype, device=ops.device),
                torch.empty(layers, pages, heads, PAGE, dim // 4, dtype=torch.uint8, device=ops.device),
            )

    def write(self, view: View, pool: Tensor, physical: Tensor, host_pages: Sequence[int]) -> None:
        """Copies and sketches a context's last sealed pages, which are at `physical` [layers, kv heads, pages]."""
        self.allocate(host_pages)
        first = view.sealed - len(host_pages)
        logical = torch.arange(first, view.sealed, dtype=torch.int32, device=pool.device).expand_as(physical)
        self._ops.move_pages(pool, self.pages, view.slot, 0, logical, physical, to_host=True)
        if self.sketch is not None:
            self._ops.sketch_pages(pool, self.sketch, self.pages.table[view.slot, first : view.sealed], physical)

    def allocate(self, host_pages: Sequence[int]) -> None:
        """Backs pages with host memory, a slab at a time."""
        size, page = self._layout.slab_pages, self._layout.page
        for first in sorted({number // size * size for number in host_pages} - self.pages.records.keys()):
            count = min(size, len(self.pages.addresses) - first)
            slab = self._slabs.take().view(page.dtype).view(-1, *page.shape)[:count]
            self.pages.records.update(enumerate(slab, first))
            offsets = torch.arange(count, device=self._ops.device) * self._layout.page.size
            self.pages.addresses[first : first + count] = offsets + slab.data_ptr()
