"""The product's loop for GGUF's K-quants.

Codes are exact in bfloat16. A cycle multiplies them as they are and scales each group's sum. A prefill has no room for
a second accumulator, so it scales them in float32 and rounds the weights once.
"""

import triton
import triton.language as tl

from laguna_kernels import block_formats

OFFSET_K = tl.constexpr(block_formats.OffsetK.kernel)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    """The float16 in the low bits."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.constexpr_function
def codes_ptx(kernel: int, extra: int, field: int) -> str:
    """`_codes` for two words at once, by masks, since casts from integers are slow. $1 is `low` and $2 is `high`."""
    steps = [f"shr.u32 a, $1, {field % 4 * 4}", "lop3.b32 a, a, 0x000f000f, 0x43004300, 0xea"]  # 0x4300 | u is 128 + u
    if extra:
        shift, mask = extra * field - 4, ((1 << extra) - 1) * 0x100010
        steps += [f"{'shr.u32' if shift > 0 else 'shl.b32'} b, $2, {abs(shift)}", f"lop3.b32 a, b, {mask}, a, 0xea"]
    if kernel == OFFSET_K.value:  # the 128 is taken off with the group's minimum
        steps.append("mov.b32 $0, a")
    else:
        middle = (0xC300 + (8 << extra)) * 0x10001
        steps += ["mov.b32 b, 0x3f803f80", f"mov.b32 c, {middle}", "fma.rn.bf16x2 $0, a, b, c"]
    return "{.reg .b32 a, b, c; " + "; ".join(steps) + ";}"


@triton.jit
def _codes(low: tl.tensor, high: tl.tensor, FIELD: tl.constexpr, FORM: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """One run of codes, less their middle. Those of `OffsetK` are 128 more instead."""
    EXTRA: tl.constexpr = FORM.bits - 4
    if NATIVE:
        values = tl.inline_asm_elementwise(
            codes_ptx(FORM.kernel, EXTRA, FIELD), "=r,r,r", [low, high], tl.bfloat16, is_pure=True, pack=2
        )
    else:
        codes = (low >> (FIELD % 4 * 4)) & 15
        codes |= ((high >> (EXTRA * FIELD)) & ((1 << EXTRA) - 1)) << 4
        values = codes + 128 if FORM.kernel == OFFSET_K else codes - (8 << EXTRA)
    return values


@triton.jit
def _scale(first: tl.tensor, second: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """A group's own scale, before its block's. Groups 4 to 7 of `OffsetK` are the minimums of 0 to 3."""
    word = first if GROUP < 4 else second
    return ((word << (24 - GROUP % 4 * 8)) >> 24).to(tl.float32)


@triton.jit
def _add_unit(
    total: tl.tensor, x: tl.tensor, real: tl.tensor, rows: tl.tensor, scales: tl.tensor, unit: tl.tensor,
    FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` points at each output's words of this unit, and `scales` at its first scale."""
    RUN: tl.constexpr = x.shape[0]
    dtype: tl.constexpr = x.dtype.element_ty
    word = tl.arange(0, RUN)[None, :]
    low = tl.load(rows + word)
    high = low
    if FORM.bits == 5:
        high = tl.load(rows + 32 + (word // 8 - unit % 2) * (32 * FORM.words) + word % 8)
        high >>= tl.cast(unit % 2 * 8, tl.int16)
    elif FORM.bits == 6:
        high = tl.load(rows + 32 + word)
    own = scales + unit // 2 * 5 * 32
    first, second = tl.load(own + unit % 2 * 64), tl.load(own + unit % 2 * 64 + 32)
    whole = tl.load(own + 4 * 32)
    block = _half(whole) if FORM.kernel == OFFSET_K else whole.to(tl.float32, bitcast=True)
    zeros = tl.zeros_like(total)
    term, sums, scaled = zeros, zeros, zeros
    for field in tl.static_range(128 // RUN):
        if field == 4:
            low = tl.load(rows + RUN + word)
        codes, inputs = _codes(low, high, field, FORM, TILE.native).to(dtype), tl.load(x + field * RUN, real, 0.0)
        scale = _scale(first, second, field * RUN // FORM.group)
        if FORM.kernel == OFFSET_K:
            minimum = _scale(first, second, field * RUN // FORM.group + 4) * _half(whole >> 16)
            scale *= block
            base = (scale * -128 - minimum)[:, None]  # where `codes` is 0
        if TILE.prefill:
            if FORM.kernel == OFFSET_K:
                weights = codes.to(tl.float32) * scale[:, None] + base
            else:
                weights = codes.to(tl.float32) * (scale * block)[:, None]
            total = tl.dot(weights.to(dtype), inputs, total, input_precision="ieee")
        else:
            term = tl.dot(codes, inputs, term, input_precision="ieee")
            if FORM.kernel == OFFSET_K:  # `tl.sum` would add in an order that depends on the number of rows
                sums = tl.dot(tl.full(codes.shape, 1.0, dtype), inputs, sums, input_precision="ieee")
            if (field + 1) * RUN % FORM.group == 0:
                if FORM.kernel == OFFSET_K:
                    total = tl.fma(sums, base, tl.fma(term, scale[:, None], total))
                else:
                    scaled = tl.fma(term, scale[:, None], scaled)
                term, sums = zeros, zeros
    if not (TILE.prefill or FORM.kernel == OFFSET_K):
        total = tl.fma(scaled, block[:, None], total)
    return total


@triton.jit
def block_product(
    x_rows: tl.tensor, real: tl.tensor, data: tl.tensor, scales: tl.tensor,
    tile: tl.tensor, first: tl.tensor, count: tl.tensor, units: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    OUTPUTS: tl.constexpr = TILE.outputs
    RUN: tl.constexpr = 16 if FORM.bits > 4 else FORM.group
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    strip, within = output // 32, output % 32
    data += (((strip * units + first) * 32 + within) * FORM.words)[:, None]
    scales += strip * (units // 2 * 5 * 32) + within
    x = x_rows[None, :] + (first * 128 + tl.arange(0, RUN))[:, None]
    total = tl.zeros((OUTPUTS, x_rows.shape[0]), tl.float32)
    for unit in tl.range(first, first + count, num_stages=TILE.stages):
        total = _add_unit(total, x, real[None, :], data, scales, unit, FORM, TILE)
        data += 32 * FORM.words
        x += 128
    return total
