"""Streams the absent experts through a buffer during one prefill chunk, each layer's beside the work before it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from laguna_core.platform.device import SideStream
from laguna_kernels.layout import OFFSET_UNIT, ExpertTable
from laguna_kernels.ops import Ops


class Stream:
    """Layers use the two ends of the buffer in turn. An expert that does not fit is read from the host."""

    def __init__(
        self, ops: Ops, tables: Sequence[ExpertTable], spans: Tensor, sizes: Sequence[int], absent: int,
        first: int, size: int,
    ) -> None:  # fmt: skip
        """The buffer has `size` bytes from the offset `first`. `sizes` are the bytes of an expert in each layer."""
        self._ops, self._tables, self._spans, self._size = ops, tables, spans, size
        self._used = [min(absent, size // each) * each for each in sizes]
        self._side = SideStream(ops.device)
        self._arrivals: list[Callable[[], object]] = []

        starts, each = spans[:, :1], spans[:, 1:]
        used = (size // OFFSET_UNIT // each).clamp_(max=absent) * each
        lacking = torch.stack([table.places for table in tables]) < 0
        within = (lacking.cumsum(1) - 1) * each
        odd = torch.arange(len(tables), device=ops.device)[:, None] % 2
        streamed = first + odd * (size // OFFSET_UNIT - used) + within - starts
        self._sources = torch.stack([table.offsets for table in tables])
        self._offsets = torch.where(lacking & (within < used), streamed, self._sources)
        self._advance(done=-1)

    @contextmanager
    def layer(self, index: int) -> Iterator[ExpertTable]:
        self._arrivals[index]()
        yield replace(self._tables[index], sources=self._offsets[index])
        self._advance(done=index)

    def _advance(self, done: int) -> None:
        """Starts each copy that overwrites only the experts of layers up to `done`."""
        while (layer := len(self._arrivals)) < len(self._tables):
            overlaps = layer > 0 and self._used[layer] + self._used[layer - 1] > self._size
            if layer - (1 if overlaps else 2) > done:
                return
            one = slice(layer, layer + 1)
            table = self._tables[layer]
            copies = self._spans[one], self._sources[one], self._offsets[one], table.pinned[None]
            move = partial(self._ops.move_experts, table.memory, *copies)
            self._arrivals.append(self._side.run(move))
