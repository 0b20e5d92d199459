"""KVFlash: which pages each layer and KV head keeps in the pool.

A choice depends on the tokens and the queries alone, never on what was resident before. Nothing here waits for the
GPU.
"""

import torch
from torch import Tensor

from laguna_core.kv.context import Context
from laguna_core.kv.layout import QUESTION_QUERIES, pages_for
from laguna_core.kv.storage import Storage
from laguna_core.platform.group import Group
from laguna_kernels.layout import PAGE, QUERY_HISTORY

NEWEST_PAGES = 1  # sealed pages that always stay, beside the open one
OLDER_QUERY_DISCOUNT = 3.0  # nats; the reply follows from the latest queries far more than from those before them
NEXT_PAGE_DISCOUNT = 2.0  # nats; a quotation may run on past the end of a page, but most do not
MOST_ELECTED = 32  # pages that all heads share, so that most of a large pool stays each head's own choice
EVERY_LAYER = slice(None)


class Pager:
    def __init__(self, storage: Storage, group: Group | None = None) -> None:
        self._storage = storage
        self._group = group
        self._layout = storage.layout

    def overflows(self, end: int) -> bool:
        return pages_for(end) > self._layout.pool_pages

    def open(self, context: Context, end: int) -> None:
        """Archives what is sealed, and evicts enough to write up to `end`.

        Under the scored policy this recalls nothing: a choice must follow for every layer before it attends.
        """
        storage, sealed = self._storage, context.length // PAGE
        assert context.slot is not None
        storage.archive.spill(context, storage.pool, storage.tables[context.slot], sealed)
        resident, dropped = sealed - context.dropped, pages_for(end) - self._layout.pool_pages
        context.dropped = dropped
        kept = sealed - dropped
        if not self._layout.scored:
            self._place(context, EVERY_LAYER, self._recent(context, sealed), sealed)
            return
        staying = storage.held[context.slot, ..., max(resident - kept, 0) : resident]
        self._place(
            context, EVERY_LAYER, torch.nn.functional.pad(staying, (kept - staying.shape[-1], 0), value=-1), sealed
        )

    def choose(self, context: Context, queries: list[Tensor], first_layer: int = 0) -> None:
        """Recalls the pages that a chunk's queries [rows, heads, dim], one tensor for each layer, attend to most."""
        scores = [self._score(context, layer, rows) for layer, rows in enumerate(queries, first_layer)]
        self._keep_best(context, torch.stack(scores), first_layer)

    def keep_question(self, context: Context) -> None:
        """At the end of a prompt: stores its last queries, which have a say in every choice for the reply."""
        valid = context.queries
        positions = torch.arange(valid.stop - QUESTION_QUERIES, valid.stop, device=self._storage.ops.device)
        slots = positions.clamp_(min=valid.start) % QUERY_HISTORY  # a repeated query changes no maximum
        for question, history in zip(self._storage.questions, self._storage.histories, strict=True):
            question[context.slot] = history[context.slot][slots]

    def choose_for_reply(self, context: Context) -> None:
        """Recalls the pages for the tokens up to the next page boundary, by the latest queries and the question's.

        The heads that will copy a fact are often not those that find it from the question. So the pages that any
        head of any layer is surest of are *elected*: every head keeps them.
        """
        shares = [
            self._shares(context, layer, torch.cat((latest, question[context.slot])))
            for layer, (latest, question) in enumerate(zip(self.history(context), self._storage.questions, strict=True))
        ]
        scores, votes = torch.stack(shares, 1)  # votes leave out the first page, which is a sink and not a source
        scores[..., 2:] = scores[..., 2:].maximum(scores[..., 1:-1] - NEXT_PAGE_DISCOUNT)

        sealed = context.length // PAGE
        kept = sealed - context.dropped
        pinned = self._pinned(context, kept)
        count = min((kept - pinned - NEWEST_PAGES) // 3 + 2, MOST_ELECTED)
        surest = votes.amax((0, 1))
        if self._group is not None:  # the heads of other ranks vote too
            surest = self._group.gather(surest).amax(0)
        candidates = surest[pinned:-NEWEST_PAGES]
        elected = candidates.argsort(descending=True, stable=True)[:count] + pinned
        # A head's own scores are logs of shares, so these outrank them. The surer half bring their next pages.
        scores.index_fill_(-1, elected[: (count + 1) // 2] + 1, 1.0)
        scores.index_fill_(-1, elected, 2.0)
        self._keep_best(context, scores, 0)

    def history(self, context: Context) -> list[Tensor]:
        """Each layer's latest queries, without any that an earlier turn's rejected drafts or a rewind left behind."""
        histories, valid = [history[context.slot] for history in self._storage.histories], context.queries
        if len(valid) == QUERY_HISTORY:
            return histories
        slots = torch.arange(valid.start, valid.stop, device=self._storage.ops.device) % QUERY_HISTORY
        return [history[slots] for history in histories]

    def retreat(self, context: Context) -> None:
        """After a rewind: makes the pool end at the context's last page again."""
        sealed = context.length // PAGE
        if context.dropped:
            context.dropped = max(pages_for(context.length) - self._layout.pool_pages, 0)
            self._place(context, EVERY_LAYER, self._recent(context, sealed), min(sealed + 1, context.archived))
        context.archived = min(context.archived, sealed)

    def _pinned(self, context: Context, kept: int) -> int:
        return 0 if self._layout.policy == "exact" else min(context.pinned, kept)

    def _recent(self, context: Context, sealed: int) -> Tensor:
        pages = torch.arange(sealed - context.dropped, dtype=torch.int32, device=self._storage.ops.device)
        pages[self._pinned(context, len(pages)) :] += context.dropped
        return pages.expand(*self._layout.table.shape[:2], -1)

    def _shares(self, context: Context, layer: int, queries: Tensor) -> Tensor:
        """`Ops.top_shares` of the sealed pages."""
        archive, ops = self._storage.archive, self._storage.ops
        assert archive.sketch is not None
        entries = archive.view.table[context.slot, : context.length // PAGE]
        return ops.top_shares(ops.page_mass(queries, archive.sketch, layer, entries))

    def _score(self, context: Context, layer: int, queries: Tensor) -> Tensor:
        """[kv heads, sealed pages]: the log of the largest share of attention that any query gives a page."""
        *older, latest = (
            self._shares(context, layer, some)[0]
            for some in queries.tensor_split(list(range(len(queries) - QUERY_HISTORY, 0, -QUERY_HISTORY))[::-1])
        )
        return latest.maximum(torch.stack(older).amax(0) - OLDER_QUERY_DISCOUNT) if older else latest

    def _keep_best(self, context: Context, scores: Tensor, first_layer: int) -> None:
        """Fills the pool by `scores` [layers, kv heads, sealed pages], after the pages that always stay."""
        sealed = context.length // PAGE
        kept = sealed - context.dropped
        scores[..., : self._pinned(context, kept)] = torch.inf
        scores[..., -NEWEST_PAGES:] = torch.inf
        chosen = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept].sort().values
        self._place(context, slice(first_layer, first_layer + len(scores)), chosen.int(), sealed)

    def _place(self, context: Context, layers: slice, chosen: Tensor, recall_below: int) -> None:
        """Rewrites the tables to list `chosen` (-1 is a vacancy), then the open page and those after it.

        A page that is resident keeps its frame; the others take the frames that come free, in order.
        """
        storage, length = self._storage, self._layout.table_length
        assert context.slot is not None and len(context.frames) == length
        context.shuffled = True
        table, held = storage.tables[context.slot, layers], storage.held[context.slot, layers]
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
        storage.ops.move_pages(
            storage.pool, storage.archive.view, context.slot, layers.start or 0, missing, frames, False
        )
