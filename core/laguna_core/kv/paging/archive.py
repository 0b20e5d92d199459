"""The archive: full pages in pinned host memory, which grows with the context, and their sketches on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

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
        self.sketches = [self._new_sketch(pages) for _ in layout.full_layers if layout.scored]

    def _new_sketch(self, pages: int) -> Sketch:
        ops = self._ops
        heads = self._layout.shape.kv_heads
        dim = self._layout.shape.head_dim
        return Sketch(
            means=torch.zeros(pages, heads, dim, dtype=ops.dtype, device=ops.device),
            sizes=torch.zeros(pages, heads, PAGE, dtype=ops.dtype, device=ops.device),
            codes=torch.empty(pages, heads, PAGE, dim // 4, dtype=torch.uint8, device=ops.device),
        )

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
