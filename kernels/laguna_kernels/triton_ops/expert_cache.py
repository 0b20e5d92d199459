"""Moving experts between the host and the device. A few programs keep the link full, each with a part of every copy."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels import layout
from laguna_kernels.layout import ExpertMemory, ExpertTable, Routing, power_of_two
from laguna_kernels.triton_ops.launch import Launcher, await_inputs

UNIT_WORDS = tl.constexpr(layout.OFFSET_UNIT // 4)
STEP = tl.constexpr(4096)  # words that a program has in flight
NEVER = tl.constexpr(2**31 - 1)


class Table(NamedTuple):
    offsets: tl.tensor
    places: tl.tensor
    homes: tl.tensor
    stamps: tl.tensor
    state: tl.tensor
    counts: tl.tensor
    span: tl.tensor


@triton.jit
def _copy(row: tl.tensor, start: tl.tensor, size: tl.tensor, source: tl.tensor, target: tl.tensor) -> None:
    reading, writing = row + (start + source) * UNIT_WORDS, row + (start + target) * UNIT_WORDS
    words = size.to(tl.int32) * UNIT_WORDS
    for first in range(tl.program_id(0) * STEP, words, tl.num_programs(0) * STEP):
        word = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        tl.store(writing + word, tl.load(reading + word, word < words), word < words)


@triton.jit(do_not_specialize=["pairs"])
def _fetch(
    row: tl.tensor, routed: tl.tensor, pairs: int, table: Table,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Every program makes the same choices from the same table, and the last to finish writes them down."""
    expert = tl.arange(0, PADDED)
    exists = expert < EXPERTS
    places, clock = tl.load(table.places + expert, exists, 0), tl.load(table.state)
    offsets, homes = tl.load(table.offsets + expert, exists, 0), tl.load(table.homes + expert, exists, 0)
    stamps, start, size = tl.load(table.stamps + expert, exists, 0), tl.load(table.span), tl.load(table.span + 1)
    complete = tl.min(places) >= 0
    await_inputs(OVERLAP)
    if tl.program_id(0) == 0:
        tl.store(table.state, clock + 1)
    if complete:
        return
    needed = tl.zeros((PADDED,), tl.int32)
    for first in range(0, pairs, 32):
        pair = first + tl.arange(0, 32)
        needed |= tl.max((tl.load(routed + pair, pair < pairs, -1)[None, :] == expert[:, None]).to(tl.int32), 1)
    missing, idle = (needed != 0) & (places < 0), (needed == 0) & (places >= 0) & (homes != 0)
    misses = tl.sum(missing.to(tl.int32))
    if tl.program_id(0) == 0:
        tl.atomic_add(table.counts, tl.sum(needed).to(tl.int64), sem="relaxed")
        tl.atomic_add(table.counts + 1, misses.to(tl.int64), sem="relaxed")
        tl.atomic_add(table.counts + 2, misses * size, sem="relaxed")
    if misses == 0:
        return
    for _ in range(tl.minimum(misses, tl.sum(idle.to(tl.int32)))):
        arriving = expert == tl.min(tl.where(missing, expert, PADDED))
        oldest = idle & (stamps == tl.min(tl.where(idle, stamps, NEVER)))
        leaving = expert == tl.min(tl.where(oldest, expert, PADDED))
        target, place = tl.sum(tl.where(leaving, offsets, 0)), tl.sum(tl.where(leaving, places, 0))
        _copy(row, start, size, tl.sum(tl.where(arriving, homes, 0)), target)
        offsets = tl.where(arriving, target, tl.where(leaving, homes, offsets))
        places = tl.where(arriving, place, tl.where(leaving, -1, places))
        missing, idle = missing & ~arriving, idle & ~leaving
    tl.debug_barrier()
    if tl.atomic_add(table.state + 1, 1) == tl.num_programs(0) - 1:
        tl.store(table.state + 1, 0)
        tl.store(table.offsets + expert, offsets, exists)
        tl.store(table.places + expert, places, exists)


@triton.jit
def _move_experts(
    row: tl.tensor,
    spans: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    EXPERTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    layer = tl.program_id(1)
    start, size = tl.load(spans + 2 * layer), tl.load(spans + 2 * layer + 1)
    for index in range(layer * EXPERTS, (layer + 1) * EXPERTS):
        source, target = tl.load(sources + index), tl.load(targets + index)
        if source != target:
            _copy(row, start, size, source, target)


class ExpertCacheOps(Launcher):
    def fetch_experts(self, routing: Routing, table: ExpertTable) -> None:
        tensors, count = Table(*(getattr(table, name) for name in Table._fields)), len(table.places)
        self.launch(
            _fetch, (self._programs,), table.memory.first_row.view(torch.int32), routing.experts,
            routing.experts.numel(), tensors, count, power_of_two(count), num_warps=4,
        )  # fmt: skip

    def move_experts(self, memory: ExpertMemory, spans: Tensor, sources: Tensor, targets: Tensor) -> None:
        self.launch(
            _move_experts, (self._programs, len(spans)), memory.first_row.view(torch.int32), spans, sources, targets,
            sources.shape[1], num_warps=4, overlap=False,
        )  # fmt: skip

    @property
    def _programs(self) -> int:
        return 2 if self.card.interpreted else 25  # an expert of XS is 99 or 195 steps
