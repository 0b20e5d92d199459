"""QK norm, RoPE, the output gate and the cache write, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Cache, Heads, Queries, Rows, WindowCache, power_of_two
from laguna_kernels.triton_ops.launch import (
    CHUNK,
    COUNT,
    FIELDS,
    FIRST,
    OFFSET,
    PAGE,
    SHIFT,
    SLOT,
    START,
    Launcher,
    await_inputs,
)
from laguna_kernels.triton_ops.norm import load_parts
from laguna_kernels.triton_ops.records import HeadShape, Resident, record_scales, resident, resident_record, stage


class Projection(NamedTuple):
    parts: tl.tensor
    term_stride: int
    row_stride: int
    angles: tl.tensor
    q_norm: tl.tensor | None
    k_norm: tl.tensor | None
    eps: float


class Outputs(NamedTuple):
    queries: tl.tensor
    gates: tl.tensor
    window: tl.tensor | None


@triton.jit(do_not_specialize=["width"])
def _angles(
    frequencies: tl.tensor, control: tl.tensor, out: tl.tensor, width: int, factor: float,
    HALF: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row, index = tl.program_id(0), tl.arange(0, PADDED)
    position = tl.load(control + row // width * FIELDS + START) + row % width
    angle = position.to(tl.float32) * tl.load(frequencies + index, index < HALF, 0.0)
    tl.store(out + row * 2 * HALF + index, tl.cos(angle) * factor, index < HALF)
    tl.store(out + row * 2 * HALF + HALF + index, tl.sin(angle) * factor, index < HALF)


@triton.jit(do_not_specialize=["width"])
def _store(
    source: Projection, control: tl.tensor, width: int, out: Outputs, staging: tl.tensor, window_length: int,
    cache: Resident, PLACE: tl.constexpr, HEADS: tl.constexpr, TERMS: tl.constexpr, VECTORS: tl.constexpr,
    HALF: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row's key, value and group of queries as the vectors of one tile."""
    KV: tl.constexpr = HEADS.kv
    GROUP: tl.constexpr = HEADS.group
    DIM: tl.constexpr = HEADS.dim
    parts, term_stride, row_stride, angles, q_norm, k_norm, eps = source
    row, head = tl.program_id(0), tl.program_id(1)
    vector, dim = tl.arange(0, VECTORS)[:, None], tl.arange(0, DIM)[None, :]
    is_value, is_query, exists = vector == 1, (vector >= 2) & (vector < GROUP + 2), vector < GROUP + 2
    rotates = dim < 2 * HALF
    partner = tl.where(rotates, (dim + HALF) % (2 * HALF), dim)
    if HALF & (HALF - 1) == 0:
        partner = tl.max_contiguous(tl.multiple_of(partner, (1, HALF)), (1, HALF))
    if source.q_norm is not None:
        gain = tl.where(is_query, tl.load(q_norm + dim), tl.load(k_norm + dim)).to(tl.float32)
        partner_gain = tl.where(is_query, tl.load(q_norm + partner), tl.load(k_norm + partner)).to(tl.float32)
    cos = tl.load(angles + row * 2 * HALF + dim % HALF, rotates, 1.0)
    sin = tl.load(angles + row * 2 * HALF + HALF + dim % HALF, rotates, 0.0)
    control += row // width * FIELDS
    slot, count, offset = tl.load(control + SLOT), tl.load(control + COUNT), row % width
    start, dropped = tl.load(control + START), tl.load(control + SHIFT) // PAGE
    position, page = start + offset, tl.where(offset < count, (start + offset) // PAGE, dropped)
    record = resident_record(cache, PLACE, slot, head, page, dropped)
    await_inputs(OVERLAP)

    query_head = head * GROUP + vector - 2
    fused = parts + row * row_stride + tl.where(vector < 2, vector * KV + head, 2 * KV + query_head) * DIM
    plain = load_parts(fused + dim, exists, term_stride, TERMS)
    x, other = plain, load_parts(fused + partner, exists, term_stride, TERMS)
    gate = tl.full((VECTORS, 1), 1.0, tl.float32)
    if source.q_norm is not None:
        raw = load_parts(parts + row * row_stride + (2 + GROUP) * KV * DIM + query_head, is_query, term_stride, TERMS)
        gate = tl.maximum(raw, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(raw)))
        size = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x, other = x * size * gain, other * size * partner_gain
    x = tl.where(is_value, plain, x * cos + other * tl.where(dim < HALF, -sin, sin))
    if offset >= count:
        return
    from_end = tl.zeros_like(vector) + count - offset

    if GROUP > 0:
        rounded = x.to(out.queries.dtype.element_ty)
        tl.store(out.queries + (row * KV * GROUP + query_head) * DIM + dim, rounded, is_query)
        tl.store(out.gates + row * KV * GROUP + query_head, gate, is_query)
        if out.window is not None:
            entry = staging + tl.load(control + CHUNK) * FIELDS
            index = (head * 2 + vector) * window_length + tl.load(entry + OFFSET) + position - tl.load(entry + FIRST)
            tl.store(out.window + index * DIM + dim, rounded, vector < 2)

    index, kept = vector * PAGE + position % PAGE, vector < 2
    if PLACE.window > 0:
        kept &= from_end <= PLACE.ring_pages * PAGE  # a chunk longer than the ring leaves only its end
    if record.dtype.element_ty == tl.int8:
        step = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-20) / 127
        tl.store(record_scales(record, DIM) + index, step, kept)
        x = tl.floor(x / step + 0.5)
    tl.store(record + index * DIM + dim, x.to(record.dtype.element_ty), kept)


class RopeOps(Launcher):
    def angles(self, frequencies: Tensor, factor: float, rows: Rows) -> Tensor:
        half = frequencies.shape[0]
        out = self.empty(rows.total, 2, half, dtype=torch.float32)
        self.launch(
            _angles, (rows.total,), frequencies, rows.control, out, rows.width, factor, half, power_of_two(half),
            num_warps=2,
        )  # fmt: skip
        return out

    def store(self, parts: Tensor, heads: Heads, angles: Tensor, cache: Cache, rows: Rows) -> Queries:
        total, group = rows.total, heads.queries // heads.kv
        queries = self.empty(total, heads.queries, heads.dim)
        gates = self.empty(total, heads.queries, dtype=torch.float32)
        window, table, length = None, None, 0
        if rows.prefill and isinstance(cache, WindowCache) and group:
            (staging,) = rows.stagings[cache.window]
            window, table, length = stage(self, cache, staging, heads.dim), staging.table, staging.positions
        source = Projection(parts, parts.stride(0), parts.stride(1), angles, heads.q_norm, heads.k_norm, heads.eps)
        out = Outputs(queries, gates, window)
        self.launch(
            _store, (total, heads.kv), source, rows.control, rows.width, out, table, length, *resident(cache),
            HeadShape(heads.kv, group, heads.dim), parts.shape[0], power_of_two(group + 2), heads.rotated // 2,
            num_warps=1 if rows.prefill else 8, overlap=not rows.prefill,
        )  # fmt: skip
        return Queries(queries, gates, window)
