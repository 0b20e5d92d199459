"""Flash attention for a prefill chunk, over keys staged as plain rows.

Key tiles start at fixed positions, so a row's result does not depend on where its chunk begins. A long context is
staged one segment at a time with the softmax state carried between them, which bounds the memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Cache, Queries, Rows, WindowCache
from laguna_kernels.triton_ops import tiles
from laguna_kernels.triton_ops.launch import (
    COUNT,
    FIELDS,
    FIRST,
    LIMIT,
    MAX_CHUNKS,
    OFFSET,
    ROW,
    START,
    Launcher,
    await_inputs,
    cdiv,
)
from laguna_kernels.triton_ops.records import HeadShape, stage
from laguna_kernels.triton_ops.step_attention import LOG2_E, NO_KEY_YET


class Buffers(NamedTuple):
    queries: tl.tensor
    gates: tl.tensor
    staged: tl.tensor
    out: tl.tensor
    totals: tl.tensor | None  # with `state`, the softmax that is carried from one segment to the next
    state: tl.tensor | None


@triton.jit
def take_scores(
    scores: tl.tensor, v: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor, scale: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of online softmax."""
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    shares, fade = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(peak - higher)
    mass = tl.fma(mass, fade, tl.sum(shares, 1))
    total = tl.dot(shares.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
    return higher, mass, total


@triton.jit
def take_keys(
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
        peak, mass, total = take_scores(scores, v, peak, mass, total, scale)
    return peak, mass, total


@triton.jit(do_not_specialize=["resumes", "pauses"])
def _attend_chunk(
    buffers: Buffers, table: tl.tensor, length: int, resumes: int, pauses: int, scale: float,
    HEADS: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Positions count from the first staged key: a chunk begins at `start`, and `limit` keys are staged."""
    GROUP: tl.constexpr = HEADS.group
    DIM: tl.constexpr = HEADS.dim
    ROWS: tl.constexpr = TILE.rows
    KEYS: tl.constexpr = TILE.outputs
    queries, gates, staged, out = buffers.queries, buffers.gates, buffers.staged, buffers.out
    await_inputs(OVERLAP)
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # the longest rows first
    tiles = tl.cdiv(tl.load(table + tl.arange(0, MAX_CHUNKS) * FIELDS + COUNT) * GROUP, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    chunk = tl.sum(before.to(tl.int32))
    if chunk == MAX_CHUNKS:
        return
    entry, tile = table + chunk * FIELDS, tile - tl.sum(tl.where(before, tiles, 0))
    rows, start, limit = tl.load(entry + COUNT), tl.load(entry + START) - tl.load(entry + FIRST), tl.load(entry + LIMIT)
    pair, dim = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    real, positions = pair < rows * GROUP, start + pair // GROUP
    vector = ((tl.load(entry + ROW) + pair // GROUP) * HEADS.kv + head) * GROUP + pair % GROUP
    q = tl.load(queries + vector[:, None] * DIM + dim, real[:, None], 0.0)
    peak, mass = tl.full((ROWS,), NO_KEY_YET, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, DIM), tl.float32)
    if buffers.totals is not None:
        carried = pair < rows * GROUP * resumes
        peak, mass = (
            tl.load(buffers.state + vector * 2, carried, NO_KEY_YET),
            tl.load(buffers.state + vector * 2 + 1, carried, 0.0),
        )
        total = tl.load(buffers.totals + vector[:, None] * DIM + dim, carried[:, None], 0.0)

    keys = staged + (head * 2 * length + tl.load(entry + OFFSET)) * DIM
    values = keys + length * DIM
    earliest = start + tile * ROWS // GROUP
    end = tl.minimum(start + (tile * ROWS + ROWS - 1) // GROUP + 1, limit)
    if WINDOW > 0:
        begin = tl.maximum(earliest - WINDOW + 1, 0) // KEYS * KEYS
    else:
        begin = tl.maximum(tl.minimum(earliest + 1, limit), 0) // KEYS * KEYS
        peak, mass, total = take_keys(
            q, keys, values, 0, begin, limit, positions, peak, mass, total, scale, KEYS, 0, False
        )
    peak, mass, total = take_keys(
        q, keys, values, begin, end, limit, positions, peak, mass, total, scale, KEYS, WINDOW, True
    )

    if buffers.totals is not None:  # noqa: SIM102 (the outer test is resolved at compile time)
        if pauses != 0:
            tl.store(buffers.state + vector * 2, peak, real)
            tl.store(buffers.state + vector * 2 + 1, mass, real)
            tl.store(buffers.totals + vector[:, None] * DIM + dim, total, real[:, None])
            return
    gated = total * (tl.load(gates + vector, real, 0.0) / tl.maximum(mass, 1e-30))[:, None]
    tl.store(out + vector[:, None] * DIM + dim, gated.to(out.dtype.element_ty), real[:, None])


def attend_chunk(ops: Launcher, queries: Queries, cache: Cache, rows: Rows) -> Tensor:
    total, heads, dim = queries.values.shape
    kv, window = cache.records.shape[-2], cache.window if isinstance(cache, WindowCache) else 0
    tile, segments = tiles.chunk_attention_tile(ops.card, window), rows.stagings[window]
    out, totals, state = ops.empty(total, heads * dim), None, None
    if not window:
        # Always passed, so that one compiled kernel serves contexts of one segment and of many.
        carried = total * heads if len(segments) > 1 else 1
        totals, state = ops.empty(carried, dim, dtype=torch.float32), ops.empty(carried, 2, dtype=torch.float32)
    for number, staging in enumerate(segments):
        staged = stage(ops, cache, staging, dim) if queries.window is None else queries.window
        ops.launch(
            _attend_chunk, (cdiv(total * heads // kv, tile.rows) + staging.chunks - 1, kv),
            Buffers(queries.values, queries.gates, staged, out, totals, state), staging.table, staging.positions,
            int(number > 0), int(number + 1 < len(segments)), dim**-0.5 * LOG2_E,
            HeadShape(kv, heads // kv, dim), window, tile, num_warps=tile.warps, num_stages=tile.stages, overlap=False,
        )  # fmt: skip
    return out
