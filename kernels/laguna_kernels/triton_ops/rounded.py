"""Prefill on the integer tensor cores: inputs are rounded to 8 bits, with a scale for each of the weight's groups."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.triton_ops.launch import Launcher, await_inputs, cdiv
from laguna_kernels.triton_ops.product import load_scale

VALUES = 4096  # rounded by one program


class Rounded(NamedTuple):
    codes: tl.tensor  # int8 [rows, inputs]
    scales: tl.tensor  # float32 [rows, inputs / group]


@triton.jit(do_not_specialize=["groups"])
def _round(
    x: tl.tensor, out: Rounded, groups: int, GROUP: tl.constexpr, GROUPS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    offsets, real = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], group < groups
    values = tl.load(x + offsets, real[:, None], 0.0).to(tl.float32)
    peak = tl.max(tl.abs(values), 1) + tl.sum(values * 0.0, 1)  # the sum keeps a NaN, which a maximum drops
    steps = values * tl.div_rn(127.0, tl.maximum(peak, 1e-30))[:, None]
    tl.store(out.codes + offsets, tl.floor(steps + 0.5).to(tl.int8), real[:, None])
    tl.store(out.scales + group, peak * (1 / 127), real)


def round_inputs(ops: Launcher, x: Tensor, group: int) -> Rounded:
    groups = x.numel() // group
    out = Rounded(ops.empty(x.numel(), dtype=torch.int8), ops.empty(groups, dtype=torch.float32))
    ops.launch(_round, (cdiv(x.numel(), VALUES),), x, out, groups, group, VALUES // group, overlap=False)
    return out


@triton.jit
def rounded_product(
    x: Rounded, starts: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, units: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `product`, of all inputs. `starts` counts the inputs before each row. A group's sum is an exact integer."""
    OUTPUTS: tl.constexpr = TILE.outputs
    GROUP: tl.constexpr = FORM.group
    WORDS: tl.constexpr = FORM.words
    FIELDS: tl.constexpr = 16 // FORM.bits
    output, word = tile * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, WORDS)
    strip, within = output // 32, output % 32
    data += (strip * units * (32 * WORDS) + within * WORDS)[:, None] + word[None, :]
    codes, row_scales = x.codes + starts[None, :] + word[:, None], x.scales + starts // GROUP
    total = tl.zeros((OUTPUTS, starts.shape[0]), tl.float32)
    for unit in tl.range(0, units, num_stages=TILE.stages):
        words = tl.load(data)
        term = tl.zeros(total.shape, tl.int32)
        for field in tl.static_range(FIELDS):
            if FORM.bits == 8:
                values = words >> (8 * field)
            else:  # the code goes in the top of the byte, where it is 16 times its value
                values = ((words << 4 if field == 0 else words >> (4 * field - 4)) & 0xF0) ^ 0x80
            inputs = tl.load(codes + field * WORDS, real[None, :], 0)
            term = tl.dot(values.to(tl.int8), inputs, term, out_dtype=tl.int32)
            if (field + 1) * WORDS % GROUP == 0 or field == FIELDS - 1:
                group = (unit * FIELDS + field) * WORDS // GROUP
                scale = load_scale(scales, (strip * (units * FIELDS * WORDS // GROUP) + group) * 32 + within)
                row_scale = tl.load(row_scales + group, real, 0.0) * (1.0 if FORM.bits == 8 else 1 / 16)
                total = tl.fma(term.to(tl.float32) * scale[:, None], row_scale[None, :], total)
                term = tl.zeros_like(term)
        data += 32 * WORDS
        codes += FIELDS * WORDS
    return total
