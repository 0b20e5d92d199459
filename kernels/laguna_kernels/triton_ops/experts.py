"""The experts' two matrix products. Each distinct expert is read once per tile of rows.

A *pair* is one choice of one row, numbered choice * rows + row. The shared expert is every row's last choice and
runs in the same launches. Each pair has its own output row, so the sum over experts has a fixed order.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import OFFSET_UNIT, Digits, ExpertTable, Mlp, Routing, Weight, power_of_two
from laguna_kernels.triton_ops import tiles
from laguna_kernels.triton_ops.digits import digit_product, takes_digits
from laguna_kernels.triton_ops.launch import Launcher, await_inputs, cdiv
from laguna_kernels.triton_ops.mailbox import ON_CPU, collect
from laguna_kernels.triton_ops.product import Form, Tiling, finish, form, product, scales_of
from laguna_kernels.triton_ops.rounded import round_inputs, rounded_product

UNGROUPED_ROWS = 16


class ExpertWeights(NamedTuple):
    data: tl.tensor  # the routed experts, stacked
    scales: tl.tensor
    shared_data: tl.tensor
    shared_scales: tl.tensor


class Cached(NamedTuple):
    """What a cycle's second product needs of the expert cache: see `ExpertTable`, `Mailbox` and `Traffic`."""

    uses: tl.tensor
    header: tl.tensor
    outputs: tl.tensor
    failures: tl.tensor
    asked: tl.tensor
    patience: tl.tensor


class Sizes(NamedTuple):
    outputs: int
    units: int
    data_stride: int  # from one expert to the next, or for one unit of a cached expert's offset
    scale_stride: int


class Pairs(NamedTuple):
    choices: int
    padded_choices: int
    scan: int  # rows, or pairs, searched at once
    x_stride: int
    out_stride: int
    grid_bits: int  # of the hidden values, or 0


@triton.jit(do_not_specialize=["pairs"])
def _group(
    experts: tl.tensor, groups: tl.tensor, pairs: int, ROWS: tl.constexpr, SCAN: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Lists one expert's pairs in whole tiles. `groups` starts as -1, and its first word counts the tiles."""
    await_inputs(OVERLAP)
    expert, index = tl.program_id(0), tl.arange(0, SCAN)
    found = tl.zeros((SCAN,), tl.int32)
    for start in range(0, pairs, SCAN):
        found += (tl.load(experts + start + index, start + index < pairs, -1) == expert).to(tl.int32)
    # The order of tiles, and of pairs within them, changes no result.
    first = tl.atomic_add(groups, tl.cdiv(tl.sum(found), ROWS)) + 1
    place = (first + 1) * ROWS + tl.cumsum(found, 0) - found
    for start in range(0, pairs, SCAN):
        mine = tl.load(experts + start + index, start + index < pairs, -1) == expert
        tl.store(groups + place, start + index, mine)
        place += mine.to(tl.int32)


@triton.jit
def _members(
    experts: tl.tensor, groups: tl.tensor, job: tl.tensor, rows: int, PAIRS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A job's pairs and its expert; -1 is no pair, or no work."""
    index = tl.arange(0, ROWS)
    if groups is None:
        # Few rows need no grouping kernel. There is a job per pair, and every ROWS-th pair of an expert leads a tile.
        expert, row = tl.load(experts + job), tl.arange(0, PAIRS.scan)
        choice = tl.arange(0, PAIRS.padded_choices)[:, None]
        every = choice * rows + row[None, :]
        same = tl.load(experts + every, (choice < PAIRS.choices) & (row[None, :] < rows), -2) == expert
        pair = tl.max(tl.where(same, every, -1), 0)
        found = (pair >= 0).to(tl.int32)
        rank = tl.sum(tl.where(row < job % rows, found, 0))
        expert = tl.where(rank % ROWS == 0, expert, -1)
        if PAIRS.scan > ROWS:
            place = tl.cumsum(found, 0) - 1 - rank
            pair = tl.max(tl.where(place[None, :] == index[:, None], pair[None, :], -1), 1)
    else:
        pair, leader = tl.load(groups + (job + 1) * ROWS + index), tl.load(groups + (job + 1) * ROWS)
        expert = tl.load(experts + leader, leader >= 0, -1)
    return pair, expert


@triton.jit
def _multiply(
    x: tl.tensor, integers: tl.tuple, starts: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, units: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`integers` are the inputs again, for the integer tensor cores: a prefill's `Rounded`, or a cycle's `Digits`."""
    if integers is None:
        total = product(x, real, data, scales, tile, 0, units, units, FORM, TILE)
    elif TILE.prefill:
        total = rounded_product(integers, starts, real, data, scales, tile, units, FORM, TILE)
    else:
        total = digit_product(integers, starts, real, data, scales, tile, units, FORM, TILE)
    return total


@triton.jit
def _take_from_cpu(cached: Cached, out: tl.tensor, pairs: tl.tensor, HIDDEN: tl.constexpr) -> None:
    """A job's programs take one of its pairs each, so that few of them watch the mailbox."""
    for index in range(tl.program_id(0), pairs.shape[0], tl.num_programs(0)):
        pair = tl.max(tl.where(tl.arange(0, pairs.shape[0]) == index, pairs, -1))
        if pair >= 0:
            collect(cached.header, cached.outputs, cached.failures, cached.asked, cached.patience, out, pair, HIDDEN)


@triton.jit(do_not_specialize=["rows"])
def _experts(
    x: tl.tensor, integers: tl.tuple, shared_integers: tl.tuple, out: tl.tensor,
    experts: tl.tensor, shares: tl.tensor, groups: tl.tensor, weights: ExpertWeights,
    sources: tl.tensor, cached: Cached, rows: int,
    SIZES: tl.constexpr, FORM: tl.constexpr, SHARED: tl.constexpr, SHARED_FORM: tl.constexpr,
    ALIKE: tl.constexpr, PAIRS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tile, job = tl.program_id(0), tl.program_id(1) - tl.cdiv(rows, TILE.rows)
    shared = job < 0
    if TILE.gated:  # the routing comes from the kernel just ahead; the second product can read it early
        await_inputs(OVERLAP)
    if shared:
        row = tl.program_id(1) * TILE.rows + tl.arange(0, TILE.rows)
        pair, expert = tl.where(row < rows, PAIRS.choices * rows + row, -1), 0
    else:
        pair, expert = _members(experts, groups, job, rows, PAIRS, TILE.rows)
    real = pair >= 0
    starts = (pair % rows if TILE.gated else pair) * PAIRS.x_stride
    x += starts
    place = tl.cast(expert, tl.int64) if sources is None else tl.load(sources + tl.maximum(expert, 0))
    data, scales = weights.data + place * SIZES.data_stride, weights.scales + place * SIZES.scale_stride
    if not TILE.gated:
        share = tl.load(shares + pair, real & (pair < PAIRS.choices * rows), 1.0)
        await_inputs(OVERLAP)
    if (expert < 0) | (tile * TILE.outputs >= tl.where(shared, SHARED.outputs, SIZES.outputs)):
        return
    if cached is not None:  # noqa: SIM102 (resolved at compile time)
        if (tile == 0) & ~shared:
            tl.atomic_add(cached.uses + expert, tl.sum(real.to(tl.int32)), sem="relaxed")
    if sources is not None and not TILE.prefill:  # noqa: SIM102
        if (place == ON_CPU) & ~shared:
            if cached is not None:
                _take_from_cpu(cached, out, pair, PAIRS.out_stride)
            return
    units = tl.where(shared, SHARED.units, SIZES.units)
    if ALIKE:  # two copies of one loop would each get their own shared memory
        data, scales = tl.where(shared, weights.shared_data, data), tl.where(shared, weights.shared_scales, scales)
        total = _multiply(x, integers, starts, real, data, scales, tile, units, FORM, TILE)
    elif shared:
        its_data, its_scales = weights.shared_data, weights.shared_scales
        total = _multiply(x, shared_integers, starts, real, its_data, its_scales, tile, SHARED.units, SHARED_FORM, TILE)
    else:
        total = _multiply(x, integers, starts, real, data, scales, tile, SIZES.units, FORM, TILE)
    if not TILE.gated:
        total *= share[None, :]
    finish(total, out + pair * PAIRS.out_stride, real, tile, PAIRS.out_stride, TILE.gated, PAIRS.grid_bits)


def _cached(table: ExpertTable) -> Cached:
    mailbox, traffic = table.memory.mailbox, table.memory.traffic
    return Cached(table.uses, mailbox.header, mailbox.outputs, mailbox.failures, traffic.asked, traffic.patience)


def _forms(routed: Weight, shared: Weight, prefill: bool) -> tuple[Form, Form]:
    """A prefill has no grid. A shared expert of the routed ones' format sums as they do, so that one loop serves."""
    grid = None if prefill else routed.grid
    shared_grid = grid if shared.format == routed.format else None
    return form(replace(routed, grid=grid)), form(replace(shared, grid=shared_grid))


def _sizes(weight: Weight, cached: bool = False) -> Sizes:
    strides = (OFFSET_UNIT // each.itemsize if cached else each.stride(0) for each in (weight.data, scales_of(weight)))
    return Sizes(weight.outputs, weight.data.shape[-3], *strides)


class Jobs(NamedTuple):
    """A job is one tile of an expert's pairs. Without `groups`, each finds its own."""

    total: int
    groups: Tensor | None = None
    scan: int = 0  # pairs that `_group` searched at once


class Pass(NamedTuple):
    """What both products of a layer share."""

    routing: Routing
    jobs: Jobs
    table: ExpertTable | None
    prefill: bool
    grid_bits: int


class ExpertOps(Launcher):
    def experts(
        self, x: Tensor, routing: Routing, routed: Mlp, shared: Mlp, prefill: bool, table: ExpertTable | None = None
    ) -> Tensor:
        choices, rows = routing.experts.shape
        firsts = (routed.gate_up, shared.gate_up)
        seconds = (routed.down, shared.down)
        rounds = any(weight.input_group for weight in (*firsts, *seconds))
        digits = routing.digits if all(map(takes_digits, firsts)) and not self.card.intel else None
        first_tile = tiles.expert_tile(self.card, rows, prefill, True, rounds)
        second_tile = tiles.expert_tile(self.card, rows, prefill, False, rounds)

        jobs = Jobs(choices * rows)
        if prefill or rows > UNGROUPED_ROWS:
            experts = len(table.offsets if table else routed.down.data)
            jobs = self._grouped(routing, experts, first_tile.rows, prefill)
        elif digits is not None:
            first_tile = tiles.digit_tile(self.card, first_tile, rows)
        grid_bits = routed.down.grid.bits if routed.down.grid and not prefill else 0
        work = Pass(routing, jobs, table, prefill, grid_bits)

        width = max(weight.inputs for weight in seconds)
        group = max(1, *(weight.input_group for weight in seconds))
        hidden = self.empty(choices + 1, rows, cdiv(width, group) * group)  # a row starts with a group
        out = self.empty(choices + 1, rows, x.shape[1])
        if routing.partial:
            out.zero_()
        self._expert_product(work, x, hidden, firsts, first_tile, gated=True, digits=digits)
        self._expert_product(work, hidden, out, seconds, second_tile, gated=False)
        return out

    def _grouped(self, routing: Routing, experts: int, size: int, prefill: bool) -> Jobs:
        pairs = routing.experts.numel()
        count = min(pairs, pairs // size + experts)
        groups = torch.full(((count + 1) * size,), -1, dtype=torch.int32, device=self.device)
        scan = 4096 if prefill else 512
        self.launch(_group, (experts,), routing.experts, groups, pairs, size, scan, overlap=False)
        return Jobs(count, groups, scan)

    def _expert_product(
        self,
        work: Pass,
        x: Tensor,
        out: Tensor,
        both: tuple[Weight, Weight],
        tile: tiles.Tile,
        gated: bool,
        digits: Digits | None = None,
    ) -> None:
        routing, jobs, table, prefill, grid_bits = work
        routed, shared = both
        choices, rows = routing.experts.shape
        weights = ExpertWeights(routed.data, scales_of(routed), shared.data, scales_of(shared))
        routed_form, shared_form = _forms(routed, shared, prefill)
        alike = routed_form == shared_form and weights.scales.dtype == weights.shared_scales.dtype
        input_groups = {weight.input_group for weight in both if prefill and weight.input_group}
        rounded = {group: round_inputs(self, x, group) for group in input_groups}
        scan = jobs.scan or max(power_of_two(rows), tile.rows)
        output_tiles = cdiv(max(routed.outputs, shared.outputs), tile.outputs)
        self.launch(
            _experts,
            (output_tiles, cdiv(rows, tile.rows) + jobs.total),
            x,
            digits or rounded.get(routed.input_group),
            digits or rounded.get(shared.input_group),
            out,
            routing.experts,
            routing.weights,
            jobs.groups,
            weights,
            table.sources if table else None,
            _cached(table) if table and not (gated or prefill) else None,
            rows,
            _sizes(routed, bool(table)),
            routed_form,
            _sizes(shared),
            shared_form,
            alike,
            Pairs(choices, power_of_two(choices), scan, x.shape[-1], out.shape[-1], grid_bits),
            Tiling(tile.outputs, tile.rows, tile.stages, gated, prefill, self.card.native),
            num_warps=tile.warps,
            maxnreg=tile.registers,
            overlap=not prefill,
        )
