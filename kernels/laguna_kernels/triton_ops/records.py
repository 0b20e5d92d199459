"""Finding a page's record in a ring, the pool or host memory, and staging pages for a prefill chunk."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Cache, WindowCache
from laguna_kernels.triton_ops.launch import PAGE, Launcher, await_inputs


class Place(NamedTuple):
    """A cache's geometry, known at compile time. Strides count elements of the records."""

    window: int  # 0 for the pool
    ring_pages: int
    page_stride: int
    record: int


def cache_arguments(cache: Cache) -> tuple[Tensor, Tensor | None, int, int, tuple[int, ...]]:
    """Records, table, the stride of a slot and of a head in whichever of the two has slots, and the `Place`."""
    records = cache.records
    if isinstance(cache, WindowCache):
        place = Place(cache.window, records.shape[1], records.stride(1), records.shape[3])
        return records, None, records.stride(0), 0, tuple(place)
    place = Place(0, 0, records.stride(0), records.shape[2])
    return records, cache.table, cache.table.stride(0), cache.table.stride(1), tuple(place)


def host_arguments(cache: Cache) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The streamed host pages' table, addresses, slot stride, and this layer's offset in a host page."""
    if isinstance(cache, WindowCache) or cache.streamed is None:
        return None, None, 0, 0
    host = cache.streamed
    return host.table, host.addresses, host.table.stride(0), cache.layer * cache.records[0].numel()


@triton.jit
def resident_record(
    records: tl.tensor, table: tl.tensor, slot_stride: int, head_stride: int,
    slot: tl.tensor, head: tl.tensor, page: tl.tensor, dropped: tl.tensor, PLACE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # A pool can pass 2**31 elements.
    if table is None:
        offset = slot.to(tl.int64) * slot_stride + page % PLACE[1] * PLACE[2]
    else:
        offset = (
            tl.load(table + slot.to(tl.int64) * slot_stride + head * head_stride + page - dropped).to(tl.int64)
            * PLACE[2]
        )
    return records + offset + head * PLACE[3]


@triton.jit
def host_record(
    records: tl.tensor, host_table: tl.tensor, addresses: tl.tensor, page: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """Kernels read pinned host memory as fast as a copy would."""
    return tl.multiple_of(tl.load(addresses + tl.load(host_table + page)).to(records.dtype) + offset, 16)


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


@triton.jit(do_not_specialize=["slot", "first", "dropped"])
def _stage(
    out: tl.tensor, length: int, slot: int, first: int, dropped: int,
    host_table: tl.tensor, addresses: tl.tensor, host_stride: int, layer_offset: int,
    records: tl.tensor, table: tl.tensor, slot_stride: int, head_stride: int, PLACE: tl.constexpr,
    DIM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    index, head, which = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    page = first + index
    record = resident_record(
        records, table, slot_stride, head_stride, slot, head, tl.maximum(page, dropped), dropped, PLACE
    )
    vectors = tl.zeros((PAGE, DIM), tl.float32)
    if host_table is None:
        vectors = load_vectors(record, which, DIM)
    elif page < dropped:
        offset = layer_offset + head * PLACE[3]
        vectors = load_vectors(
            host_record(records, host_table + slot * host_stride, addresses, page, offset), which, DIM
        )
    else:
        vectors = load_vectors(record, which, DIM)
    vector = (head * 2 + which) * length + index * PAGE + tl.arange(0, PAGE)
    tl.store(out + vector[:, None] * DIM + tl.arange(0, DIM)[None, :], vectors.to(out.dtype.element_ty))


def stage(ops: Launcher, cache: Cache, slot: int, pages: range, dropped: int, length: int, dim: int) -> Tensor:
    """Copies pages to the front of a new [kv heads, 2, length, dim], where attention reads them as plain rows."""
    heads = cache.records.shape[-2]
    out = torch.empty((heads, 2, length, dim), dtype=ops.dtype, device=ops.device)
    if pages:
        ops.launch(
            _stage, (len(pages), heads, 2), out, length, slot, pages.start, dropped,
            *host_arguments(cache), *cache_arguments(cache), dim, overlap=False,
        )  # fmt: skip
    return out
