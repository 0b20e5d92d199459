"""A cycle's first expert product on the integer tensor cores, which take 8-bit codes as they lie in memory.

An input on its grid is step * (256 * high + low), so each row becomes two columns of bytes. The sums are exact, so a
routed expert has the bits that `product` and the CPU's workers give it.
"""

import triton
import triton.language as tl

from laguna_kernels import layout
from laguna_kernels.formats import Integer
from laguna_kernels.layout import Digits, Weight
from laguna_kernels.triton_ops.product import load_scale

RUN = tl.constexpr(layout.DIGIT_RUN)


def takes_digits(weight: Weight) -> bool:
    return isinstance(weight.format, Integer) and weight.format.group == layout.DIGIT_RUN


@triton.jit
def store_digits(out: Digits, runs: tl.tensor, steps: tl.tensor, index: tl.tensor, real: tl.tensor) -> None:
    """`runs` [count, RUN] lie on the grids of `steps`. `index` numbers them through all rows."""
    whole = (runs * (1 / steps)).to(tl.int32)
    column = tl.arange(0, RUN)[None, :]
    # A weight's bytes alternate between the two halves of its run.
    place = out.codes + index * (2 * RUN) + column % (RUN // 2) * 2 + column // (RUN // 2)
    tl.store(place, ((whole + 128) >> 8).to(tl.int8), real)
    tl.store(place + RUN, whole.to(tl.int8), real)
    tl.store(out.steps + index, steps, real)


@triton.jit
def _nibbles(codes: tl.tensor, SHIFT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """One 4-bit code of each byte, moved to the top, where it is 16 times its signed value."""
    if NATIVE:
        shift: tl.constexpr = "shl.b32 $0, $1, 4;" if SHIFT else "mov.b32 $0, $1;"
        mask: tl.constexpr = "lop3.b32 $0, $0, 0xf0f0f0f0, 0x80808080, 0x6a;"
        values = tl.inline_asm_elementwise(shift + mask, "=r,r", [codes], tl.int8, is_pure=True, pack=4)
    else:
        values = (((codes.to(tl.int32) << SHIFT) & 0xF0) ^ 0x80).to(tl.int8)
    return values


@triton.jit
def digit_product(
    x: Digits, starts: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, units: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `product`, of all inputs. `starts` counts the inputs before each row. A unit is one run."""
    OUTPUTS: tl.constexpr = TILE.outputs
    ROWS: tl.constexpr = TILE.rows
    BYTES: tl.constexpr = 2 * FORM.words
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    strip = output // 32
    within = output % 32
    byte = tl.arange(0, BYTES)
    data = data.to(tl.pointer_type(tl.int8)) + ((strip * units * 32 + within) * BYTES)[:, None] + byte[None, :]
    runs = starts // RUN
    # With `tl.interleave`, Triton would lay out both operands for a wider type, and read them without ldmatrix.
    columns = tl.reshape(tl.where(real, 2 * runs, -2)[:, None] + tl.arange(0, 2)[None, :], (1, 2 * ROWS))
    real_digits = columns >= 0
    digits = x.codes + columns * RUN + byte[:, None]

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for unit in tl.range(0, units, num_stages=TILE.stages):
        codes = tl.load(data)
        inputs = tl.load(digits, real_digits, 0)
        steps = tl.load(x.steps + runs + unit, real, 0.0)
        scale = load_scale(scales, (strip * units + unit) * 32 + within)
        if FORM.bits == 8:
            sums = tl.dot(codes, inputs, out_dtype=tl.int32)
        else:
            later_inputs = tl.load(digits + BYTES, real_digits, 0)
            sums = tl.dot(_nibbles(codes, 4, TILE.native), inputs, out_dtype=tl.int32)
            sums = tl.dot(_nibbles(codes, 0, TILE.native), later_inputs, sums, out_dtype=tl.int32)
            steps *= 1 / 16
        high, low = tl.split(tl.reshape(sums, (OUTPUTS, ROWS, 2)))
        term = (high * 256 + low).to(tl.float32) * steps[None, :]
        total = tl.fma(term, scale[:, None], total)
        data += 32 * BYTES
        digits += 2 * RUN
    return total
