"""Which experts are on the device.

A *row* holds one expert of every layer. Rows fill the arena from its end and KV pages from its start, so the pages in
use decide how many rows there are. Every row is always full. A host row has the same layout, and holds the experts that
the row of its number was loaded with. The hottest are loaded into the first rows, which are the last to get a host
copy; an expert without one never leaves.

A pass reads an expert wherever its offset points, host memory included, so nothing here can change a sum.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from laguna_core.errors import ModelError
from laguna_core.model.experts.hot_set import HotSet
from laguna_core.model.experts.stream import Stream
from laguna_core.plan.experts import ExpertPlan
from laguna_core.platform.pinned import host_bytes, registered_bytes
from laguna_kernels.layout import OFFSET_UNIT, ExpertMemory, ExpertTable, Mlp, Routing, Weight
from laguna_kernels.ops import Ops

STREAM_FROM = 512  # rows of a chunk; a shorter one reads just the experts that it is routed to, straight from the host
PINNED_AHEAD = 4  # rows
LEAST_GROWTH = 2  # rows, so that sequences which come and go do not move the same experts back and forth


class ExpertCache:
    def __init__(self, ops: Ops, plan: ExpertPlan, identity: str | None) -> None:
        """The hot set is remembered under `identity`."""
        self.hot_set = HotSet(identity, len(plan.sizes), plan.count)
        uses = self.hot_set.earlier
        self.ops = ops
        self.plan = plan
        self.capacity = plan.capacity(0)
        self.arena = torch.empty(plan.arena_bytes, dtype=torch.uint8, device=ops.device)
        self.memory = ExpertMemory(self._row(0), [self.arena])
        self.weights: dict[int, Mlp] = {}  # by layer, those of the first row
        self._pages = 0
        self._starts = [0, *accumulate(plan.sizes)]
        self._order = uses.argsort(dim=1, descending=True, stable=True)
        self._ranks = self._order.argsort(dim=1)
        self._host_rows: dict[int, Tensor] = {}
        self._pinning: deque[Future[Tensor]] = deque()
        self._pinner = ThreadPoolExecutor(4, "laguna-pin")
        self._stream: Stream | None = None

        def on_device(values: Tensor) -> Tensor:
            return values.to(ops.device)

        self.places = on_device(torch.where(self._ranks < self.capacity, self._ranks, -1).int())
        self.stamps = on_device(-1 - self._ranks.int())
        self.homes = torch.zeros_like(self.places, dtype=torch.int64)
        self.offsets = torch.zeros_like(self.homes)
        self.uses = torch.zeros_like(self.places)
        self._state = on_device(torch.zeros(len(uses), 4, dtype=torch.int32))
        self._spans = on_device(torch.tensor([*zip(self._starts, plan.sizes, strict=False)]) // OFFSET_UNIT)
        self._counts = on_device(torch.zeros(3, dtype=torch.int64))
        self.counts = host_bytes(self._counts.nbytes, ops.device).view(torch.int64).zero_()  # see `ExpertTable`
        self._tables = [
            ExpertTable(
                self.offsets[layer], self.places[layer], self.homes[layer], self.stamps[layer], self.uses[layer],
                self._state[layer], self._spans[layer], self._counts, self.memory,
            )
            for layer in range(len(uses))
        ]  # fmt: skip
        self._pin(plan.count - self.capacity)

    @property
    def absent(self) -> int:
        return self.plan.count - self.capacity

    @property
    def fixed(self) -> int:
        """Those that have no host copy, and so cannot leave."""
        return self.plan.count - len(self._host_rows)

    def load(self, layer: int, first: int, packed: Mlp) -> None:
        """Puts some of a layer's experts in their rows."""
        while len(self._host_rows) < self.absent:
            self._take_host_row()
        tensors = [each for weight in (packed.gate_up, packed.down) for each in (weight.data, weight.scales)]
        parts = [each.flatten(1).view(torch.uint8) for each in tensors if each is not None]
        start, experts = self._starts[layer], torch.cat(parts, 1)
        if experts.shape[1] > self.plan.sizes[layer]:
            raise ModelError("Experts whose scales are not bfloat16 cannot leave the GPU. Use a card that holds them.")
        for expert, rank in zip(experts, self._ranks[layer, first:].tolist(), strict=False):
            row = self._row(rank) if rank < self.capacity else self._host_rows[rank]
            row[start : start + len(expert)].copy_(expert, non_blocking=True)
        pieces = iter(self._row(0)[start : start + experts.shape[1]].split([part.shape[1] for part in parts]))

        def placed(weight: Weight) -> Weight:
            data, scales = (
                None if each is None else next(pieces).view(each.dtype).view(1, *each.shape[1:])
                for each in (weight.data, weight.scales)
            )
            assert data is not None
            return replace(weight, data=data, scales=scales)

        self.weights[layer] = Mlp(placed(packed.gate_up), placed(packed.down))

    def make_room(self, pages: int) -> None:
        """Leaves the arena's first pages to the KV cache, and takes the rest."""
        self._pages, capacity = pages, self.plan.capacity(pages)
        if capacity < self.capacity or capacity >= min(self.capacity + LEAST_GROWTH, self.plan.capacity(0)):
            self.resize(capacity)

    def resize(self, capacity: int) -> None:
        """The coldest experts leave, or the hottest return. It does not wait for the device."""
        self._copy_to_host(self.plan.count - capacity)
        present, rows = self.places >= 0, torch.arange(self.plan.count, device=self.ops.device)
        keys = self.stamps + (present.long() << 33) + ((self.homes == 0).long() << 34)
        kept = keys.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < capacity
        staying = kept & present & (self.places < capacity)
        taken = torch.zeros_like(self.places).scatter_add_(1, self.places.long().clamp_(min=0), staying.int())
        vacant = (taken + (rows >= capacity)).argsort(dim=1, stable=True)
        arriving = kept & ~staying
        places = torch.where(arriving, vacant.gather(1, (arriving.cumsum(1) - 1).clamp_(min=0)), self.places)
        before = self._offsets()
        self.places.copy_(torch.where(kept, places, -1))
        self.offsets.copy_(self._offsets())
        self.ops.move_experts(self.memory, self._spans, before, torch.where(arriving, self.offsets, before))
        self.capacity = capacity

    def pin_ahead(self) -> None:
        """Starts on the host rows that the next pages would need, behind whatever runs meanwhile."""
        self._pin(min(self.plan.host_rows_for(self.absent + 1) + PINNED_AHEAD, self.plan.on_host))

    @contextmanager
    def prefilling(self, rows: int, last: bool) -> Iterator[bool]:
        """A long chunk needs nearly every expert, so the absent ones stream through a few borrowed rows.

        Gives whether they do.
        """
        whole = self.plan.capacity(self._pages)
        if rows >= STREAM_FROM and whole < self.plan.count:
            self._copy_to_host(self.plan.count - whole)
            borrowed = self.plan.streaming_rows(whole, whole - self.fixed)
            if self.capacity != whole - borrowed:
                self.resize(whole - borrowed)
            first, size = self._row_offset(whole - 1), borrowed * self.plan.row_bytes
            self._stream = Stream(self.ops, self._tables, self._spans, self.plan.sizes, self.absent, first, size)
        try:
            yield self._stream is not None
        finally:
            self._stream = None
        if last and self.capacity < whole - LEAST_GROWTH:
            self.resize(whole)

    def multiply(self, layer: int, x: Tensor, routing: Routing, shared: Mlp, prefill: bool) -> Tensor:
        """`Ops.experts`, for one of the layers that have experts. A cycle first fetches those that it lacks."""
        table, routed = self._tables[layer], self.weights[layer]
        if self._stream is not None:
            with self._stream.layer(layer) as streamed:
                return self.ops.experts(x, routing, routed, shared, prefill, streamed)
        if not prefill:
            self.ops.fetch_experts(routing, table)
        return self.ops.experts(x, routing, routed, shared, prefill, table)

    def publish_counts(self) -> None:
        self.counts.copy_(self._counts, non_blocking=True)

    def _copy_to_host(self, absent: int) -> None:
        """Waits for the host rows that so many absent experts need, and also takes any others that are ready."""
        if absent:
            self._pin(min(self.plan.host_rows_for(3 * absent) + PINNED_AHEAD, self.plan.on_host))
        needed = min(self.plan.host_rows_for(absent), self.plan.on_host)
        while len(self._host_rows) < needed or (absent and self._pinning and _succeeded(self._pinning[0])):
            rank = self._take_host_row()
            self._host_rows[rank].copy_(self._row(rank), non_blocking=True)

    def _pin(self, rows: int) -> None:
        for _ in range(rows - len(self._host_rows) - len(self._pinning)):
            self._pinning.append(self._pinner.submit(registered_bytes, self.plan.row_bytes, self.ops.device))

    def _take_host_row(self) -> int:
        rank = self.fixed - 1
        row = self._host_rows[rank] = self._pinning.popleft().result()
        self.memory.buffers.append(row)
        experts = self._order[:, rank, None].to(self.ops.device, non_blocking=True)
        self.homes.scatter_(1, experts, (row.data_ptr() - self.memory.first_row.data_ptr()) // OFFSET_UNIT)
        return rank

    def _offsets(self) -> Tensor:
        return torch.where(self.places >= 0, self.places.long() * self._row_offset(1), self.homes)

    def _row_offset(self, row: int) -> int:
        return -row * self.plan.row_bytes // OFFSET_UNIT

    def _row(self, row: int) -> Tensor:
        end = len(self.arena) - row * self.plan.row_bytes
        return self.arena[end - self.plan.row_bytes : end]


def _succeeded(future: Future[Tensor]) -> bool:
    return future.done() and future.exception() is None
