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
    """Layers use the two ends of the buffer in turn. An expert that does not fit is read in place, so if any is not
    pinned, the buffer must hold a whole layer's."""

    def __init__(
        self,
        ops: Ops,
        tables: Sequence[ExpertTable],
        sizes: Sequence[int],
        absent: int,
        first: int,
        size: int,
    ) -> None:
        """The buffer has `size` bytes from the offset `first`. `sizes` are the bytes of an expert in each layer."""
        self._ops = ops
        self._tables = tables
        self._size = size
        self._used_bytes = [min(absent, size // each) * each for each in sizes]
        self._side = SideStream(ops.device)
        self._arrivals: list[Callable[[], object]] = []  # for each layer that has been started, a wait for its copy
        self._sources = torch.stack([table.offsets for table in tables])
        self._targets = self._places_in_buffer(absent, first, size // OFFSET_UNIT)
        self._advance(done=-1)

    @contextmanager
    def layer(self, index: int) -> Iterator[ExpertTable]:
        self._arrivals[index]()
        yield replace(self._tables[index], sources=self._targets[index])
        self._advance(done=index)

    def close(self) -> None:
        """Holds later work until every copy is done. A pass that ended early leaves some running."""
        self._arrivals[-1]()

    def _places_in_buffer(self, absent: int, first: int, units: int) -> Tensor:
        """int64 [layers, experts]: the offset at which the pass reads each expert."""
        starts, sizes = torch.stack([table.span for table in self._tables]).split(1, dim=1)
        used = (units // sizes).clamp_(max=absent) * sizes
        lacking = torch.stack([table.places for table in self._tables]) < 0
        within = (lacking.cumsum(1) - 1) * sizes
        at_far_end = torch.arange(len(self._tables), device=self._ops.device)[:, None] % 2
        streamed = first + at_far_end * (units - used) + within - starts
        return torch.where(lacking & (within < used), streamed, self._sources)

    def _advance(self, done: int) -> None:
        """Starts each copy that overwrites only the experts of layers up to `done`."""
        for layer in range(len(self._arrivals), len(self._tables)):
            overlaps_previous = layer > 0 and self._used_bytes[layer] + self._used_bytes[layer - 1] > self._size
            overwritten = layer - 1 if overlaps_previous else layer - 2
            if overwritten > done:
                return
            table = self._tables[layer]
            move = partial(
                self._ops.move_experts,
                table.memory,
                table.span[None],
                self._sources[layer, None],
                self._targets[layer, None],
                table.pinned[None],
            )
            self._arrivals.append(self._side.run(move))
