"""KVFlash in plain torch: sketching keys, choosing among them, and fetching the chosen runs."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from laguna_kernels.flash import (
    FADE,
    LOCAL_RUNS,
    RANK_BASE,
    RANK_SHIFT,
    RUN,
    RUNS_PER_PAGE,
    SAMPLED,
    TAIL_PAGES,
    TOP_RANK,
    chosen_runs,
    older_runs,
    pages_to_read,
    tiles_of,
)
from laguna_kernels.layout import PAGE, Choice, Chunk, PagedCache, Rows, Sketch, split_records
from laguna_kernels.reference.records import decode_records, read_paged, sequences

SHIFTS = (0, 2, 4, 6)
ROW_TILE = 32  # bounds the score matrix of a long chunk


def hadamard(dim: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < dim:
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    return matrix * dim**-0.5


def _write_sketch(cache: PagedCache, sketch: Sketch, pages: Tensor, host_pages: Tensor) -> None:
    dim = sketch.means.shape[-1]
    keys = decode_records(cache.records[pages], dim)[:, :, 0].float()
    keys = keys @ hadamard(dim, keys.device)  # [pages, kv heads, PAGE, dim]
    means = keys.mean(2)
    keys = keys - means[:, :, None]
    sizes = keys.square().mean(3, keepdim=True).sqrt()
    codes = (keys >= -sizes).int() + (keys >= 0).int() + (keys >= sizes).int()
    packed = (codes.unflatten(3, (4, -1)) << torch.tensor(SHIFTS, device=keys.device)[:, None]).sum(3)
    sketch.means[host_pages] = means.to(sketch.means.dtype)
    sketch.sizes[host_pages] = sizes[..., 0].to(sketch.sizes.dtype)
    sketch.codes[host_pages] = packed.to(torch.uint8)


def _rough_keys(sketch: Sketch, host_pages: Tensor) -> Tensor:
    """[kv heads, keys, dim], rotated."""
    packed = sketch.codes[host_pages].transpose(0, 1)
    keys = torch.cat([packed >> shift & 3 for shift in SHIFTS], -1).float().sub_(1.5)
    keys *= sketch.sizes[host_pages].transpose(0, 1)[..., None]
    keys += sketch.means[host_pages].transpose(0, 1)[:, :, None]
    return keys.flatten(1, 2)


def _shares(queries: Tensor, positions: Tensor, cache: PagedCache, sketch: Sketch, chunk: Chunk) -> Iterator[Tensor]:
    """For each of the chunk's rows at these positions, [kv heads, older runs]. The first run's share is left at 0."""
    assert cache.host is not None
    dim = queries.shape[2]
    device = queries.device
    pages = -(-older_runs(chunk.start + chunk.count - 1) // RUNS_PER_PAGE)
    rough = _rough_keys(sketch, cache.host.table[chunk.slot, :pages])
    first_page = cache.host.records[int(cache.host.table[chunk.slot, 0])][cache.layer].to(device)
    first_keys = decode_records(first_page, dim)[:, 0, :RUN].float()
    newest = replace(chunk, start=chunk.start - chunk.shift, shift=0)
    newest_keys = read_paged(cache, newest, dim)[:, 0].float()
    rough_at = torch.arange(rough.shape[1], device=device)
    newest_at = torch.arange(chunk.shift, chunk.start + chunk.count, device=device)

    for tile in positions.split(ROW_TILE):
        older = (tile // RUN + 1 - LOCAL_RUNS)[:, None] * RUN
        grouped = queries[tile - chunk.start].float().unflatten(1, (len(rough), -1)) * dim**-0.5
        far = torch.einsum("rhgd,hkd->hgrk", grouped @ hadamard(dim, device), rough)
        far[..., :RUN] = torch.einsum("rhgd,hkd->hgrk", grouped, first_keys)
        far.masked_fill_(rough_at >= older, -torch.inf)
        local = torch.einsum("rhgd,hkd->hgrk", grouped, newest_keys)
        local.masked_fill_((newest_at < older) | (newest_at > tile[:, None]), -torch.inf)
        by_key = torch.cat((far, local), 3).softmax(3).sum(1)[..., : len(rough_at)]
        by_run = by_key.unflatten(2, (-1, RUN)).sum(3)
        by_run[..., 0] = 0
        for row, position in enumerate(tile.tolist()):
            yield by_run[:, row, : older_runs(position)]


class FlashOps:
    device: torch.device

    def sketch_pages(self, cache: PagedCache, pages: Tensor, host_pages: Tensor) -> None:
        assert cache.selection is not None and cache.selection.sketch is not None
        _write_sketch(cache, cache.selection.sketch, pages, host_pages)

    def choose_runs(self, queries: Tensor, cache: PagedCache, rows: Rows) -> Choice:
        selection = cache.selection
        assert selection is not None and cache.host is not None
        shape = (rows.total, cache.records.shape[1])
        ranks = torch.zeros(*shape, cache.host.table.shape[1] * RUNS_PER_PAGE, dtype=torch.int16, device=self.device)
        runs = torch.zeros(*shape, chosen_runs(selection), dtype=torch.int32, device=self.device)
        for chunk, real in sequences(rows):
            if not chunk.shift:
                continue
            positions = torch.arange(chunk.start, chunk.start + chunk.count, device=self.device)
            shares = None
            if selection.sketch is not None:
                shares = _shares(queries[real], positions, cache, selection.sketch, chunk)
            for position, row in enumerate(range(real.start, real.stop), chunk.start):
                own = ranks[row, :, : older_runs(position)]
                if shares is not None:
                    own[:] = ((next(shares).view(torch.int32) >> RANK_SHIFT) - RANK_BASE).clamp(0, TOP_RANK - 1)
                own[:, : chunk.pinned * RUNS_PER_PAGE if shares is None else 1] = TOP_RANK
                runs[row] = own.argsort(stable=True)[:, -runs.shape[2] :].sort().values
        return Choice(runs, ranks)

    def fetch_runs(self, choice: Choice, cache: PagedCache, rows: Rows, dim: int) -> None:
        selection = cache.selection
        assert selection is not None
        for chunk, real in sequences(rows):
            if not chunk.shift:
                continue
            for head in range(cache.records.shape[1]):
                owners = selection.owners[chunk.slot, head]
                worth = selection.worth[chunk.slot, head]
                picks = choice.runs[real, head]
                wanted = picks.unique()
                missing = wanted[~torch.isin(wanted + 1, owners)]
                selection.counts.add_(torch.tensor([picks.numel(), len(missing)], device=self.device))

                best = functional.pad(choice.ranks[real, head].amax(0).int(), (1, 0))  # by owner, where 0 is none
                worth[:] = torch.maximum(worth - FADE, best[owners])
                free = torch.where(~torch.isin(owners, wanted + 1))[0]
                missing = missing[: len(free)]
                stalest = (-worth[free]).argsort(stable=True)[len(free) - len(missing) :]
                lines = free[stalest].sort().values
                owners[lines] = missing + 1
                worth[lines] = best[missing + 1]
                _copy_runs(cache, chunk.slot, head, missing, lines, dim)

    def choose_pages(self, queries: Tensor, cache: PagedCache, rows: Rows) -> Tensor:
        selection = cache.selection
        assert selection is not None and cache.host is not None
        (chunk,) = rows.chunks
        tiles = tiles_of(chunk)
        if selection.sketch is None:
            return pages_to_read(None, tiles, chunk, selection, self.device)

        end = chunk.start + chunk.count
        written = torch.arange(tiles.start, end // PAGE, device=self.device)
        own_pages = cache.table[chunk.slot, written - chunk.shift // PAGE]
        self.sketch_pages(cache, own_pages, cache.host.table[chunk.slot, written])

        sampled = torch.arange(tiles.start * PAGE + SAMPLED - 1, tiles.stop * PAGE, SAMPLED, device=self.device)
        shares = torch.zeros(len(tiles), cache.records.shape[1], tiles.stop * RUNS_PER_PAGE, device=self.device)
        for number, own in enumerate(
            _shares(queries, sampled.clamp(chunk.start, end - 1), cache, selection.sketch, chunk)
        ):
            shares[number * SAMPLED // PAGE, :, : own.shape[1]] += own
        return pages_to_read(shares.unflatten(2, (-1, RUNS_PER_PAGE)).sum(3), tiles, chunk, selection, self.device)


def _copy_runs(cache: PagedCache, slot: int, head: int, runs: Tensor, lines: Tensor, dim: int) -> None:
    assert cache.host is not None
    if not len(runs):
        return
    host_pages = cache.host.table[slot, runs // RUNS_PER_PAGE].tolist()
    records = torch.stack([cache.host.records[page][cache.layer, head] for page in host_pages]).to(runs.device)
    each = torch.arange(len(runs), device=runs.device)
    pages = cache.table[slot, TAIL_PAGES + lines // RUNS_PER_PAGE]
    for source, target in zip(split_records(records, dim), split_records(cache.records[:, head], dim), strict=True):
        if source is not None and target is not None:  # the vectors, and then any scales
            moved = source.unflatten(2, (-1, RUN))[each, :, runs % RUNS_PER_PAGE]
            target.unflatten(2, (-1, RUN))[pages, :, lines % RUNS_PER_PAGE] = moved
