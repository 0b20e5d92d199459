"""Finding a page's record in a ring, the pool or the archive, and staging pages for a prefill chunk."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Cache, Ring
from laguna_kernels.triton_ops.launch import PAGE, Launcher, await_inputs


class Place(NamedTuple):
    """A cache's geometry, known at compile time. Strides count elements of the records."""

    window: int  # 0 for the pool
    ring_pages: int
    frame_stride: int
    record: int


def cache_arguments(cache: Cache) -> tuple[Tensor, Tensor | None, int, int, tuple[int, ...]]:
    """Records, table, the stride of a lane and of a head in whichever of the two has lanes, and the `Place`."""
    records = cache.records
    if isinstance(cache, Ring):
        place = Place(cache.window, records.shape[1], records.stride(1), records.shape[3])
        return records, None, records.stride(0), 0, tuple(place)
    place = Place(0, 0, records.stride(0), records.shape[2])
    return records, cache.table, cache.table.stride(0), cache.table.stride(1), tuple(place)


def archive_arguments(cache: Cache) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The streamed archive's pages, addresses, lane stride, and this layer's offset in an entry."""
    if isinstance(cache, Ring) or cache.streamed is None:
        return None, None, 0, 0
    archive = cache.streamed
    return archive.pages, archive.addresses, archive.pages.stride(0), cache.layer * cache.records[0].numel()


@triton.jit
def resident_record(
    records: tl.tensor, table: tl.tensor, lane_stride: int, head_stride: int,
    lane: tl.tensor, head: tl.tensor, page: tl.tensor, dropped: tl.tensor, PLACE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # A pool can pass 2**31 elements.
    if table is None:
        offset = lane.to(tl.int64) * lane_stride + page % PLACE[1] * PLACE[2]
    else:
        offset = (
            tl.load(table + lane.to(tl.int64) * lane_stride + head * head_stride + page - dropped).to(tl.int64)
            * PLACE[2]
        )
    return records + offset + head * PLACE[3]


@triton.jit
def archived_record(
    records: tl.tensor, pages: tl.tensor, addresses: tl.tensor, page: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """Kernels read pinned host memory as fast as a copy would."""
    return tl.multiple_of(tl.load(addresses + tl.load(pages + page)).to(records.dtype) + offset, 16)


@triton.jit
def record_scales(record: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return (record + 2 * PAGE * DIM).to(tl.pointer_type(tl.float32))


@triton.jit
def load_vectors(record: tl.tensor, which: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """A record's keys (0) or values (1), float32 [PAGE, DIM]."""
    slot = which * PAGE + tl.arange(0, PAGE)
    vectors = tl.load(record + slot[:, None] * DIM + tl.arange(0, DIM)[None, :]).to(tl.float32)
    if record.dtype.element_ty == tl.int8:
        vectors *= tl.load(record_scales(record, DIM) + slot)[:, None]
    return vectors


@triton.jit(do_not_specialize=["lane", "first", "dropped"])
def _stage(
    out: tl.tensor, length: int, lane: int, first: int, dropped: int,
    pages: tl.tensor, addresses: tl.tensor, pages_stride: int, layer_offset: int,
    records: tl.tensor, table: tl.tensor, lane_stride: int, head_stride: int, PLACE: tl.constexpr,
    DIM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    index, head, which = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    page = first + index
    record = resident_record(
        records, table, lane_stride, head_stride, lane, head, tl.maximum(page, dropped), dropped, PLACE
    )
    vectors = tl.zeros((PAGE, DIM), tl.float32)
    if pages is None:
        vectors = load_vectors(record, which, DIM)
    elif page < dropped:
        offset = layer_offset + head * PLACE[3]
        vectors = load_vectors(
            archived_record(records, pages + lane * pages_stride, addresses, page, offset), which, DIM
        )
    else:
        vectors = load_vectors(record, which, DIM)
    slot = (head * 2 + which) * length + index * PAGE + tl.arange(0, PAGE)
    tl.store(out + slot[:, None] * DIM + tl.arange(0, DIM)[None, :], vectors.to(out.dtype.element_ty))


def stage(ops: Launcher, cache: Cache, lane: int, pages: range, dropped: int, length: int, dim: int) -> Tensor:
    """Copies pages to the front of a new [kv heads, 2, length, dim], where attention reads them as plain rows."""
    heads = cache.records.shape[-2]
    out = torch.empty((heads, 2, length, dim), dtype=ops.dtype, device=ops.device)
    if pages:
        ops.launch(
            _stage, (len(pages), heads, 2), out, length, lane, pages.start, dropped,
            *archive_arguments(cache), *cache_arguments(cache), dim, overlap=False,
        )  # fmt: skip
    return out
