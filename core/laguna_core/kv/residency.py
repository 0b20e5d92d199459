"""KVFlash: which pages each layer and KV head keeps in the pool.

A choice depends on the tokens and the queries alone, never on what was resident before. Nothing here waits for the
GPU.
"""

import torch
from torch import Tensor

from laguna_core.kv.context import Context
from laguna_core.kv.geometry import pages_for
from laguna_core.kv.store import Store
from laguna_kernels.layout import PAGE, QUERY_HISTORY

NEWEST_PAGES = 1  # sealed pages that always stay, beside the open one
OLDER_QUERY_DISCOUNT = 3.0  # nats; the reply follows from the latest queries far more than from those before them
EVERY_LAYER = slice(None)


class Residency:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._geometry = store.geometry

    def overflows(self, end: int) -> bool:
        return pages_for(end) > self._geometry.pool_pages

    def open(self, context: Context, end: int) -> None:
        """Archives what is sealed, and evicts enough to write up to `end`.

        Under the scored policy this recalls nothing: `choose` must follow for every layer before it attends.
        """
        store, sealed = self._store, context.length // PAGE
        assert context.lane is not None
        store.archive.spill(context, store.pool, store.tables[context.lane], sealed)
        resident, dropped = sealed - context.dropped, pages_for(end) - self._geometry.pool_pages
        context.dropped = dropped
        kept = sealed - dropped
        if not self._geometry.scored:
            self._place(context, EVERY_LAYER, self._recent(context, sealed), sealed)
            return
        staying = store.held[context.lane, ..., max(resident - kept, 0) : resident]
        self._place(
            context, EVERY_LAYER, torch.nn.functional.pad(staying, (kept - staying.shape[-1], 0), value=-1), sealed
        )

    def choose(self, context: Context, queries: list[Tensor], first_layer: int = 0, reads_on: bool = True) -> None:
        """Recalls the pages that these queries [rows, heads, dim], one tensor for each layer, attend to most.

        With `reads_on`, later tokens use the choice too. They may quote past a page's end, so the next page comes too.
        """
        sealed = context.length // PAGE
        kept = sealed - context.dropped
        scores = torch.stack([self._score(context, layer, rows) for layer, rows in enumerate(queries, first_layer)])
        if reads_on:
            scores[..., 2:] = scores[..., 2:].maximum(scores[..., 1:-1])  # the first page is a sink, not a source
        scores[..., : self._pinned(context, kept)] = torch.inf
        scores[..., -NEWEST_PAGES:] = torch.inf
        chosen = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept].sort().values
        self._place(context, slice(first_layer, first_layer + len(queries)), chosen.int(), sealed)

    def history(self, context: Context) -> list[Tensor]:
        """Each layer's latest queries, without any that an earlier turn's rejected drafts or a rewind left behind."""
        histories, valid = [history[context.lane] for history in self._store.histories], context.queries
        if len(valid) == QUERY_HISTORY:
            return histories
        slots = torch.arange(valid.start, valid.stop, device=self._store.ops.device) % QUERY_HISTORY
        return [history[slots] for history in histories]

    def retreat(self, context: Context) -> None:
        """After a rewind: makes the pool end at the context's last page again."""
        sealed = context.length // PAGE
        if context.dropped:
            context.dropped = max(pages_for(context.length) - self._geometry.pool_pages, 0)
            self._place(context, EVERY_LAYER, self._recent(context, sealed), min(sealed + 1, context.archived))
        context.archived = min(context.archived, sealed)

    def _pinned(self, context: Context, kept: int) -> int:
        return 0 if self._geometry.policy == "exact" else min(context.pinned, kept)

    def _recent(self, context: Context, sealed: int) -> Tensor:
        pages = torch.arange(sealed - context.dropped, dtype=torch.int32, device=self._store.ops.device)
        pages[self._pinned(context, len(pages)) :] += context.dropped
        return pages.expand(*self._geometry.table.shape[:2], -1)

    def _score(self, context: Context, layer: int, queries: Tensor) -> Tensor:
        """[kv heads, sealed pages]: the log of the largest share of attention that any query gives a page."""
        archive = self._store.archive
        assert archive.sketch is not None
        entries = archive.view.pages[context.lane, : context.length // PAGE]
        *older, latest = (
            self._store.ops.page_mass(some, archive.sketch, layer, entries).log_softmax(2).amax(1)
            for some in queries.tensor_split(list(range(len(queries) - QUERY_HISTORY, 0, -QUERY_HISTORY))[::-1])
        )
        return latest.maximum(torch.stack(older).amax(0) - OLDER_QUERY_DISCOUNT) if older else latest

    def _place(self, context: Context, layers: slice, chosen: Tensor, recall_below: int) -> None:
        """Rewrites the tables to list `chosen` (-1 is a vacancy), then the open page and those after it.

        A page that is resident keeps its frame; the others take the frames that come free, in order.
        """
        store, length = self._store, self._geometry.table_length
        assert context.lane is not None and len(context.frames) == length
        context.shuffled = True
        table, held = store.tables[context.lane, layers], store.held[context.lane, layers]
        ahead = torch.arange(chosen.shape[-1], length, dtype=torch.int32, device=table.device) + context.dropped
        wanted = torch.cat((chosen, ahead.expand(*chosen.shape[:2], -1)), -1)

        listed = held.contiguous()
        found = torch.searchsorted(listed, wanted).clamp_(max=length - 1)
        present = (listed.gather(-1, found) == wanted) & (wanted >= 0)
        stays = torch.zeros_like(found).scatter_add_(-1, found, present.long())
        freed = stays.argsort(dim=-1, stable=True).gather(-1, ((~present).cumsum(-1) - 1).clamp_(min=0))
        frames = table.gather(-1, torch.where(present, found, freed))
        table.copy_(frames)
        held.copy_(wanted)
        missing = torch.where(present | (wanted >= recall_below), -1, wanted)
        store.ops.move_pages(store.pool, store.archive.view, context.lane, layers.start or 0, missing, frames, False)
