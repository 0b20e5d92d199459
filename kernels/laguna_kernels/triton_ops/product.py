"""The inner loop of every matrix product: a tile of packed weights times a few rows.

Weights are the left operand, so they are unpacked in registers and a handful of rows wastes little of the tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels import block_formats, formats
from laguna_kernels.layout import Weight
from laguna_kernels.triton_ops.blocks import block_product
from laguna_kernels.triton_ops.exact import exact_swiglu, on_grid
from laguna_kernels.triton_ops.nvfp4 import nvfp4_product

PLAIN, INTEGER, NVFP4 = map(tl.constexpr, (formats.Plain.kernel, formats.Integer.kernel, block_formats.Nvfp4.kernel))
SHORT_GRID = tl.constexpr(formats.SHORT_GRID)


class Form(NamedTuple):
    """A weight's format, and the words in one row of a unit."""

    kernel: int
    bits: int
    group: int
    words: int
    depth: int  # see `Weight.depth`


class Tiling(NamedTuple):
    outputs: int
    rows: int
    stages: int
    gated: bool  # the outputs are interleaved gate and up rows
    prefill: bool
    native: bool


def form(weight: Weight) -> Form:
    return Form(weight.format.kernel, weight.format.bits, weight.format.group, weight.data.shape[-1], weight.depth)


def scales_of(weight: Weight) -> Tensor:
    """An unquantised weight has none, and the kernel reads none."""
    return weight.data if weight.scales is None else weight.scales


@triton.jit
def unpack(words: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """One bit field of every word, as a signed value."""
    if not NATIVE:
        values = ((words >> (4 * FIELD)) & 15) - 8 if BITS == 4 else (words << (8 - 8 * FIELD)) >> 8
    else:
        # Integer-to-float casts are slow. 0x4300 | u is the bf16 value 128 + u, so masks convert two words at once.
        shift: tl.constexpr = "{.reg .b32 w, a, b, one; mov.b32 one, 0x3f803f80; shr.u32 w, $1, " + (
            "0;" if FIELD == 0 else "8;" if FIELD * BITS == 8 else "4;" if FIELD == 1 else "12;"
        )
        if BITS == 4:  # (128 + u) - 136
            split: tl.constexpr = "lop3.b32 a, w, 0x000f000f, 0x43004300, 0xea; mov.b32 b, 0xc308c308;"
        else:  # (128 + the low seven bits) - (128 or 256, by the sign bit)
            split: tl.constexpr = (  # type: ignore[no-redef]
                "lop3.b32 a, w, 0x007f007f, 0x43004300, 0xea; lop3.b32 b, w, 0x00800080, 0xc300c300, 0xea;"
            )
        values = tl.inline_asm_elementwise(
            shift + split + "fma.rn.bf16x2 $0, a, one, b;}", "=r,r", [words], tl.bfloat16, is_pure=True, pack=2
        )
    return values


@triton.jit
def load_scale(scales: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    if scales.dtype.element_ty == tl.bfloat16:
        # Two-byte loads cannot be pipelined, so take the word that holds the scale.
        word = tl.load(scales.to(tl.pointer_type(tl.int32)) + (offsets >> 1))
        value = ((word >> ((offsets & 1) * 16)) << 16).to(tl.float32, bitcast=True)
    else:
        value = tl.load(scales + offsets)
    return value


@triton.jit
def product(
    x_rows: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, first: tl.tensor, count: tl.tensor, units: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [TILE.outputs, rows], over `count` of the weight's `units` of inputs from `first`."""
    if FORM.kernel == PLAIN or FORM.kernel == INTEGER:  # noqa: SIM109 (Triton has no `in`)
        total = _product(x_rows, real, data, scales, tile, first, count, units, FORM, TILE)
    elif FORM.kernel == NVFP4:
        total = nvfp4_product(x_rows, real, data, scales, tile, first, count, units, TILE)
    else:
        total = block_product(x_rows, real, data, scales, tile, first, count, units, FORM, TILE)
    return total


@triton.jit
def _product(
    x_rows: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, first: tl.tensor, count: tl.tensor, units: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    OUTPUTS: tl.constexpr = TILE.outputs
    GROUP: tl.constexpr = FORM.group
    WORDS: tl.constexpr = FORM.words
    FIELDS: tl.constexpr = 16 // FORM.bits
    # One matrix product takes a run of words. A unit has two runs where one would be deeper than a sum may be.
    RUN: tl.constexpr = FORM.depth if 0 < FORM.depth and FORM.depth < WORDS else WORDS  # noqa: SIM300
    dtype: tl.constexpr = x_rows.dtype.element_ty
    output, word = tile * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, RUN)
    strip, within, real = output // 32, output % 32, real[None, :]
    data += ((strip * units + first) * (32 * WORDS) + within * WORDS)[:, None] + word[None, :]
    x = x_rows[None, :] + (first * (FIELDS * WORDS) + word)[:, None]
    total = tl.zeros((OUTPUTS, x_rows.shape[0]), tl.float32)
    for unit in tl.range(first, first + count, num_stages=TILE.stages):
        words = tl.load(data)
        if FORM.kernel == PLAIN:
            total = tl.dot(words, tl.load(x, real, 0.0), total, input_precision="ieee")
        elif FORM.kernel == INTEGER:
            second_run = tl.load(data + RUN) if RUN < WORDS else words
            term = tl.zeros_like(total)
            for start in tl.static_range(0, FIELDS * WORDS, RUN):
                if start % GROUP == 0:
                    group = (unit * (FIELDS * WORDS) + start) // GROUP
                    offsets = (strip * (units * FIELDS * WORDS // GROUP) + group) * 32 + within
                    scale = load_scale(scales, offsets)[:, None]
                run = words if start % WORDS == 0 else second_run
                values = unpack(run, start // WORDS, FORM.bits, TILE.native).to(dtype)
                inputs = tl.load(x + start, real, 0.0)
                if TILE.prefill:  # a second accumulator would not fit, so scale the weights
                    total = tl.dot(values * scale.to(dtype), inputs, total, input_precision="ieee")
                else:
                    term = tl.dot(values, inputs, term, input_precision="ieee")
                    if (start + RUN) % FORM.depth == 0:
                        total = tl.fma(term, scale, total)
                        term = tl.zeros_like(total)
        data += 32 * WORDS
        x += FIELDS * WORDS
    return total


@triton.jit
def finish(
    total: tl.tensor, out_rows: tl.tensor, real: tl.tensor, tile: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr,
    GRID_BITS: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Stores a tile, through SwiGLU if its rows are interleaved gate and up rows, and then on a short grid."""
    if GATED:
        HIDDEN: tl.constexpr = total.shape[0] // 2
        ROWS: tl.constexpr = total.shape[1]
        gate, up = tl.split(tl.permute(tl.reshape(total, (HIDDEN // 8, 2, 8, ROWS)), (0, 2, 3, 1)))
        if GRID_BITS > 0:
            runs = tl.reshape(exact_swiglu(gate, up), (HIDDEN // SHORT_GRID, SHORT_GRID, ROWS))
            hidden, _ = on_grid(runs, GRID_BITS)
        else:
            hidden = gate * tl.sigmoid(gate) * up
        result = tl.reshape(hidden, (HIDDEN, ROWS))
    else:
        result = total
    output = (tile * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    tl.store(out_rows[None, :] + output, result.to(out_rows.dtype.element_ty), real[None, :] & (output < outputs))
