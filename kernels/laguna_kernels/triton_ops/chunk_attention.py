"""Flash attention for a prefill chunk, over keys staged as plain rows.

Key tiles start at fixed positions, so a row's result does not depend on where its chunk begins. A long context is
staged one segment at a time with the softmax state carried between them, which bounds the memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import PAGE, Cache, Chunk, Queries, WindowCache, window_start
from laguna_kernels.triton_ops import tiles
from laguna_kernels.triton_ops.launch import Launcher, await_inputs, cdiv
from laguna_kernels.triton_ops.records import HeadShape, stage
from laguna_kernels.triton_ops.step_attention import LOG2_E, NO_KEY_YET

SEGMENT = 16384


class Buffers(NamedTuple):
    queries: tl.tensor
    gates: tl.tensor
    staged: tl.tensor
    out: tl.tensor
    totals: tl.tensor | None  # with `state`, the softmax that is carried from one segment to the next
    state: tl.tensor | None


@triton.jit
def _take_keys(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, begin: tl.tensor, end: tl.tensor, limit: tl.tensor,
    positions: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor, scale: float,
    KEYS: tl.constexpr, WINDOW: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    DIM: tl.constexpr = q.shape[1]
    key = tl.arange(0, KEYS)
    offsets = key[:, None] * DIM + tl.arange(0, DIM)[None, :]
    for first in range(begin, end, KEYS):
        if MASKED:
            staged = (first + key < limit)[:, None]
            k, v = (
                tl.load(keys + first * DIM + offsets, staged, 0.0),
                tl.load(values + first * DIM + offsets, staged, 0.0),
            )
        else:
            k, v = tl.load(keys + first * DIM + offsets), tl.load(values + first * DIM + offsets)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            age = positions[:, None] - (first + key)[None, :]
            visible = age >= 0
            if WINDOW > 0:
                visible &= age < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(peak - higher)
        peak, mass = higher, tl.fma(mass, fade, tl.sum(shares, 1))
        total = tl.dot(shares.to(q.dtype), v, total * fade[:, None], input_precision="ieee")
    return peak, mass, total


@triton.jit(do_not_specialize=["rows", "start", "limit", "resumes", "pauses"])
def _attend_chunk(
    buffers: Buffers, rows: int, start: int, limit: int, length: int, resumes: int, pauses: int, scale: float,
    HEADS: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Positions count from the first staged key: the chunk begins at `start`, and `limit` keys are staged."""
    GROUP: tl.constexpr = HEADS.group
    DIM: tl.constexpr = HEADS.dim
    ROWS: tl.constexpr = TILE.rows
    KEYS: tl.constexpr = TILE.outputs
    queries, gates, staged, out, totals, state = buffers
    await_inputs(OVERLAP)
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # the longest rows first
    pair, dim = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    real, positions = pair < rows * GROUP, start + pair // GROUP
    vector = (pair // GROUP * HEADS.kv + head) * GROUP + pair % GROUP
    q = tl.load(queries + vector[:, None] * DIM + dim, real[:, None], 0.0)
    peak, mass = tl.full((ROWS,), NO_KEY_YET, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, DIM), tl.float32)
    if buffers.totals is not None:
        carried = pair < rows * GROUP * resumes
        peak, mass = tl.load(state + vector * 2, carried, NO_KEY_YET), tl.load(state + vector * 2 + 1, carried, 0.0)
        total = tl.load(totals + vector[:, None] * DIM + dim, carried[:, None], 0.0)

    keys = staged + head * 2 * length * DIM
    values = keys + length * DIM
    earliest = start + tile * ROWS // GROUP
    end = tl.minimum(start + (tile * ROWS + ROWS - 1) // GROUP + 1, limit)
    if WINDOW > 0:
        begin = tl.maximum(earliest - WINDOW + 1, 0) // KEYS * KEYS
    else:
        begin = tl.maximum(tl.minimum(earliest + 1, limit), 0) // KEYS * KEYS
        peak, mass, total = _take_keys(
            q, keys, values, 0, begin, limit, positions, peak, mass, total, scale, KEYS, 0, False
        )
    peak, mass, total = _take_keys(
        q, keys, values, begin, end, limit, positions, peak, mass, total, scale, KEYS, WINDOW, True
    )

    if buffers.totals is not None:  # noqa: SIM102 (the outer test is resolved at compile time)
        if pauses != 0:
            tl.store(state + vector * 2, peak, real)
            tl.store(state + vector * 2 + 1, mass, real)
            tl.store(totals + vector[:, None] * DIM + dim, total, real[:, None])
            return
    gated = total * (tl.load(gates + vector, real, 0.0) / tl.maximum(mass, 1e-30))[:, None]
    tl.store(out + vector[:, None] * DIM + dim, gated.to(out.dtype.element_ty), real[:, None])


def attend_chunk(ops: Launcher, queries: Queries, cache: Cache, chunk: Chunk) -> Tensor:
    rows, heads, dim = queries.values.shape
    kv, end = cache.records.shape[-2], chunk.start + rows
    if isinstance(cache, WindowCache):
        window, segments = cache.window, range(window_start(chunk.start, cache.window), end, end)
    else:
        window, segments = 0, range(chunk.shift if cache.streamed is None else 0, end, SEGMENT)
    tile = tiles.chunk_attention_tile(ops.card, window)
    out, totals, state = ops.empty(rows, heads * dim), None, None
    if not window:
        # Always passed, so that one compiled kernel serves contexts of one segment and of many.
        carried = rows * heads if len(segments) > 1 else 1
        totals, state = ops.empty(carried, dim, dtype=torch.float32), ops.empty(carried, 2, dtype=torch.float32)
    for first in segments:
        last = min(first + segments.step, end)
        staged = queries.window
        if staged is None:
            pages = range(first // PAGE, cdiv(last, PAGE))
            staged = stage(ops, cache, chunk.slot, pages, chunk.shift // PAGE, len(pages) * PAGE, dim)
        ops.launch(
            _attend_chunk, (cdiv(rows * heads // kv, tile.rows), kv),
            Buffers(queries.values, queries.gates, staged, out, totals, state), rows, chunk.start - first,
            last - first, staged.shape[2], int(first > segments.start), int(last < end), dim**-0.5 * LOG2_E,
            HeadShape(kv, heads // kv, dim), window, tile,
            num_warps=tile.warps, num_stages=tile.stages, overlap=False,
        )  # fmt: skip
    return out
