"""The archive: full pages in pinned host memory, which grows with the context, and their sketches on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from laguna_core.kv.commands import Archive
from laguna_core.kv.layout import Layout
from laguna_core.platform.pinned import PinnedBuffers
from laguna_kernels.layout import PAGE, HostPages, Sketch
from laguna_kernels.ops import Ops


class ArchiveStorage:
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
                means=torch.zeros(layers, pages, heads, dim, dtype=ops.dtype, device=ops.device),
                sizes=torch.zeros(layers, pages, heads, PAGE, dtype=ops.dtype, device=ops.device),
                codes=torch.empty(layers, pages, heads, PAGE, dim // 4, dtype=torch.uint8, device=ops.device),
            )

    def write(self, command: Archive, pool: Tensor, physical: Tensor) -> None:
        """Copies and sketches the pages that are at `physical` [layers, kv heads, pages]."""
        self.allocate(command.pages)
        end = command.first + len(command.pages)
        logical = torch.arange(command.first, end, dtype=torch.int32, device=pool.device).expand_as(physical)
        self._ops.move_pages(pool, self.pages, command.slot, 0, logical, physical, to_host=True)
        if self.sketch is not None:
            self._ops.sketch_pages(pool, self.sketch, self.pages.table[command.slot, command.first : end], physical)

    def bytes_of(self, number: int) -> Tensor:
        return self.pages.records[number].flatten().view(torch.uint8)

    def allocate(self, numbers: Sequence[int]) -> None:
        """Backs pages with host memory, a slab at a time."""
        size = self._layout.slab_pages
        page = self._layout.page
        slab_starts = {number // size * size for number in numbers}
        for first in sorted(slab_starts - self.pages.records.keys()):
            count = min(size, len(self.pages.addresses) - first)
            slab = self._slabs.take().view(page.dtype).view(-1, *page.shape)[:count]
            self.pages.records.update(enumerate(slab, first))
            offsets = torch.arange(count, device=self._ops.device) * page.size
            self.pages.addresses[first : first + count] = offsets + slab.data_ptr()
