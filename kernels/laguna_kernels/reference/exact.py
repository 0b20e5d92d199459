"""An expert in a cycle, to the bit. The Triton kernels and the CPU's workers must both give exactly this.

Inputs are rounded to a `Grid`, so each short sum of codes times inputs is exact. The sums are scaled and added one
after another, by fused operations. SwiGLU is built from operations that round correctly, with no library's `exp`.
"""

import torch
from torch import Tensor

from laguna_kernels.block_formats import OffsetK, SignedK
from laguna_kernels.formats import LEAST_EXPONENT, MOST_EXPONENT, Grid, Integer
from laguna_kernels.matrix import Matrix

ROUND = 1.5 * 2**23
SERIES = (8.33333377e-3, 4.16666679e-2, 0.166666672, 0.5, 1.0, 1.0)  # of exp, from the fifth power down
SIGNED_RUN = 8  # groups of Q6_K that are added up before their block's scale is applied


def fused(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """a * b + c in float32, rounded once. The product is exact in float64."""
    a, b, c = (torch.as_tensor(each, dtype=torch.float32).double() for each in (a, b, c))
    return (a * b + c).float()


def on_grid(x: Tensor, grid: Grid) -> Tensor:
    """float32, though every value is still a bfloat16."""
    runs = x.bfloat16().float().unflatten(-1, (-1, grid.size))
    peak = (runs.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    exponent = (peak >> 23).clamp(LEAST_EXPONENT, MOST_EXPONENT)
    step = ((exponent + 1 - grid.bits) << 23).view(torch.float32)
    if grid.sum_bits:
        total = (runs / step).round().abs().sum(-1, keepdim=True).int()
        total += total >> 6  # room for the rounding to come
        length = torch.frexp(total.float()).exponent
        step = step * (1 << (length - grid.sum_bits).clamp(0, 8))
    return ((runs / step).round() * step).flatten(-2)


def exact_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    exponent = (-gate).clamp(-80, 80)
    whole = fused(exponent, 1.44269504, ROUND) - ROUND
    rest = fused(whole, 2.12194440e-4, fused(whole, -0.693359375, exponent))
    series = torch.full_like(rest, SERIES[0])
    for coefficient in SERIES[1:]:
        series = fused(series, rest, coefficient)
    power = ((whole.int() + 127) << 23).view(torch.float32)
    return gate * up / fused(series, power, 1.0)


def exact_expert(x: Tensor, gate: Matrix, up: Matrix, down: Matrix, shares: Tensor) -> Tensor:
    """bfloat16 [rows, hidden], from rows that are on their grid, each with its share."""
    inputs = gate.format.grid(short=False)
    hidden = down.format.grid(short=True)
    assert inputs is not None and hidden is not None
    activated = exact_swiglu(exact_product(x, gate, inputs), exact_product(x, up, inputs))
    return (exact_product(on_grid(activated, hidden), down, hidden) * shares[:, None]).bfloat16()


def exact_product(x: Tensor, matrix: Matrix, grid: Grid) -> Tensor:
    """float32 [rows, outputs], from rows that are on the grid."""
    format = matrix.format
    depth = min(format.group, grid.size)
    runs = x.double().unflatten(-1, (-1, depth))

    def sums(codes: Tensor) -> Tensor:
        return torch.einsum("rgk,ogk->gro", runs, codes.double().unflatten(-1, (-1, depth))).float()

    total = x.new_zeros(len(x), matrix.outputs, dtype=torch.float32)
    if isinstance(format, Integer):
        assert matrix.scales is not None
        scales = matrix.scales.repeat_interleave(format.group // depth, 1).T
        for term, scale in zip(sums(format.codes(matrix.data).int() - (1 << format.bits - 1)), scales, strict=True):
            total = fused(term, scale, total)
    elif isinstance(format, OffsetK):
        scales, minimums = format.group_scales(matrix.data)
        terms = sums(format.codes(matrix.data).int() + 128)
        inputs = runs.sum(-1).T[..., None]
        for term, input_sum, scale, minimum in zip(terms, inputs, scales.T, minimums.T, strict=True):
            total = fused(input_sum, scale * -128 - minimum, fused(term, scale, total))
    else:
        assert isinstance(format, SignedK)
        scales, block_scales = format.group_scales(matrix.data)
        terms = sums(format.codes(matrix.data).int() - 32)
        for first in range(0, len(terms), SIGNED_RUN):
            scaled = torch.zeros_like(total)
            for group in range(first, first + SIGNED_RUN):
                scaled = fused(terms[group], scales[:, group], scaled)
            total = fused(scaled, block_scales[:, first // (2 * SIGNED_RUN)], total)
    return total
