"""Moving experts between the host and the device. A few programs keep the link full, each with a part of every copy."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from laguna_kernels import layout
from laguna_kernels.layout import ExpertMemory, ExpertTable, Mailbox, Routing, Traffic, power_of_two
from laguna_kernels.triton_ops.launch import Launcher, await_inputs
from laguna_kernels.triton_ops.mailbox import CHANNELS, ON_CPU, STEP, UNIT_WORDS, ask, copy_staged

COST_MEMORY = tl.constexpr(layout.COST_MEMORY)
EXTRA_ROW = tl.constexpr(layout.EXTRA_ROW)
FUTURE_HITS = tl.constexpr(layout.FUTURE_HITS)
HAND_OFF = tl.constexpr(layout.HAND_OFF)
SCORE_DECAY = tl.constexpr(layout.SCORE_DECAY)
STAGING = tl.constexpr(layout.STAGING)
NOBODY = tl.constexpr(2**31 - 1)


class Table(NamedTuple):
    """Of an `ExpertTable`."""

    offsets: tl.tensor
    sources: tl.tensor
    places: tl.tensor
    homes: tl.tensor
    pinned: tl.tensor
    scores: tl.tensor
    span: tl.tensor


@triton.jit
def _copy(
    row: tl.tensor, mailbox: Mailbox, traffic: Traffic, span: tl.tensor, source: tl.tensor, target: tl.tensor,
    pinned: tl.tensor, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.load(span)
    size = tl.load(span + 1).to(tl.int32)
    writing = row + (start + target) * UNIT_WORDS
    if pinned != 0:
        reading = row + (start + source) * UNIT_WORDS
        words = size * UNIT_WORDS
        for first in range(tl.program_id(0) * STEP, words, tl.num_programs(0) * STEP):
            word = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
            tl.store(writing + word, tl.load(reading + word, word < words), word < words)
    else:
        copy_staged(mailbox, traffic, start + source, writing, size, NATIVE)


@triton.jit
def _rows_of_each(routed: tl.tensor, pairs: int, expert: tl.tensor) -> tl.tensor:
    rows = tl.zeros_like(expert)
    for first in range(0, pairs, 8):
        for pair in tl.static_range(8):
            rows += (tl.load(routed + first + pair, first + pair < pairs, -1) == expert).to(tl.int32)
    return rows


@triton.jit
def _lowest(keys: tl.tensor, among: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(among, keys, NOBODY))


@triton.jit
def _split(
    table: Table, traffic: Traffic, routed: tl.tensor, pairs: int, prefill: int, exact: int,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Decides and writes down where each expert is read. Gives the number of copies, and whether the CPU has work."""
    expert = tl.arange(0, PADDED)
    exists = expert < EXPERTS
    offsets = tl.load(table.offsets + expert, exists, 0)
    places = tl.load(table.places + expert, exists, 0)
    homes = tl.load(table.homes + expert, exists, 0)
    pinned = tl.load(table.pinned + expert, exists, 0) != 0
    scores = tl.load(table.scores + expert, exists, 0.0)
    start = tl.load(table.span)
    size = tl.load(table.span + 1)
    spill = tl.load(traffic.spill)
    cpu_cost = tl.load(traffic.cpu_cost) * size.to(tl.float32)
    link_cost = tl.load(traffic.link_cost) * size.to(tl.float32)
    rows = _rows_of_each(routed, pairs, expert)
    needed = rows > 0
    missing = needed & (places < 0)
    idle = ~needed & (places >= 0) & (homes != 0) & (prefill == 0)
    computes = (cpu_cost > 0) & (exact != 0) & (prefill == 0)
    misses = tl.sum(missing.to(tl.int32))

    # A key is a score's leading bits and then the expert's number, so that one reduction finds both.
    keys = scores.to(tl.int32, bitcast=True) & -PADDED | expert
    costs = cpu_cost * (1 + EXTRA_ROW * (rows - 1).to(tl.float32))
    cpu_time = HAND_OFF + tl.sum(tl.where(missing, costs, 0.0))
    link_time = tl.zeros_like(cpu_time)
    sources = tl.where(missing, ON_CPU, offsets)
    candidates = missing
    left = misses
    copies = tl.zeros_like(misses)
    spilled = tl.zeros_like(size)
    best = -_lowest(-keys, candidates)
    while best >= 0:
        worst = _lowest(keys, idle)
        arriving = keys == best
        leaving = keys == worst
        has_victim = worst != NOBODY
        direct = tl.load(table.pinned + (best & (PADDED - 1))) != 0
        lead = best.to(tl.float32, bitcast=True) - tl.minimum(worst, best).to(tl.float32, bitcast=True)
        rest = tl.where(left > 1, cpu_time - tl.sum(tl.where(arriving, costs, 0.0)), 0.0)
        rest += tl.where(direct, 0.0, STAGING * cpu_cost)
        wait = tl.maximum(link_time + link_cost, rest)
        sooner = wait < tl.maximum(link_time, cpu_time) + FUTURE_HITS * lead * cpu_cost
        has_room = has_victim | (spill != 0)
        if ~computes | (sooner & (has_room | direct)):
            home = tl.load(table.homes + (best & (PADDED - 1)))
            target = home
            if has_victim:
                # The table in memory is as it was before this pass, and so is the victim's entry.
                target = tl.load(table.offsets + (worst & (PADDED - 1)))
                place = tl.load(table.places + (worst & (PADDED - 1)))
                offsets = tl.where(arriving, target, tl.where(leaving, homes, offsets))
                places = tl.where(arriving, place, tl.where(leaving, -1, places))
                idle &= ~leaving
            elif has_room:
                target = spill + spilled - start
                spilled += size
            if has_room:
                tl.store(traffic.moves + 3 * copies, home)
                tl.store(traffic.moves + 3 * copies + 1, target)
                tl.store(traffic.moves + 3 * copies + 2, direct.to(tl.int64))
                copies += 1
            sources = tl.where(arriving, target, sources)
            candidates &= ~arriving
            cpu_time = rest
            link_time += link_cost
            left -= 1
        else:  # those with lower scores would be refused too, unless they are pinned and this one is not
            candidates &= pinned & ~direct
        best = -_lowest(-keys, candidates)

    tl.debug_barrier()
    tl.store(table.sources + expert, sources, exists)
    if prefill == 0:
        tl.store(table.offsets + expert, offsets, exists)
        tl.store(table.places + expert, places, exists)
        tl.store(table.scores + expert, scores * SCORE_DECAY + needed.to(tl.float32), exists)
        tl.atomic_add(traffic.counts, tl.sum(needed.to(tl.int32)).to(tl.int64), sem="relaxed")
        tl.atomic_add(traffic.counts + 1, misses.to(tl.int64), sem="relaxed")
        tl.atomic_add(traffic.counts + 2, misses * size, sem="relaxed")
        expected = tl.maximum(link_time, tl.where(left > 0, cpu_time, 0.0))
        tl.atomic_add(traffic.counts + 3, (1000 * expected).to(tl.int64), sem="relaxed")
    tl.debug_barrier()
    return copies, left > 0


@triton.jit
def _note_link_cost(traffic: Traffic, units: tl.tensor, nanoseconds: tl.tensor) -> None:
    """The link is timed at work, as the workers time themselves. One slow copy counts as twice the usual at most."""
    known = tl.load(traffic.link_cost)
    measured = tl.minimum(nanoseconds.to(tl.float32) / (1000 * units).to(tl.float32), 2 * known)
    tl.store(traffic.link_cost, COST_MEMORY * known + (1 - COST_MEMORY) * measured)


@triton.jit(do_not_specialize=["layer", "rows", "pairs", "prefill", "exact"])
def _fetch(
    row: tl.tensor, x: tl.tensor, routed: tl.tensor, shares: tl.tensor, table: Table, mailbox: Mailbox,
    traffic: Traffic, layer: int, rows: int, pairs: int, prefill: int, exact: int,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, HIDDEN: tl.constexpr, NATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The first program decides and asks the CPU. The others wait for its list of copies."""
    complete = tl.load(traffic.absent) == 0
    await_inputs(OVERLAP)
    if complete:
        return
    if tl.program_id(0) == 0:
        listed, has_work = _split(table, traffic, routed, pairs, prefill, exact, EXPERTS, PADDED)
        program = tl.arange(0, CHANNELS)
        tl.atomic_xchg(traffic.signals + program, listed + 1, program < tl.num_programs(0), sem="release")
        if has_work:
            ask(mailbox, traffic, x, routed, shares, table.sources, table.homes, layer, rows, pairs, HIDDEN, NATIVE)
    signal = tl.atomic_xchg(traffic.signals + tl.program_id(0), 0, sem="acquire")
    while signal == 0:
        signal = tl.atomic_xchg(traffic.signals + tl.program_id(0), 0, sem="acquire")
    began = globaltimer() if NATIVE else 0
    for copy in range(signal - 1):
        source = tl.load(traffic.moves + 3 * copy, volatile=True)
        target = tl.load(traffic.moves + 3 * copy + 1, volatile=True)
        pinned = tl.load(traffic.moves + 3 * copy + 2, volatile=True)
        _copy(row, mailbox, traffic, table.span, source, target, pinned, NATIVE)
    if NATIVE:  # noqa: SIM102 (resolved at compile time)
        if (signal > 1) & (prefill == 0) & (tl.program_id(0) == tl.num_programs(0) // 2):
            _note_link_cost(traffic, (signal - 1) * tl.load(table.span + 1), globaltimer() - began)


@triton.jit(do_not_specialize=["layers"])
def _move_experts(
    row: tl.tensor, mailbox: Mailbox, traffic: Traffic, spans: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    pinned: tl.tensor, layers: int,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, NATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    expert = tl.arange(0, PADDED)
    for layer in range(layers):
        entries = layer * EXPERTS + expert
        moving = tl.load(sources + entries, expert < EXPERTS, 0) != tl.load(targets + entries, expert < EXPERTS, 0)
        entry = _lowest(entries, moving)
        while entry != NOBODY:
            source = tl.load(sources + entry)
            target = tl.load(targets + entry)
            _copy(row, mailbox, traffic, spans + 2 * layer, source, target, tl.load(pinned + entry), NATIVE)
            entry = _lowest(entries, moving & (entries > entry))


class ExpertCacheOps(Launcher):
    def fetch_experts(self, x: Tensor, routing: Routing, table: ExpertTable, prefill: bool, exact: bool) -> None:
        tensors = Table(*(getattr(table, name) for name in Table._fields))
        memory = table.memory
        count = len(table.places)
        self.launch(
            _fetch, (self.card.copy_programs,), memory.first_row.view(torch.int32), x, routing.experts, routing.weights,
            tensors, memory.mailbox, memory.traffic, table.layer, len(x), routing.experts.numel(), int(prefill),
            int(exact), count, power_of_two(count), x.shape[1], self.card.native, num_warps=4, maxnreg=128,
        )  # fmt: skip

    def move_experts(
        self, memory: ExpertMemory, spans: Tensor, sources: Tensor, targets: Tensor, pinned: Tensor
    ) -> None:
        layers, count = sources.shape
        self.launch(
            _move_experts, (self.card.copy_programs,), memory.first_row.view(torch.int32), memory.mailbox,
            memory.traffic, spans, sources, targets, pinned, layers, count, power_of_two(count), self.card.native,
            num_warps=4, maxnreg=128, overlap=False,
        )  # fmt: skip
