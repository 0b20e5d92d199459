"""The steps of an expert that the CPU must repeat bit for bit. `reference/exact.py` is their specification.

They use only operations that round correctly, and name every fused one, so that no compiler has a choice.
"""

import triton
import triton.language as tl

from laguna_kernels import formats

LEAST_EXPONENT = tl.constexpr(formats.LEAST_EXPONENT)
MOST_EXPONENT = tl.constexpr(formats.MOST_EXPONENT)
ROUND = tl.constexpr(1.5 * 2**23)  # adding it leaves an integer in the low bits


@triton.jit
def on_grid(values: tl.tensor, BITS: tl.constexpr, SUM_BITS: tl.constexpr = 0) -> tuple[tl.tensor, tl.tensor]:
    """Rounds to bfloat16 and then to a grid, and gives each run's step too. A run lies along the second axis."""
    values = values.to(tl.bfloat16).to(tl.float32)
    peak = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    exponent = tl.minimum(tl.maximum(peak >> 23, LEAST_EXPONENT), MOST_EXPONENT)
    large = (exponent + (24 - BITS)) << 23 | 0x400000  # a float whose last bit is one step
    if SUM_BITS > 0:
        steps = (tl.abs(values) + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
        total = tl.sum(steps, 1, keep_dims=True)
        total += total >> 6  # room for the rounding to come
        length = (total.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126
        large += tl.minimum(tl.maximum(length - SUM_BITS, 0), 8) << 23
    rounding = large.to(tl.float32, bitcast=True)
    step = (large - (23 << 23 | 0x400000)).to(tl.float32, bitcast=True)
    return (values + rounding) - rounding, step


@triton.jit
def exact_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    exponent = tl.minimum(tl.maximum(-gate, -80.0), 80.0)
    shifted = tl.fma(exponent, 1.44269504, ROUND)
    whole = shifted - ROUND
    rest = tl.fma(whole, 2.12194440e-4, tl.fma(whole, -0.693359375, exponent))
    series = tl.fma(rest, 8.33333377e-3, 4.16666679e-2)
    series = tl.fma(series, rest, 0.166666672)
    series = tl.fma(series, rest, 0.5)
    series = tl.fma(series, rest, 1.0)
    series = tl.fma(series, rest, 1.0)
    power = ((shifted.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    product = gate * up
    # Dividing a zero takes the GPU's slow path, and every padding row is zeros.
    quotient = tl.div_rn(tl.where(product == 0, 1.0, product), tl.fma(series, power, 1.0))
    return tl.where(product == 0, product, quotient)
