"""Reading a sequence's keys and values from the pool and from host memory, in plain torch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from laguna_kernels.flash import RUN, RUNS_PER_PAGE, TAIL_PAGES
from laguna_kernels.layout import COUNT, PAGE, PINNED, SHIFT, SLOT, START, Chunk, PagedCache, Rows, split_records


def decode_records(records: Tensor, dim: int) -> Tensor:
    """[..., record] to [..., 2, PAGE, dim]."""
    values, scales = split_records(records, dim)
    return values if scales is None else values * scales[..., None]


def sequences(rows: Rows) -> Iterator[tuple[Chunk, slice]]:
    """Each sequence that has any rows, and which they are."""
    chunks = rows.chunks or [Chunk(*each) for each in rows.control[:, [SLOT, START, COUNT, SHIFT, PINNED]].tolist()]
    first = 0
    for chunk in chunks:
        if chunk.count:
            yield chunk, slice(first, first + chunk.count)
        first += chunk.count if rows.prefill else rows.width


def read_paged(cache: PagedCache, chunk: Chunk, dim: int) -> Tensor:
    """[kv heads, 2, keys, dim]: every key up to the chunk's end."""
    end = chunk.start + chunk.count
    records = cache.records[cache.table[chunk.slot, : -(-(end - chunk.shift) // PAGE)]]
    if chunk.shift:
        assert cache.host is not None
        host_pages = cache.host.table[chunk.slot, : chunk.shift // PAGE].tolist()
        on_host = torch.stack([cache.host.records[page][cache.layer] for page in host_pages])
        records = torch.cat((on_host.to(records.device), records))
    return decode_records(records, dim).permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :end]


def read_resident_runs(cache: PagedCache, slot: int, kv: Tensor) -> None:
    """Replaces the runs of `kv` that the pool holds with the pool's copies, which are what a kernel reads."""
    assert cache.selection is not None
    owners = cache.selection.owners[slot]
    heads, lines = torch.where((owners > 0) & (owners * RUN <= kv.shape[2]))
    pages = cache.table[slot, TAIL_PAGES:]
    held = decode_records(cache.records[pages], kv.shape[-1]).unflatten(3, (-1, RUN))
    runs = kv[:, :, : kv.shape[2] // RUN * RUN].unflatten(2, (-1, RUN))
    copies = held[lines // RUNS_PER_PAGE, heads, :, lines % RUNS_PER_PAGE]
    runs[heads, :, owners[heads, lines] - 1] = copies.to(kv.dtype)
