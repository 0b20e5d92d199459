"""Finding a page's record in a ring, the pool or host memory, and staging pages for a prefill chunk."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Cache, Staging, WindowCache
from laguna_kernels.triton_ops.launch import (
    COUNT,
    FIELDS,
    FIRST,
    MAX_CHUNKS,
    OFFSET,
    PAGE,
    PAGES,
    SHIFT,
    SLOT,
    Launcher,
    await_inputs,
)


class Resident(NamedTuple):
    """A cache's pages on the device."""

    records: tl.tensor
    table: tl.tensor
    slot_stride: int  # of the table


class Streamed(NamedTuple):
    """A cache's pages in host memory."""

    table: tl.tensor
    addresses: tl.tensor
    slot_stride: int
    layer_offset: int  # within a host page


class Place(NamedTuple):
    """A cache's geometry, known at compile time. Strides count elements of the records."""

    window: int  # 0 for the pool
    ring_pages: int
    page_stride: int
    record: int


class HeadShape(NamedTuple):
    kv: int
    group: int  # query heads for each KV head
    dim: int


def resident(cache: Cache) -> tuple[Resident, Place]:
    records = cache.records
    shape, strides = records.shape, records.stride()
    pages = Resident(records, cache.table, cache.table.stride(0))
    if isinstance(cache, WindowCache):
        return pages, Place(cache.window, cache.table.shape[1], strides[0], shape[2])
    return pages, Place(0, 0, strides[0], shape[2])


def streamed(cache: Cache) -> Streamed | None:
    if isinstance(cache, WindowCache) or (host := cache.host) is None:
        return None
    return Streamed(host.table, host.addresses, host.table.stride(0), cache.layer * cache.records.shape[1:].numel())


@triton.jit
def resident_record(
    cache: Resident, PLACE: tl.constexpr, slot: tl.tensor, head: tl.tensor, page: tl.tensor, dropped: tl.tensor
) -> tl.tensor:
    entry = page % PLACE.ring_pages if PLACE.window > 0 else page - dropped
    physical = tl.load(cache.table + slot * cache.slot_stride + entry)
    return cache.records + physical.to(tl.int64) * PLACE.page_stride + head * PLACE.record  # it can pass 2**31


@triton.jit
def host_record(
    records: tl.tensor, table: tl.tensor, addresses: tl.tensor, page: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """Kernels read pinned host memory as fast as a copy would."""
    return tl.multiple_of(tl.load(addresses + tl.load(table + page)).to(records.dtype) + offset, 16)


@triton.jit
def record_scales(record: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return (record + 2 * PAGE * DIM).to(tl.pointer_type(tl.float32))


@triton.jit
def load_vectors(record: tl.tensor, which: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """A record's keys (0) or values (1), float32 [PAGE, DIM]."""
    vector = which * PAGE + tl.arange(0, PAGE)
    vectors = tl.load(record + vector[:, None] * DIM + tl.arange(0, DIM)[None, :]).to(tl.float32)
    if record.dtype.element_ty == tl.int8:
        vectors *= tl.load(record_scales(record, DIM) + vector)[:, None]
    return vectors


@triton.jit
def _stage(
    out: tl.tensor, length: int, table: tl.tensor, wanted: tl.tensor, SEGMENT_PAGES: tl.constexpr,
    host: Streamed, cache: Resident, PLACE: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    index, head, which = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    every = table + tl.arange(0, MAX_CHUNKS) * FIELDS
    begun = (tl.load(every + COUNT) > 0) & (tl.load(every + OFFSET) <= index * PAGE)
    entry = table + (tl.sum(begun.to(tl.int32)) - 1) * FIELDS
    within = index - tl.load(entry + OFFSET) // PAGE
    if within >= tl.load(entry + PAGES):
        return
    if wanted is not None:  # noqa: SIM102 (the outer test is resolved at compile time)
        if tl.load(wanted + head * SEGMENT_PAGES + index) == 0:
            return
    slot, page, dropped = tl.load(entry + SLOT), tl.load(entry + FIRST) // PAGE + within, 0
    if PLACE.window == 0:
        dropped = tl.load(entry + SHIFT) // PAGE
    record = resident_record(cache, PLACE, slot, head, tl.maximum(page, dropped), dropped)
    vectors = tl.zeros((PAGE, DIM), tl.float32)
    if host is None:
        vectors = load_vectors(record, which, DIM)
    elif page < dropped:
        offset = host.layer_offset + head * PLACE.record
        on_host = host_record(cache.records, host.table + slot * host.slot_stride, host.addresses, page, offset)
        vectors = load_vectors(on_host, which, DIM)
    else:
        vectors = load_vectors(record, which, DIM)
    vector = (head * 2 + which) * length + index * PAGE + tl.arange(0, PAGE)
    tl.store(out + vector[:, None] * DIM + tl.arange(0, DIM)[None, :], vectors.to(out.dtype.element_ty))


def stage(ops: Launcher, cache: Cache, staging: Staging, dim: int, wanted: Tensor | None = None) -> Tensor:
    """Copies each chunk's pages to a new [kv heads, 2, positions, dim], where attention reads them as plain rows.

    `wanted` [kv heads, pages of a segment] leaves out those that nothing reads.
    """
    heads, length = cache.records.shape[-2], staging.positions
    out = torch.empty((heads, 2, length, dim), dtype=ops.dtype, device=ops.device)
    segment_pages = 0 if wanted is None else wanted.shape[1]
    ops.launch(
        _stage, (length // PAGE.value, heads, 2), out, length, staging.table, wanted, segment_pages,
        streamed(cache), *resident(cache), dim, overlap=False,
    )  # fmt: skip
    return out
