"""The product's loop for NVFP4.

A code has two significant bits and its scale four, so their product is exact in bfloat16. No weight is rounded, in a
cycle or a prefill, and the matrix's own scale waits for the sum.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def weights_ptx(field: int) -> str:
    """`_weights` for two words at once. $1 is `words` and $2 is `scale`."""
    byte, nibble = field // 2 * 8, field % 2 * 4
    steps = [f"shr.u32 a, $1, {byte}", f"and.b32 a, a, {0xF000F << nibble}", f"mul.lo.u32 a, a, {0x1040 >> nibble}"]
    steps += ["and.b32 a, a, 0x81c081c0", "mov.b32 zero, 0x80008000", "fma.rn.bf16x2 $0, a, $2, zero"]
    return "{.reg .b32 a, zero; " + "; ".join(steps) + ";}"


@triton.jit
def _weights(words: tl.tensor, scale: tl.tensor, FIELD: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """One field's codes times `scale`, a bfloat16's bits. Moved into a bfloat16, a code is 2**-126 of its value."""
    if NATIVE:
        values = tl.inline_asm_elementwise(
            weights_ptx(FIELD), "=r,r,r", [words, scale.to(tl.int16)], tl.bfloat16, is_pure=True, pack=2
        )
    else:  # by way of float16, since some cards flush a float32 that small to zero
        codes = (words >> (FIELD * 4)) & 15
        code = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        values = code * ((scale << 16).to(tl.float32, bitcast=True) * 2.0**-112)
    return values


@triton.jit
def nvfp4_product(
    x_rows: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, first: tl.tensor, count: tl.tensor, units: tl.tensor, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each bit field of a unit's 32 words holds two groups. The even groups' scales make one word, the odd another."""
    dtype: tl.constexpr = x_rows.dtype.element_ty
    output, word = tile * TILE.outputs + tl.arange(0, TILE.outputs)[:, None], tl.arange(0, 32)
    strip, within = output // 32, output % 32
    data += ((strip * units + first) * 32 + within) * 32 + word[None, :]
    scales += strip * (units // 2 * 5 * 32) + within
    pairs = (scales + tl.arange(0, 2)[None, :] * 32)[:, :, None]
    x = x_rows[None, :] + (first * 128 + word)[:, None]
    whole = tl.load(scales + 4 * 32).to(tl.float32, bitcast=True)  # the same in every block
    total = tl.zeros((output.shape[0], x_rows.shape[0]), tl.float32)
    for unit in tl.range(first, first + count, num_stages=TILE.stages):
        words, both = tl.load(data), tl.load(pairs + (unit // 2 * 5 + unit % 2 * 2) * 32)
        four = tl.reshape(tl.broadcast_to(both, (output.shape[0], 2, 16)), words.shape)
        for field in tl.static_range(4):
            two = (four << 4 if field % 2 == 0 else four >> 4) & 0x0FF00FF0 | 0x70007000
            weights = _weights(words, two >> (field // 2 * 16), field, TILE.native).to(dtype)
            total = tl.dot(weights, tl.load(x + field * 32, real[None, :], 0.0), total, input_precision="ieee")
        data += 32 * 32
        x += 128
    return total * whole
