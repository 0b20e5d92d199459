"""Attention for a few rows of each sequence, straight from the ring, the pool or the archive.

Split s takes the pages whose number is s modulo the number of splits. The grid therefore never changes with the
context, and a row meets its keys in the same order whichever rows share its tile: a page that it cannot see leaves
its sums exactly as they were.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Cache, Queries, Ring, Rows
from laguna_kernels.triton_ops import tiles
from laguna_kernels.triton_ops.launch import (
    COUNT,
    FIELDS,
    LANE,
    PAGE,
    SHIFT,
    START,
    Launcher,
    await_inputs,
    cdiv,
    power_of_two,
)
from laguna_kernels.triton_ops.records import (
    archive_arguments,
    archived_record,
    cache_arguments,
    record_scales,
    resident_record,
)

LOG2_E = 1.4426950408889634
NO_KEY_YET = tl.constexpr(-1e30)  # finite, so that a masked page gives no NaN


@triton.jit
def _first_page(position: tl.tensor, shift: tl.tensor, WINDOW: tl.constexpr, STREAMED: tl.constexpr) -> tl.tensor:
    if WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    else:
        first = shift * 0 if STREAMED else shift
    return first // PAGE


@triton.jit
def _next_page(first: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """The split's first page at or after `first`."""
    return first + (split + SPLITS - first % SPLITS) % SPLITS


@triton.jit
def _take_page(
    q: tl.tensor, record: tl.tensor, ages: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor,
    scale: float, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One step of online softmax. `ages` is how far each query is past the page's first position."""
    DIM: tl.constexpr = q.shape[1]
    slot, dim = tl.arange(0, PAGE), tl.arange(0, DIM)
    keys = tl.load(record + slot[None, :] * DIM + dim[:, None])
    values = tl.load(record + (PAGE + slot[:, None]) * DIM + dim[None, :])
    scores = tl.dot(q, keys.to(q.dtype), input_precision="ieee") * scale
    if record.dtype.element_ty == tl.int8:
        scores *= tl.load(record_scales(record, DIM) + slot)[None, :]
    age = ages[:, None] - slot[None, :]
    visible = age >= 0
    if WINDOW > 0:
        visible &= age < WINDOW
    scores = tl.where(visible, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    mass = tl.fma(mass, fade, tl.sum(shares, 1))
    if record.dtype.element_ty == tl.int8:
        shares *= tl.load(record_scales(record, DIM) + PAGE + slot)[None, :]
    return higher, mass, tl.dot(shares.to(q.dtype), values.to(q.dtype), total * fade[:, None], input_precision="ieee")


@triton.jit(do_not_specialize=["width"])
def _attend_split(
    queries: tl.tensor, control: tl.tensor, partial: tl.tensor, log_mass: tl.tensor, width: int, scale: float,
    pages: tl.tensor, addresses: tl.tensor, pages_stride: int, layer_offset: int,
    records: tl.tensor, table: tl.tensor, lane_stride: int, head_stride: int, PLACE: tl.constexpr,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr,
    STAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    WINDOW: tl.constexpr = PLACE[0]
    tile, split, head, sequence = tl.program_id(0), tl.program_id(1) // KV, tl.program_id(1) % KV, tl.program_id(2)
    control += sequence * FIELDS
    lane, start = tl.load(control + LANE), tl.load(control + START)
    count, shift = tl.load(control + COUNT), tl.load(control + SHIFT)
    first = _next_page(_first_page(start, shift, WINDOW, pages is not None), split, SPLITS)
    end = tl.cdiv(start + count, PAGE)
    if (tile * TILE >= count * GROUP) | (first >= end):
        return
    # A tile's rows are (position, query head) pairs of one KV head.
    pair, dim = tile * TILE + tl.arange(0, TILE), tl.arange(0, DIM)
    real, positions = pair < count * GROUP, start + pair // GROUP
    vector = ((sequence * width + pair // GROUP) * KV + head) * GROUP + pair % GROUP
    q = tl.load(queries + vector[:, None] * DIM + dim[None, :], real[:, None], 0.0)
    peak, mass = tl.full((TILE,), NO_KEY_YET, tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)
    dropped = shift // PAGE
    if pages is not None:
        for page in tl.range(first, dropped, SPLITS, num_stages=STAGES):
            offset = layer_offset + head * PLACE[3]
            record = archived_record(records, pages + lane * pages_stride, addresses, page, offset)
            peak, mass, total = _take_page(q, record, positions - page * PAGE, peak, mass, total, scale, WINDOW)
        first = _next_page(dropped, split, SPLITS)
    for page in tl.range(first, end, SPLITS, num_stages=STAGES):
        record = resident_record(records, table, lane_stride, head_stride, lane, head, page, dropped, PLACE)
        peak, mass, total = _take_page(q, record, positions - page * PAGE, peak, mass, total, scale, WINDOW)
    slot, mass = vector * SPLITS + split, tl.maximum(mass, 1e-30)
    mean = (total / mass[:, None]).to(partial.dtype.element_ty)
    tl.store(partial + slot[:, None] * DIM + dim[None, :], mean, real[:, None])
    tl.store(log_mass + slot, peak + tl.log2(mass), real)


@triton.jit(do_not_specialize=["width"])
def _merge(
    partial: tl.tensor, log_mass: tl.tensor, gates: tl.tensor, control: tl.tensor, out: tl.tensor, width: int,
    WINDOW: tl.constexpr, STREAMED: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row, split, dim = tl.program_id(1), tl.arange(0, PADDED), tl.arange(0, DIM)
    vector = row * tl.num_programs(0) + tl.program_id(0)
    control += row // width * FIELDS
    position, shift = tl.load(control + START) + row % width, tl.load(control + SHIFT)
    real = row % width < tl.load(control + COUNT)
    first = _next_page(_first_page(position, shift, WINDOW, STREAMED), split, SPLITS)
    used = real & (split < SPLITS) & (first <= position // PAGE)
    slot = vector * SPLITS + split
    logs = tl.load(log_mass + slot, used, NO_KEY_YET)
    means = tl.load(partial + slot[:, None] * DIM + dim[None, :], used[:, None], 0.0).to(tl.float32)
    gate = tl.load(gates + vector, real, 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(means * shares[:, None], 0) * (gate / tl.sum(shares))
    tl.store(out + vector * DIM + dim, merged.to(out.dtype.element_ty))


def attend_step(ops: Launcher, queries: Queries, cache: Cache, rows: Rows) -> Tensor:
    total, heads, dim = queries.values.shape
    kv, window = cache.records.shape[-2], cache.window if isinstance(cache, Ring) else 0
    tile = tiles.step_attention_tile(ops.card, window)
    partial = ops.empty(total, heads, tile.splits, dim)
    log_mass = ops.empty(total, heads, tile.splits, dtype=torch.float32)
    archive = archive_arguments(cache)
    ops.launch(
        _attend_split, (cdiv(rows.width * heads // kv, tile.rows), tile.splits * kv, rows.control.shape[0]),
        queries.values, rows.control, partial, log_mass, rows.width, dim**-0.5 * LOG2_E,
        *archive, *cache_arguments(cache), kv, heads // kv, dim, tile.rows, tile.splits, tile.stages,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    out = ops.empty(total, heads * dim)
    ops.launch(
        _merge, (heads, total), partial, log_mass, queries.gates, rows.control, out, rows.width,
        window, archive[0] is not None, dim, tile.splits, power_of_two(tile.splits), num_warps=1,
    )  # fmt: skip
    return out
