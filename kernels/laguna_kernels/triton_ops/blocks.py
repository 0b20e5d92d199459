"""The product's loop for `block_formats`. Weights are decoded in float32 and rounded once, to the activations' type."""

import triton
import triton.language as tl

from laguna_kernels import block_formats

OFFSET_K, NVFP4 = map(tl.constexpr, (block_formats.OffsetK.kernel, block_formats.Nvfp4.kernel))


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    """The float16 in the low bits."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _group_scale(word: tl.tensor, whole: tl.tensor, BYTE: tl.constexpr, KERNEL: tl.constexpr) -> tl.tensor:
    signed = (word << (24 - 8 * BYTE)) >> 24
    scale = _half((signed & 0x7F) << 7 | (signed & 0x8000)) if KERNEL == NVFP4 else signed.to(tl.float32)
    return (scale * whole.to(tl.float32, bitcast=True))[:, None]


@triton.jit
def add_unit(
    total: tl.tensor, x: tl.tensor, real: tl.tensor, rows: tl.tensor, scales: tl.tensor, unit: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` points at each output's words of this unit, and `scales` at its first scale."""
    EXTRA: tl.constexpr = FORM.bits - 4
    word = tl.arange(0, 32)[None, :]
    low = tl.load(rows[:, None] + word)
    if EXTRA > 0:
        high = tl.load((rows + 32).to(tl.pointer_type(tl.uint8))[:, None] + tl.arange(0, 16 * EXTRA)[None, :])
        if EXTRA == 1:
            high = tl.interleave(high & 15, high >> 4)
    scales += unit // 2 * 5 * 32
    first, second = tl.load(scales + unit % 2 * 64), tl.load(scales + unit % 2 * 64 + 32)
    whole = tl.load(scales + 4 * 32)
    for field in tl.static_range(4):
        codes = (low >> (4 * field)) & 15
        if EXTRA > 0:
            codes |= ((high >> (EXTRA * field)) & ((1 << EXTRA) - 1)).to(tl.int16) << 4
        if FORM.kernel == OFFSET_K:
            scale = _half(whole) * ((first >> (8 * field)) & 255).to(tl.float32)
            minimum = _half(whole >> 16) * ((second >> (8 * field)) & 255).to(tl.float32)
            values = codes.to(tl.float32) * scale[:, None] - minimum[:, None]
        else:
            pair = first if field < 2 else second
            scale = tl.where(
                word < 16,
                _group_scale(pair, whole, field % 2 * 2, FORM.kernel),
                _group_scale(pair, whole, field % 2 * 2 + 1, FORM.kernel),
            )
            if FORM.kernel == NVFP4:
                values = _half((codes & 7) << 9 | (codes & 8) << 12) * scale
            else:
                values = (codes - 32).to(tl.float32) * scale
        inputs = tl.load(x + field * 32, real, 0.0)
        total = tl.dot(values.to(inputs.dtype), inputs, total, input_precision="ieee")
    return total


@triton.jit
def block_product(
    x_rows: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, first: tl.tensor, count: tl.tensor, units: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    OUTPUTS: tl.constexpr = TILE.outputs
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    strip, within = output // 32, output % 32
    data += ((strip * units + first) * 32 + within) * FORM.words
    scales += strip * (units // 2 * 5 * 32) + within
    x = x_rows[None, :] + (first * 128 + tl.arange(0, 32))[:, None]
    total = tl.zeros((OUTPUTS, x_rows.shape[0]), tl.float32)
    for unit in tl.range(first, first + count, num_stages=TILE.stages):
        total = add_unit(total, x, real[None, :], data, scales, unit, FORM)
        data += 32 * FORM.words
        x += 128
    return total
