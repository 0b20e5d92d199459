"""Scoring runs and pages by the sketch of their keys.

The products with the codes are of integers, and every other sum has one order, so a row's scores have the same bits
whichever rows share its tile. Logarithms are to base 2.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels import flash, layout
from laguna_kernels.layout import PagedCache, Rows, Sketch
from laguna_kernels.triton_ops import tiles
from laguna_kernels.triton_ops.launch import (
    COUNT,
    FIELDS,
    LOCAL_RUNS,
    PAGE,
    PINNED,
    RUN,
    RUNS_PER_PAGE,
    SHIFT,
    SLOT,
    START,
    Launcher,
    await_inputs,
    cdiv,
)
from laguna_kernels.triton_ops.product import load_scale
from laguna_kernels.triton_ops.records import HeadShape, Resident, Streamed, host_record, resident, streamed
from laguna_kernels.triton_ops.sketch import rotate
from laguna_kernels.triton_ops.step_attention import LOG2_E, NO_KEY_YET

# A page's keys are centred on their mean, so its best key scores about 0 or more. This offset then does the work of a
# running maximum. A run's mass is capped at 2 ** 184 times that of its page's mean key.
OFFSET = tl.constexpr(64.0)
MOST_LOG = tl.constexpr(120.0)
MOST_MASS = tl.constexpr(2.0**120)
LEAST_MASS = tl.constexpr(2.0**-120)
RANK_SHIFT, RANK_BASE, TOP_RANK = map(tl.constexpr, (flash.RANK_SHIFT, flash.RANK_BASE, flash.TOP_RANK))
PAGE_TILE = 64  # of every kernel here, so that each reads only tiles that were written


class Rotated(NamedTuple):
    """The scoring rows' queries, as the sketch needs them: [rows, heads, ...]."""

    vectors: Tensor  # for the means
    codes: Tensor  # int8, for the codes
    steps: Tensor  # float32: the size of a code's unit, halved
    positions: Tensor  # int32 [rows]; -1 for a row that does not choose


class Masses(NamedTuple):
    """Unnormalised attention: [rows, heads, ...]."""

    pages: Tensor  # float32 [..., pages]: its log
    bases: Tensor | None  # float32 [..., pages]: the log of the unit in which the page's runs are given
    runs: Tensor | None  # [..., RUNS_PER_PAGE, pages]
    totals: Tensor  # float32: the log of all of it


@triton.jit
def older_runs(position: tl.tensor) -> tl.tensor:
    return position // RUN + 1 - LOCAL_RUNS


@triton.jit
def choosing_position(control: tl.tensor, row: tl.tensor, width: int) -> tl.tensor:
    """Of a cycle's row, or -1 if it is padding or within the pool."""
    control += row // width * FIELDS
    chooses = (row % width < tl.load(control + COUNT)) & (tl.load(control + SHIFT) > 0)
    return tl.where(chooses, tl.load(control + START) + row % width, -1)


@triton.jit(do_not_specialize=["width", "first"])
def _rotate_queries(
    queries: tl.tensor, control: tl.tensor, out: tl.tuple, width: int, first: int, scale: float,
    HEADS: tl.constexpr, SAMPLED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A prompt's scoring rows are one in SAMPLED, from position `first` on, each moved to within the chunk."""
    DIM: tl.constexpr = HEADS.dim
    EVERY: tl.constexpr = HEADS.kv * HEADS.group
    await_inputs(OVERLAP)
    row = tl.program_id(0)
    if SAMPLED > 0:
        start = tl.load(control + START)
        source = tl.minimum(tl.maximum(first + row * SAMPLED - start, 0), tl.load(control + COUNT) - 1)
        position = start + source
    else:
        source = row
        position = choosing_position(control, row, width)
    if tl.program_id(1) == 0:
        tl.store(out.positions + row, position)
    if position < 0:
        return
    head = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    dim = tl.arange(0, DIM)[None, :]
    real = head < EVERY
    q = rotate(tl.load(queries + (source * EVERY + head) * DIM + dim, real, 0.0)) * scale
    step = tl.maximum(tl.max(tl.abs(q), 1, keep_dims=True), 1e-20) / 127
    vector = row * EVERY + head
    tl.store(out.vectors + vector * DIM + dim, q.to(out.vectors.dtype.element_ty), real)
    tl.store(out.codes + vector * DIM + dim, tl.floor(q / step + 0.5).to(tl.int8), real)
    tl.store(out.steps + vector, step * 0.5, real)


@triton.jit
def _levels(codes: tl.tensor, FIELD: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """2 * code - 3 for one two-bit field of every byte. That is (2 * code + 125) with its top bit flipped."""
    if NATIVE:
        shift: tl.constexpr = "{.reg .b32 w; " + (
            "shl.b32 w, $1, 1;" if FIELD == 0 else "shr.u32 w, $1, 1;" if FIELD == 1
            else "shr.u32 w, $1, 3;" if FIELD == 2 else "shr.u32 w, $1, 5;"
        )  # fmt: skip
        levels = tl.inline_asm_elementwise(
            shift + "and.b32 w, w, 0x06060606; add.u32 w, w, 0x7d7d7d7d; xor.b32 $0, w, 0x80808080;}",
            "=r,r", [codes], tl.int8, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        levels = (2 * ((codes.to(tl.int32) >> (2 * FIELD)) & 3) - 3).to(tl.int8)
    return levels


@triton.jit(do_not_specialize=["width"])
def _score(
    queries: Rotated, control: tl.tensor, host: Streamed, sketch: Sketch, out: tl.tuple, width: int, capacity: int,
    HEADS: tl.constexpr, TILE: tl.constexpr, NATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are one key from each of its pages, so that a run's sum stays in one thread."""
    KV: tl.constexpr = HEADS.kv
    GROUP: tl.constexpr = HEADS.group
    DIM: tl.constexpr = HEADS.dim
    PAGES: tl.constexpr = TILE.outputs
    PAIRS: tl.constexpr = TILE.rows
    BYTES: tl.constexpr = DIM // 4
    DEPTH: tl.constexpr = BYTES if BYTES > 32 else 32  # the least that an integer product takes
    await_inputs(OVERLAP)
    sequence = tl.program_id(2) // KV
    head = tl.program_id(2) % KV
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    row = sequence * width + pair // GROUP
    positions = tl.load(queries.positions + row, pair < width * GROUP, -1)
    older = older_runs(positions)
    last = tl.max(older)
    if tl.program_id(1) * PAGES * RUNS_PER_PAGE >= last:
        return

    real = (positions >= 0)[None, :]
    vector = ((row * KV + head) * GROUP + pair % GROUP)[None, :]
    page = tl.program_id(1) * PAGES + tl.arange(0, PAGES)[:, None]
    table = host.table + tl.load(control + sequence * FIELDS + SLOT) * host.slot_stride
    item = tl.load(table + page, page * RUNS_PER_PAGE < last, 0) * KV + head
    byte = tl.arange(0, DEPTH)
    fields = queries.codes + vector * DIM + byte[:, None]
    used = real & (byte[:, None] < BYTES)
    q0 = tl.load(fields, used, 0)
    q1 = tl.load(fields + BYTES, used, 0)
    q2 = tl.load(fields + 2 * BYTES, used, 0)
    q3 = tl.load(fields + 3 * BYTES, used, 0)
    steps = tl.load(queries.steps + vector, real, 0.0)

    page_codes = sketch.codes + item.to(tl.int64) * (PAGE * BYTES) + byte[None, :] % BYTES
    whole = tl.zeros((PAGES, PAIRS), tl.float32)
    for run in tl.range(0, RUNS_PER_PAGE, num_stages=TILE.stages):
        mass = tl.zeros((PAGES, PAIRS), tl.float32)
        for offset in tl.static_range(RUN):
            key = run * RUN + offset
            codes = tl.load(page_codes + key * BYTES)
            product = tl.dot(_levels(codes, 0, NATIVE), q0, out_dtype=tl.int32)
            product = tl.dot(_levels(codes, 1, NATIVE), q1, product, out_dtype=tl.int32)
            product = tl.dot(_levels(codes, 2, NATIVE), q2, product, out_dtype=tl.int32)
            product = tl.dot(_levels(codes, 3, NATIVE), q3, product, out_dtype=tl.int32)
            size = load_scale(sketch.sizes, item * PAGE + key)
            mass += tl.exp2(tl.fma(product.to(tl.float32) * steps, size, -OFFSET))
        number = page * RUNS_PER_PAGE + run
        mass = tl.where((number > 0) & (number < older[None, :]), tl.minimum(mass, MOST_MASS), 0.0)
        whole += mass
        if out.runs is not None:
            tl.store(
                out.runs + (vector * RUNS_PER_PAGE + run) * capacity + page, mass.to(out.runs.dtype.element_ty), real
            )

    dim = tl.arange(0, DIM)
    means = tl.load(sketch.means + item * DIM + dim[None, :])
    q = tl.load(queries.vectors + vector * DIM + dim[:, None], real, 0.0)
    bases = tl.dot(means, q, input_precision="ieee")
    tl.store(out.pages + vector * capacity + page, bases + (tl.log2(tl.maximum(whole, LEAST_MASS)) + OFFSET), real)
    if out.runs is not None:
        tl.store(out.bases + vector * capacity + page, bases, real)


@triton.jit
def _take_logs(logs: tl.tensor, peak: tl.tensor, mass: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, tl.max(logs, 1))
    return higher, tl.fma(mass, tl.exp2(peak - higher), tl.sum(tl.exp2(logs - higher[:, None]), 1))


@triton.jit
def _exact_logs(q: tl.tensor, records: tl.tensor, key: tl.tensor, seen: tl.tensor, scale: float) -> tl.tensor:
    """Of one key of each record."""
    DIM: tl.constexpr = q.shape[1]
    keys = tl.load((records + key * DIM)[None, :] + tl.arange(0, DIM)[:, None], seen[None, :], 0)
    logs = tl.dot(q, keys.to(q.dtype), input_precision="ieee") * scale
    if records.dtype.element_ty == tl.int8:
        logs *= tl.load((records + 2 * PAGE * DIM).to(tl.pointer_type(tl.float32)) + key, seen, 0.0)[None, :]
    return tl.where(seen[None, :], logs, float("-inf"))


@triton.jit(do_not_specialize=["width"])
def _total(
    queries: tl.tensor, positions: tl.tensor, control: tl.tensor, out: Masses, width: int, capacity: int, scale: float,
    host: Streamed, cache: Resident, PLACE: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The first run is often a sink, and the local ones may have most of a head's attention, so both count exactly."""
    KV: tl.constexpr = HEADS.kv
    GROUP: tl.constexpr = HEADS.group
    DIM: tl.constexpr = HEADS.dim
    await_inputs(OVERLAP)
    row = tl.program_id(0)
    head = tl.program_id(1)
    position = tl.load(positions + row)
    if position < 0:
        return
    control += row // width * FIELDS
    slot = tl.load(control + SLOT)
    source = row // width * width + position - tl.load(control + START)
    member = tl.arange(0, 16)
    real = member < GROUP
    own = queries + ((source * KV + head) * GROUP + member[:, None]) * DIM
    q = tl.load(own + tl.arange(0, DIM)[None, :], real[:, None], 0.0)
    peak = tl.full((16,), NO_KEY_YET, tl.float32)
    mass = tl.zeros((16,), tl.float32)

    key = tl.arange(0, 32)
    offset = host.layer_offset + head * PLACE.record
    first = host_record(cache.records, host.table + slot * host.slot_stride, host.addresses, 0, offset)
    peak, mass = _take_logs(_exact_logs(q, first, key, key < RUN, scale), peak, mass)

    older = older_runs(position)
    table = cache.table + slot * cache.slot_stride - tl.load(control + SHIFT) // PAGE
    for skipped in tl.static_range(0, LOCAL_RUNS * RUN, PAGE):
        local = older * RUN + skipped + tl.arange(0, PAGE)
        physical = tl.load(table + tl.minimum(local, position) // PAGE).to(tl.int64)
        records = cache.records + physical * PLACE.page_stride + head * PLACE.record
        peak, mass = _take_logs(_exact_logs(q, records, local % PAGE, local <= position, scale), peak, mass)

    vector = (row * KV + head) * GROUP + member
    pages = tl.cdiv(older, RUNS_PER_PAGE)
    for start in range(0, pages, 512):
        page = start + tl.arange(0, 512)[None, :]
        logs = tl.load(out.pages + vector[:, None] * capacity + page, real[:, None] & (page < capacity), 0.0)
        peak, mass = _take_logs(tl.where(page < pages, logs, float("-inf")), peak, mass)
    tl.store(out.totals + vector, peak + tl.log2(mass), real)


@triton.jit(do_not_specialize=["width"])
def _rank(
    masses: Masses, control: tl.tensor, ranks: tl.tensor, width: int, capacity: int,
    KV: tl.constexpr, GROUP: tl.constexpr, PAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    head = tl.program_id(1)
    row = tl.program_id(2)
    older = older_runs(choosing_position(control, row, width))
    if tl.program_id(0) * PAGES * RUNS_PER_PAGE >= older:
        return
    page = tl.program_id(0) * PAGES + tl.arange(0, PAGES)[:, None]
    run = tl.arange(0, RUNS_PER_PAGE)[None, :]
    number = page * RUNS_PER_PAGE + run
    if masses is None:
        pinned = tl.load(control + row // width * FIELDS + PINNED)
        rank = tl.where(number < pinned * RUNS_PER_PAGE, TOP_RANK, 0)
    else:
        share = tl.zeros((PAGES, RUNS_PER_PAGE), tl.float32)
        for member in tl.static_range(GROUP):
            vector = (row * KV + head) * GROUP + member
            unit = tl.load(masses.bases + vector * capacity + page) + (OFFSET - tl.load(masses.totals + vector))
            mass = tl.load(masses.runs + (vector * RUNS_PER_PAGE + run) * capacity + page).to(tl.float32)
            share = tl.fma(mass, tl.exp2(tl.minimum(unit, MOST_LOG)), share)
        rank = (share.to(tl.int32, bitcast=True) >> RANK_SHIFT) - RANK_BASE
        rank = tl.where(number == 0, TOP_RANK, tl.minimum(tl.maximum(rank, 0), TOP_RANK - 1))
    rank = tl.where(number < older, rank, 0)
    tl.store(ranks + (row * KV + head) * capacity * RUNS_PER_PAGE + number, rank.to(tl.int16))


@triton.jit(do_not_specialize=["first_tile"])
def _page_shares(
    masses: Masses, shares: tl.tensor, first_tile: int, capacity: int,
    KV: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, PAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Of the pages that are older than the local ones of every row of the tile."""
    await_inputs(OVERLAP)
    head = tl.program_id(1)
    tile = tl.program_id(2)
    page = tl.program_id(0) * PAGES + tl.arange(0, PAGES)
    scored = page < first_tile + tile - LOCAL_RUNS // RUNS_PER_PAGE
    share = tl.zeros((PAGES,), tl.float32)
    for row in range(ROWS):
        for member in tl.static_range(GROUP):
            vector = ((tile * ROWS + row) * KV + head) * GROUP + member
            logs = tl.load(masses.pages + vector * capacity + page, scored, float("-inf"))
            share += tl.exp2(logs - tl.load(masses.totals + vector))
    tl.store(shares + (tile * KV + head) * capacity + page, share)


def page_capacity(pages: int) -> int:
    return cdiv(pages, PAGE_TILE) * PAGE_TILE


def _masses(
    ops: Launcher, queries: Tensor, cache: PagedCache, rows: Rows, capacity: int, first: int | None = None
) -> Masses:
    """With `first`, the rows are sampled from one chunk, and only their pages are scored."""
    assert cache.selection is not None and cache.selection.sketch is not None
    _, heads, dim = queries.shape
    kv = cache.records.shape[1]
    shape = HeadShape(kv, heads // kv, dim)
    assert shape.group <= 16
    scale = dim**-0.5 * LOG2_E
    total = rows.total
    host = streamed(cache)

    def floats(*sizes: int) -> Tensor:
        return ops.empty(total, heads, *sizes, dtype=torch.float32)

    rotated = Rotated(
        vectors=ops.empty(total, heads, dim),
        codes=ops.empty(total, heads, dim, dtype=torch.int8),
        steps=floats(),
        positions=ops.empty(total, dtype=torch.int32),
    )
    masses = Masses(floats(capacity), None, None, floats())
    if first is None:
        masses = masses._replace(bases=floats(capacity), runs=ops.empty(total, heads, flash.RUNS_PER_PAGE, capacity))
    ops.launch(
        _rotate_queries, (total, cdiv(heads, 16)), queries, rows.control, rotated, rows.width, first or 0, scale,
        shape, 0 if first is None else flash.SAMPLED, overlap=False,
    )  # fmt: skip
    pairs = rows.width * shape.group
    tile = tiles.scoring_tile(ops.card, pairs)
    ops.launch(
        _score, (cdiv(pairs, tile.rows), capacity // tile.outputs, len(rows.control) * kv),
        rotated, rows.control, host, cache.selection.sketch, masses, rows.width, capacity, shape, tile,
        ops.card.native, num_warps=tile.warps, maxnreg=tile.registers, overlap=False,
    )  # fmt: skip
    ops.launch(
        _total, (total, kv), queries, rotated.positions, rows.control, masses, rows.width, capacity, scale,
        host, *resident(cache), shape, num_warps=8, overlap=False,
    )  # fmt: skip
    return masses


def rank_runs(ops: Launcher, queries: Tensor, cache: PagedCache, rows: Rows) -> Tensor:
    """`Choice.ranks`. A row's are written up to the end of a tile."""
    assert cache.selection is not None and cache.host is not None
    kv = cache.records.shape[1]
    capacity = page_capacity(cache.host.table.shape[1])
    masses = None if cache.selection.sketch is None else _masses(ops, queries, cache, rows, capacity)
    ranks = ops.empty(rows.total, kv, capacity * flash.RUNS_PER_PAGE, dtype=torch.int16)
    ops.launch(
        _rank, (capacity // PAGE_TILE, kv, rows.total), masses, rows.control, ranks, rows.width, capacity,
        kv, queries.shape[1] // kv, PAGE_TILE, num_warps=2, overlap=False,
    )  # fmt: skip
    return ranks


def page_shares(ops: Launcher, queries: Tensor, cache: PagedCache, rows: Rows, pages: range) -> Tensor:
    """float32 [tiles, kv heads, pages up to the last], for the tiles of a chunk's rows that lie on these pages."""
    kv = cache.records.shape[1]
    capacity = page_capacity(pages.stop)
    per_tile = layout.PAGE // flash.SAMPLED
    sampled = Rows(rows.control[:1], len(pages) * per_tile)
    masses = _masses(ops, queries, cache, sampled, capacity, first=pages.start * layout.PAGE + flash.SAMPLED - 1)
    shares = ops.empty(len(pages), kv, capacity, dtype=torch.float32)
    ops.launch(
        _page_shares, (capacity // PAGE_TILE, kv, len(pages)), masses, shares, pages.start, capacity,
        kv, queries.shape[1] // kv, per_tile, PAGE_TILE, num_warps=2, overlap=False,
    )  # fmt: skip
    return shares[..., : pages.stop]
