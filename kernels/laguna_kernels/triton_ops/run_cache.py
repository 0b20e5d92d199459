"""Picking each row's best runs, and bringing them into the pool.

One program decides for each sequence and KV head, so no two programs write the same word. Within it, a barrier
separates each step that writes memory from the next that reads it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels import flash
from laguna_kernels.layout import Choice, PagedCache, Rows, power_of_two
from laguna_kernels.triton_ops.launch import (
    COUNT,
    FIELDS,
    LOCAL_RUNS,
    PAGE,
    RUN,
    RUNS_PER_PAGE,
    SHIFT,
    SLOT,
    START,
    Launcher,
    await_inputs,
    cdiv,
)
from laguna_kernels.triton_ops.records import (
    Resident,
    Streamed,
    host_record,
    record_scales,
    resident,
    resident_record,
    streamed,
)
from laguna_kernels.triton_ops.scoring import TOP_RANK, choosing_position, older_runs

RANK_BITS, FADE, TAIL_PAGES = map(tl.constexpr, (flash.RANK_BITS, flash.FADE, flash.TAIL_PAGES))
UNWANTED, MISSING = tl.constexpr(-2), tl.constexpr(-1)  # in place of a run's line
UNIT = tl.constexpr(16)  # bytes; see `locate`
LONGEST_BLOCK = 8192  # of runs; two counts within a block must fit one word


class Lines(NamedTuple):
    """A `Selection`'s."""

    owners: Tensor
    worth: Tensor
    counts: Tensor
    slot_stride: int


class Moves(NamedTuple):
    """One pass's decisions: int32 [sequences, kv heads, ...]."""

    lines: Tensor  # [..., runs]: where each run is after the copies
    staleness: Tensor  # [..., lines]: -1 for a line that must stay
    sources: Tensor  # [..., lines]: the runs to copy
    targets: Tensor  # [..., lines]: their lines
    copies: Tensor  # how many there are


@triton.jit
def _load_values(values: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The buffer holds a multiple of RUN values, so the mask can be as coarse as a wide load needs."""
    loaded = tl.load(values + index, index < tl.cdiv(count, RUN) * RUN, -1).to(tl.int32)
    return tl.where(index < count, loaded, -1)


@triton.jit
def _count_from(values: tl.tensor, count: tl.tensor, least: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        found += (_load_values(values, first + tl.arange(0, BLOCK), count) >= least).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _list_highest(values: tl.tensor, count: tl.tensor, wanted: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Writes the rising indexes of the `wanted` highest values. Ties go to the later. Enough must be 0 or more."""
    least = count * 0
    bit = least + (TOP_RANK + 1) // 2
    for _ in range(RANK_BITS):
        least = tl.where(_count_from(values, count, least + bit, BLOCK) >= wanted, least + bit, least)
        bit //= 2
    surplus = _count_from(values, count, least, BLOCK) - wanted  # of ties
    reached_before = count * 0
    tied_before = count * 0
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        value = _load_values(values, index, count)
        both = (value >= least).to(tl.int32) + ((value == least).to(tl.int32) << 16)
        running = tl.cumsum(both, 0)
        reached = reached_before + (running & 0xFFFF)
        tied = tied_before + (running >> 16)
        taken = (value > least) | ((value == least) & (tied > surplus))
        tl.store(out + reached - tl.minimum(tied, surplus) - 1, index, taken)
        in_block = tl.sum(both)
        reached_before += in_block & 0xFFFF
        tied_before += in_block >> 16


@triton.jit(do_not_specialize=["width"])
def _pick(
    ranks: tl.tensor, control: tl.tensor, picks: tl.tensor, width: int, capacity: int, chosen: int,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(1)
    position = choosing_position(control, row, width)
    if position < 0:
        return
    item = row * tl.num_programs(0) + tl.program_id(0)
    _list_highest(ranks + item * capacity, older_runs(position), chosen, picks + item * chosen, BLOCK)


@triton.jit
def _best_rank(ranks: tl.tensor, run: tl.tensor, start: tl.tensor, count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Over the rows of a block. It is 0 for a run that is -1."""
    best = tl.zeros_like(run)
    for row in range(count):
        ranked = (run >= 0) & (run < older_runs(start + row))
        best = tl.maximum(best, tl.load(ranks + row * stride + run, ranked, 0).to(tl.int32))
    return best


@triton.jit(do_not_specialize=["width"])
def _assign(
    choice: Choice, control: tl.tensor, pool: Lines, out: Moves, width: int, capacity: int, chosen: int, lines: int,
    BLOCK: tl.constexpr, SHORT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK is for lists of all runs, and SHORT for lists of lines."""
    await_inputs(OVERLAP)
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    heads = tl.num_programs(0)
    control += sequence * FIELDS
    start = tl.load(control + START)
    count = tl.load(control + COUNT)
    item = sequence * heads + head
    if (count == 0) | (tl.load(control + SHIFT) == 0):
        tl.store(out.copies + item, 0)
        return
    older = older_runs(start + count - 1)
    own = tl.load(control + SLOT) * pool.slot_stride + head * lines
    owners = pool.owners + own
    worth = pool.worth + own
    first_row = sequence * width * heads + head
    picks = choice.runs + first_row * chosen
    ranks = choice.ranks + first_row * capacity
    places = out.lines + item * capacity
    staleness = out.staleness + item * lines
    sources = out.sources + item * lines
    targets = out.targets + item * lines

    for first in range(0, older, BLOCK):
        every = first + tl.arange(0, BLOCK)
        tl.store(places + every, UNWANTED, every < capacity)
    tl.debug_barrier()
    for first in range(0, count * chosen, SHORT):
        pick = first + tl.arange(0, SHORT)
        exists = pick < count * chosen
        tl.store(places + tl.load(picks + pick // chosen * heads * chosen + pick % chosen, exists, 0), MISSING, exists)
    tl.debug_barrier()

    # Chosen runs that are resident stay. A barrier precedes the stores, since several threads may hold one value.
    free = count * 0
    for first in range(0, lines, SHORT):
        line = first + tl.arange(0, SHORT)
        run = tl.load(owners + line, line < lines, 0) - 1
        stays = tl.load(places + run, (run >= 0) & (run < older), UNWANTED) == MISSING
        faded = tl.load(worth + line, line < lines, 0) - FADE
        value = tl.maximum(faded, _best_rank(ranks, run, start, count, heads * capacity))
        tl.debug_barrier()
        tl.store(places + run, line, stays)
        tl.store(worth + line, value, line < lines)
        tl.store(staleness + line, tl.where(stays, -1, TOP_RANK - value), line < lines)
        free += tl.sum(((line < lines) & ~stays).to(tl.int32))
    tl.debug_barrier()

    missing = count * 0
    for first in range(0, older, BLOCK):
        every = first + tl.arange(0, BLOCK)
        absent = (_load_values(places, every, older) == MISSING) & (every < older)
        order = missing + tl.cumsum(absent.to(tl.int32), 0) - 1
        tl.store(sources + order, every, absent & (order < free))
        missing += tl.sum(absent.to(tl.int32))
    moved = tl.minimum(missing, free)
    tl.store(out.copies + item, moved)
    tl.atomic_add(pool.counts, (count * chosen).to(tl.int64), sem="relaxed")
    tl.atomic_add(pool.counts + 1, missing.to(tl.int64), sem="relaxed")
    if moved == 0:
        return

    _list_highest(staleness, lines + count * 0, moved, targets, SHORT)
    tl.debug_barrier()
    for first in range(0, moved, SHORT):
        move = first + tl.arange(0, SHORT)
        source = tl.load(sources + move, move < moved, -1)
        target = tl.load(targets + move, move < moved, 0)
        tl.store(places + source, target, move < moved)
        tl.store(owners + target, source + 1, move < moved)
        tl.store(worth + target, _best_rank(ranks, source, start, count, heads * capacity), move < moved)


@triton.jit
def _copy_runs(
    moves: Moves, control: tl.tensor, lines: int, host: Streamed, cache: Resident,
    PLACE: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    item = sequence * tl.num_programs(1) + head
    slot = tl.load(control + sequence * FIELDS + SLOT)
    vector = tl.arange(0, 2 * RUN) // RUN * PAGE + tl.arange(0, 2 * RUN) % RUN  # a run's keys, and then its values
    dim = tl.arange(0, DIM)[None, :]
    for move in range(tl.program_id(0), tl.load(moves.copies + item), tl.num_programs(0)):
        run = tl.load(moves.sources + item * lines + move)
        line = tl.load(moves.targets + item * lines + move)
        table = host.table + slot * host.slot_stride
        offset = host.layer_offset + head * PLACE.record
        source = host_record(cache.records, table, host.addresses, run // RUNS_PER_PAGE, offset)
        target = resident_record(cache, PLACE, slot, head, TAIL_PAGES + line // RUNS_PER_PAGE, 0)
        read = vector + run % RUNS_PER_PAGE * RUN
        written = vector + line % RUNS_PER_PAGE * RUN
        vectors = tl.load(source + read[:, None] * DIM + dim)
        if cache.records.dtype.element_ty == tl.int8:
            tl.store(record_scales(target, DIM) + written, tl.load(record_scales(source, DIM) + read))
        tl.store(target + written[:, None] * DIM + dim, vectors)


@triton.jit(do_not_specialize=["width"])
def _locate(
    picks: tl.tensor, lines: tl.tensor, control: tl.tensor, out: tl.tensor, width: int, capacity: int, chosen: int,
    host: Streamed, cache: Resident, PLACE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    BYTES: tl.constexpr = cache.records.dtype.element_ty.primitive_bitwidth // 8
    await_inputs(OVERLAP)
    head = tl.program_id(1)
    row = tl.program_id(2)
    heads = tl.num_programs(1)
    position = choosing_position(control, row, width)
    if position < 0:
        return
    control += row // width * FIELDS
    slot = tl.load(control + SLOT)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    picked = index < chosen
    exists = index < chosen + LOCAL_RUNS
    item = row * heads + head
    run = tl.where(picked, tl.load(picks + item * chosen + index, picked, 0), older_runs(position) + index - chosen)
    line = tl.load(lines + (row // width * heads + head) * capacity + run, picked, 0)
    on_host = line < 0

    in_table = tl.where(picked, TAIL_PAGES * RUNS_PER_PAGE + line, run - tl.load(control + SHIFT) // RUN)
    physical = tl.load(cache.table + slot * cache.slot_stride + in_table // RUNS_PER_PAGE, exists & ~on_host, 0)
    host_page = tl.load(host.table + slot * host.slot_stride + run // RUNS_PER_PAGE, on_host, 0)
    far = tl.load(host.addresses + host_page, on_host, 0) + host.layer_offset * BYTES - cache.records.to(tl.int64)
    offset = tl.where(on_host, far, physical.to(tl.int64) * (PLACE.page_stride * BYTES)) + head * PLACE.record * BYTES
    within = tl.where(on_host, run, in_table) % RUNS_PER_PAGE
    tl.store(out + item * (chosen + LOCAL_RUNS) + index, offset // UNIT * RUNS_PER_PAGE + within, exists)


def _block(count: int, longest: int) -> int:
    return min(max(power_of_two(count), 512), longest)


def pick_runs(ops: Launcher, ranks: Tensor, chosen: int, rows: Rows) -> Tensor:
    """`Choice.runs`."""
    total, kv, capacity = ranks.shape
    picks = ops.empty(total, kv, chosen, dtype=torch.int32)
    ops.launch(
        _pick, (kv, total), ranks, rows.control, picks, rows.width, capacity, chosen, _block(capacity, LONGEST_BLOCK),
        num_warps=16, overlap=False,
    )  # fmt: skip
    return picks


def fetch_runs(ops: Launcher, choice: Choice, cache: PagedCache, rows: Rows, dim: int) -> Tensor:
    """Gives `Moves.lines`. A chosen run for which no line was left is MISSING there."""
    selection = cache.selection
    assert selection is not None
    _, kv, lines = selection.owners.shape
    sequences = len(rows.control)
    capacity = choice.ranks.shape[2]

    def integers(*sizes: int) -> Tensor:
        return ops.empty(sequences, kv, *sizes, dtype=torch.int32)

    moves = Moves(integers(capacity), integers(lines), integers(lines), integers(lines), integers())
    pool = Lines(selection.owners, selection.worth, selection.counts, selection.owners.stride(0))
    ops.launch(
        _assign, (kv, sequences), choice, rows.control, pool, moves, rows.width, capacity, choice.runs.shape[2], lines,
        _block(capacity, LONGEST_BLOCK), _block(lines, LONGEST_BLOCK // 2), num_warps=16, overlap=False,
    )  # fmt: skip
    ops.launch(
        _copy_runs, (1 if ops.card.interpreted else ops.card.copy_programs, kv, sequences), moves, rows.control, lines,
        streamed(cache), *resident(cache), dim, num_stages=1, overlap=False,
    )  # fmt: skip
    return moves.lines


def locate(ops: Launcher, picks: Tensor, lines: Tensor, cache: PagedCache, rows: Rows) -> Tensor:
    """int64 [rows, kv heads, attended runs]: where each row's chosen runs are, and then its local ones.

    A place is its record's offset from the cache's first, in UNIT bytes, times RUNS_PER_PAGE, plus the run within that
    record. The record may be in host memory.
    """
    total, kv, chosen = picks.shape
    places = ops.empty(total, kv, chosen + flash.LOCAL_RUNS, dtype=torch.int64)
    ops.launch(
        _locate, (cdiv(places.shape[2], 256), kv, total), picks, lines, rows.control, places, rows.width,
        lines.shape[2], chosen, streamed(cache), *resident(cache), 256, overlap=False,
    )  # fmt: skip
    return places
