"""RoPE, cache writes and attention in plain torch."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from laguna_kernels.layout import (
    PAGE,
    QUERY_HISTORY,
    SHIFT,
    START,
    Cache,
    Chunk,
    Heads,
    PagedCache,
    Queries,
    Rows,
    WindowCache,
    split_records,
    window_start,
)
from laguna_kernels.reference.dense import rms_norm, total

QUERY_TILE = 256  # bounds the score matrix of a long chunk


def decode_records(records: Tensor, dim: int) -> Tensor:
    """[..., record] to [..., 2, PAGE, dim]."""
    values, scales = split_records(records, dim)
    return values if scales is None else values * scales[..., None]


def _sequences(rows: Rows) -> Iterator[tuple[int, int, int, int, slice]]:
    """Slot, start, count, shift and rows of each sequence that has any."""
    chunks = rows.chunks or [Chunk(*control) for control in rows.control[:, : SHIFT + 1].tolist()]
    first = 0
    for chunk in chunks:
        if chunk.count:
            yield chunk.slot, chunk.start, chunk.count, chunk.shift, slice(first, first + chunk.count)
        first += chunk.count if rows.prefill else rows.width


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    half = angles.shape[-1]
    cos, sin = angles[:, None, 0], angles[:, None, 1]
    low, high = x[..., :half], x[..., half : 2 * half]
    return torch.cat((low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]), -1)


def _read_window(cache: WindowCache, slot: int, first: int, end: int, dim: int) -> Tensor:
    """[kv heads, 2, end - first, dim]."""
    positions = torch.arange(first, max(end, first), device=cache.records.device)
    (values, _), ring = split_records(cache.records, dim), cache.table[slot]
    return values[ring[positions // PAGE % len(ring)], :, :, positions % PAGE].permute(1, 2, 0, 3)


def _read_paged(cache: PagedCache, slot: int, shift: int, end: int, dim: int) -> Tensor:
    """[kv heads, 2, keys, dim]: every key that is visible before `end`."""
    physical = cache.table[slot, :, : -(-(end - shift) // PAGE)]
    records = cache.records[physical, torch.arange(len(physical), device=physical.device)[:, None]]
    if cache.streamed is not None and shift:
        host_pages = cache.streamed.table[slot, : shift // PAGE].tolist()
        on_host = torch.stack([cache.streamed.records[page][cache.layer] for page in host_pages], 1)
        records, shift = torch.cat((on_host.to(records.device), records), 1), 0
    keys, values = decode_records(records, dim).unbind(2)
    return torch.stack((keys, values), 1).flatten(2, 3)[:, :, : end - shift]


def _write(cache: Cache, slot: int, positions: Tensor, shift: int, kv: Tensor) -> None:
    """Writes kv [positions, 2, kv heads, dim]."""
    kv = kv.transpose(1, 2)
    if isinstance(cache, WindowCache):
        (values, _), ring = split_records(cache.records, kv.shape[-1]), cache.table[slot]
        kept = slice(-len(ring) * PAGE, None)
        values[ring[positions[kept] // PAGE % len(ring)], :, :, positions[kept] % PAGE] = kv[kept].to(values.dtype)
        return
    values, scales = split_records(cache.records, kv.shape[-1])
    physical = cache.table[slot][:, (positions - shift) // PAGE].T
    where = (physical, torch.arange(kv.shape[1], device=kv.device), slice(None), positions[:, None] % PAGE)
    if scales is not None:
        step = kv.abs().amax(-1).clamp_min(1e-20) / 127
        scales[where] = step
        kv = (kv / step[..., None] + 0.5).floor()
    values[where] = kv.to(values.dtype)


def _attend(queries: Tensor, kv: Tensor, window: int | None) -> Tensor:
    """The queries [rows, heads, dim] belong to the last rows of kv [kv heads, 2, keys, dim]."""
    tiles = []
    before = kv.shape[2] - len(queries)
    for offset in range(0, len(queries), QUERY_TILE):
        tile = queries[offset : offset + QUERY_TILE]
        start, end = before + offset, before + offset + len(tile)
        first = max(start - window + 1, 0) if window else 0
        age = torch.arange(start, end, device=kv.device)[:, None] - torch.arange(first, end, device=kv.device)
        visible = (age >= 0) & (age < (window or end))
        keys, values = kv[None, :, :, first:end].unbind(2)
        out = functional.scaled_dot_product_attention(
            tile.transpose(0, 1)[None], keys, values, visible, enable_gqa=True
        )
        tiles.append(out[0].transpose(0, 1))
    return torch.cat(tiles)


class AttentionOps:
    device: torch.device
    dtype: torch.dtype

    def angles(self, frequencies: Tensor, factor: float, rows: Rows) -> Tensor:
        positions = rows.control[:, START, None] + torch.arange(rows.width, device=self.device)
        angles = positions.view(-1, 1).float() * frequencies
        return torch.stack((angles.cos(), angles.sin()), 1) * factor

    def store(self, parts: Tensor, heads: Heads, angles: Tensor, cache: Cache, rows: Rows) -> Queries:
        fused = total(parts)
        vectors = fused[:, : (2 * heads.kv + heads.queries) * heads.dim].unflatten(1, (-1, heads.dim))
        keys, values, queries = vectors.split((heads.kv, heads.kv, heads.queries), 1)
        gates = torch.ones(queries.shape[:2], device=self.device)
        if heads.q_norm is not None and heads.k_norm is not None:
            queries, keys = rms_norm(queries, heads.q_norm, heads.eps), rms_norm(keys, heads.k_norm, heads.eps)
            gates = functional.softplus(fused[:, vectors[0].numel() :])
        queries = _rotate(queries, angles).to(self.dtype)
        kv = torch.stack((_rotate(keys, angles), values), 1)

        staged = []
        for slot, start, count, shift, real in _sequences(rows):
            if rows.prefill and isinstance(cache, WindowCache) and heads.queries:
                earlier = _read_window(cache, slot, window_start(start, cache.window), start, heads.dim)
                staged += [earlier, kv[real].permute(2, 1, 0, 3).to(self.dtype)]
            positions = torch.arange(start, start + count, device=self.device)
            _write(cache, slot, positions, shift, kv[real])
            if isinstance(cache, PagedCache) and cache.history is not None:
                cache.history[slot, positions[-QUERY_HISTORY:] % QUERY_HISTORY] = queries[real][-QUERY_HISTORY:]
        return Queries(queries, gates, torch.cat(staged, 2) if staged else None)

    def attend(self, queries: Queries, cache: Cache, rows: Rows) -> Tensor:
        out = torch.zeros_like(queries.values)
        dim, end = out.shape[-1], 0
        for slot, start, count, shift, real in _sequences(rows):
            if isinstance(cache, PagedCache):
                kv, window = _read_paged(cache, slot, shift, start + count, dim).to(self.dtype), None
            elif queries.window is not None:
                first, end = end, end + start + count - window_start(start, cache.window)
                kv, window = queries.window[:, :, first:end], cache.window
            else:
                kv, window = (
                    _read_window(cache, slot, max(start - cache.window + 1, 0), start + count, dim),
                    cache.window,
                )
            out[real] = _attend(queries.values[real], kv, window)
        return (out * queries.gates[..., None]).to(self.dtype).flatten(1)
