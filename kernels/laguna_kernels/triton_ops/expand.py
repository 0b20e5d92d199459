"""Unpacks an 8-bit weight once for a whole prefill pass, to the very values that each tile would make of it."""

from dataclasses import replace

import triton
import triton.language as tl

from laguna_kernels.formats import PLAIN
from laguna_kernels.layout import OUTPUT_MULTIPLE, Weight
from laguna_kernels.triton_ops.launch import Launcher, await_inputs, cdiv
from laguna_kernels.triton_ops.packing import STRIP
from laguna_kernels.triton_ops.product import load_scale, unpack


@triton.jit
def _expand(
    data: tl.tensor, scales: tl.tensor, out: tl.tensor, WORDS: tl.constexpr, NATIVE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """One unit of one strip, which has one scale a row, becomes two plain units."""
    await_inputs(OVERLAP)
    dtype: tl.constexpr = out.dtype.element_ty
    unit, within = tl.program_id(0), tl.arange(0, 32)[:, None]
    place = within * WORDS + tl.arange(0, WORDS)[None, :]
    words, scale = tl.load(data + unit * 32 * WORDS + place), load_scale(scales, unit * 32 + within).to(dtype)
    for field in tl.static_range(2):
        tl.store(out + (2 * unit + field) * 32 * WORDS + place, unpack(words, field, 8, NATIVE).to(dtype) * scale)


def expanded(ops: Launcher, weight: Weight) -> Weight:
    strips, (_, units, _, words) = cdiv(weight.outputs, OUTPUT_MULTIPLE) * OUTPUT_MULTIPLE // STRIP, weight.data.shape
    data = ops.empty(strips, 2 * units, STRIP, words)
    ops.launch(_expand, (strips * units,), weight.data, weight.scales, data, words, ops.card.native, overlap=False)
    return replace(weight, data=data, scales=None, format=PLAIN)
