"""The norm before a layer's experts, and the choice among them.

A cycle does both in two kernels. A row's norm is one factor, so the router multiplies the row as it is. The second
kernel then scales the logits and chooses, while its other programs write the normed row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.formats import Grid
from laguna_kernels.layout import DIGIT_RUN, Digits, Router, Routing, Rows, power_of_two
from laguna_kernels.triton_ops import tiles
from laguna_kernels.triton_ops.digits import store_digits
from laguna_kernels.triton_ops.exact import on_grid
from laguna_kernels.triton_ops.launch import COUNT, FIELDS, await_inputs, cdiv
from laguna_kernels.triton_ops.linear import LinearOps
from laguna_kernels.triton_ops.norm import NormOps, load_parts

LOWEST = tl.constexpr(-(2**31))
WARP = 32
SLICE = tl.constexpr(256)  # values of a row that one program norms


class Logits(NamedTuple):
    parts: tl.tensor
    stride: int  # from row to row
    bias: tl.tensor
    scale: float


class Choices(NamedTuple):
    """Of a `Routing`."""

    experts: tl.tensor
    weights: tl.tensor


class Sizes(NamedTuple):
    terms: int  # of the logits
    experts: int
    padded_experts: int
    choices: int
    padded_choices: int


class Norm(NamedTuple):
    summed: tl.tensor  # the new residual, which `_router` could not write in place while it was being read
    gains: tl.tensor
    residual: tl.tensor
    out: tl.tensor
    eps: float


@triton.jit(do_not_specialize=["rows"])
def _router(
    residual: tl.tensor, parts: tl.tensor, gains: tl.tensor, data: tl.tensor, summed: tl.tensor, logits: tl.tensor,
    rows: int, term_stride: int, TERMS: tl.constexpr, HIDDEN: tl.constexpr, WORDS: tl.constexpr, DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, NATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each split adds up `DEPTH` columns of the rows, and gives its term of their logits before the norm."""
    tile = tl.program_id(1)
    split = tl.program_id(2)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    column = split * DEPTH + tl.arange(0, DEPTH)
    inside = column < HIDDEN
    unit = output // 32 * (HIDDEN // WORDS) + column[None, :] // WORDS
    weights = tl.load(data + (unit * 32 + output % 32) * WORDS + column[None, :] % WORDS, inside[None, :], 0.0)
    gain = tl.load(gains + column[:, None], inside[:, None], 0.0).to(tl.float32)
    await_inputs(OVERLAP)

    place = row * HIDDEN + column[:, None]
    real = (row < rows) & inside[:, None]
    x = tl.load(residual + place, real, 0.0) + load_parts(parts + place, real, term_stride, TERMS)
    tl.store(summed + place, x, real & (tile == 0))
    x *= gain
    if NATIVE:  # without this opaque copy, Triton lays out every term for the tensor cores and not just their sum
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, is_pure=False, pack=1)
    total = tl.dot(weights, x.to(weights.dtype), input_precision="ieee")
    tl.store(logits + (split * rows + row) * (tl.num_programs(1) * OUTPUTS) + output, total, row < rows)


@triton.jit
def _norm_factor(norm: Norm, row: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((SLICE,), tl.float32)
    for start in tl.static_range(0, HIDDEN, SLICE):
        column = start + tl.arange(0, SLICE)
        values = tl.load(norm.summed + row * HIDDEN + column, column < HIDDEN, 0.0)
        squares = tl.fma(values, values, squares)
    return tl.rsqrt(tl.sum(squares) / HIDDEN + norm.eps)


@triton.jit
def _norm_slice(
    norm: Norm, digits: Digits, first: tl.tensor, HIDDEN: tl.constexpr, GRID: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    row = tl.program_id(0)
    column = first + tl.arange(0, SLICE)
    inside = column < HIDDEN
    gain = tl.load(norm.gains + column, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(norm.summed + row * HIDDEN + column, inside, 0.0)
    normed = x * _norm_factor(norm, row, HIDDEN) * gain
    if GRID is not None:
        RUN: tl.constexpr = GRID.size
        runs, steps = on_grid(tl.reshape(normed, (SLICE // RUN, RUN)), GRID.bits, GRID.sum_bits)
        normed = tl.reshape(runs, (SLICE,))
        if digits is not None:
            run = first // RUN + tl.arange(0, SLICE // RUN)[:, None]
            store_digits(digits, runs, steps, row * (HIDDEN // RUN) + run, run < HIDDEN // RUN)
    tl.store(norm.out + row * HIDDEN + column, normed.to(norm.out.dtype.element_ty), inside)
    tl.store(norm.residual + row * HIDDEN + column, x, inside)


@triton.jit
def _choose(
    logits: Logits, norm: Norm, control: tl.tensor, out: Choices, rows: int, width: int,
    SIZES: tl.constexpr, HIDDEN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    PADDED: tl.constexpr = SIZES.padded_experts
    CHOICES: tl.constexpr = SIZES.choices
    PADDED_CHOICES: tl.constexpr = SIZES.padded_choices
    row = tl.program_id(0)
    expert = tl.arange(0, PADDED)
    exists = expert < SIZES.experts
    bias = tl.load(logits.bias + expert, exists, 0.0)
    real = row % width < tl.load(control + row // width * FIELDS + COUNT)
    await_inputs(OVERLAP)
    total = load_parts(logits.parts + row * logits.stride + expert, exists, rows * logits.stride, SIZES.terms)
    if norm is not None:
        total *= _norm_factor(norm, row, HIDDEN)
    scores = tl.sigmoid(total)

    # Floats order as these integers do, and an integer maximum over a warp is one instruction.
    bits = (scores + bias).to(tl.int32, bitcast=True)
    keys = tl.where(exists, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST + 1), LOWEST)
    choice = tl.arange(0, PADDED_CHOICES)
    chosen = tl.zeros_like(choice)
    for rank in tl.static_range(CHOICES):
        best = tl.min(tl.where(keys == tl.max(keys), expert, PADDED))
        keys = tl.where(expert == best, LOWEST, keys)
        chosen = tl.where(choice == rank, best, chosen)
    made = choice < CHOICES
    shares = tl.where(made, tl.gather(scores, chosen, 0), 0.0)
    tl.store(out.experts + choice * rows + row, tl.where(real, chosen, -1), made)
    tl.store(out.weights + choice * rows + row, shares * (logits.scale / tl.sum(shares)), made)


@triton.jit(do_not_specialize=["rows", "width"])
def _route(
    logits: Logits, norm: Norm, digits: Digits, control: tl.tensor, out: Choices, rows: int, width: int,
    SIZES: tl.constexpr, HIDDEN: tl.constexpr, GRID: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first program chooses. Without a `norm` it is the only one, and the logits are final."""
    if tl.program_id(1) == 0:
        _choose(logits, norm, control, out, rows, width, SIZES, HIDDEN, OVERLAP)
    elif norm is not None:
        _norm_slice(norm, digits, (tl.program_id(1) - 1) * SLICE, HIDDEN, GRID, OVERLAP)


def _padded(count: int) -> int:
    return max(power_of_two(count), WARP)


class RoutingOps(LinearOps, NormOps):
    def route(
        self, residual: Tensor, parts: Tensor, router: Router, rows: Rows, grid: Grid | None = None
    ) -> tuple[Tensor, Routing]:
        total, hidden = residual.shape
        if rows.prefill:
            assert grid is None
            x = self.add_norm(residual, parts, router.gains, router.eps)
            logits = self.linear(x, router.weight, prefill=True, precise=True)
            norm = None
        else:
            x = self.empty(total, hidden)
            summed, logits = self._logits_before_norm(residual, parts, router)
            norm = Norm(summed, router.gains, residual, x, router.eps)

        digits = self._empty_digits(total, hidden) if grid and grid.size == DIGIT_RUN else None
        experts = self.empty(router.per_token, total, dtype=torch.int32)
        weights = self.empty(router.per_token, total, dtype=torch.float32)
        count = router.weight.outputs
        slices = 0 if norm is None else cdiv(hidden, SLICE.value)
        self.launch(
            _route,
            (total, 1 + slices),
            Logits(logits, logits.stride(1), router.bias, router.scale),
            norm,
            digits,
            rows.control,
            Choices(experts, weights),
            total,
            rows.width,
            Sizes(len(logits), count, _padded(count), router.per_token, _padded(router.per_token)),
            hidden,
            grid,
            num_warps=1,
            maxnreg=255,  # with room, ptxas issues every load at once
            overlap=not rows.prefill,
        )
        return x, Routing(experts, weights, digits=digits)

    def _empty_digits(self, rows: int, hidden: int) -> Digits:
        runs = hidden // DIGIT_RUN
        codes = self.empty(rows, runs, 2, DIGIT_RUN, dtype=torch.int8)
        return Digits(codes, self.empty(rows, runs, dtype=torch.float32))

    def _logits_before_norm(self, residual: Tensor, parts: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """The residual with its parts added, and the router's parts for it."""
        rows, hidden = residual.shape
        tile = tiles.router_tile(self.card, rows)
        depth = tiles.router_depth(self.card, hidden)
        splits = cdiv(hidden, depth)
        output_tiles = cdiv(router.weight.outputs, tile.outputs)
        summed = torch.empty_like(residual)
        logits = self.empty(splits, rows, output_tiles * tile.outputs, dtype=torch.float32)
        self.launch(
            _router,
            (cdiv(rows, tile.rows), output_tiles, splits),
            residual,
            parts,
            router.gains,
            router.weight.data,
            summed,
            logits,
            rows,
            parts.stride(0),
            len(parts),
            hidden,
            router.weight.data.shape[-1],
            depth,
            tile.outputs,
            tile.rows,
            self.card.native,
            num_warps=tile.warps,
            maxnreg=tile.registers,
        )
        return summed, logits
