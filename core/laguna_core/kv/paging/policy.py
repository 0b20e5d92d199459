"""KVFlash: which pages each layer and KV head keeps in the pool.

A choice depends on the tokens and the queries alone, never on what was resident before. Nothing here waits for the
GPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

from laguna_core.kv.commands import ChooseForReply, Evict, KeepQuestion, PagingCommand, Retreat
from laguna_core.kv.context import View
from laguna_core.kv.layout import QUESTION_QUERIES
from laguna_core.kv.storage import Storage
from laguna_core.platform.group import Group
from laguna_kernels.layout import QUERY_HISTORY

SCORED_VERSION = 2  # results record it; it goes up when the same tokens would keep other pages
NEWEST_PAGES = 1  # sealed pages that always stay, beside the open one
HABIT = 0.4  # the part of a head's mean log attention to a page that is discounted
BACKERS = 3  # heads whose shares make a page's vote
BACKGROUND = 2.0  # the weight against it of the other heads' mean share
RUN_ON = 0.8  # the part of a page's vote that the next page gets, since a quotation runs on
EVERY_LAYER = slice(None)


class Pager:
    def __init__(self, storage: Storage, group: Group | None = None) -> None:
        self._storage = storage
        self._group = group
        self._layout = storage.layout

    def apply(self, command: PagingCommand) -> None:
        view = command.view
        match command:
            case Evict():
                self._evict(command)
            case Retreat():
                self._place(view, EVERY_LAYER, self._recent(view), min(view.sealed + 1, command.on_host))
            case KeepQuestion():
                self._keep_question(view)
            case ChooseForReply():
                self.choose_for_reply(view)

    def choose_for_chunk(self, view: View, last: bool, layer: int, queries: Tensor) -> None:
        """Called with a paged chunk's queries before each layer attends. A prompt's `last` chunk uses its latest."""
        if layer not in self._layout.full_layers:
            return
        full = self._layout.full_layers.index(layer)
        if last or len(queries) < QUERY_HISTORY:
            queries = self._history(view)[full]  # the chunk's latest, and for a short one those just before it
        else:
            stride = len(queries) // QUERY_HISTORY
            queries = queries[stride - 1 :: stride][-QUERY_HISTORY:]
        self._keep_best(view, self._score(self._mass(view, full, queries))[None], full)

    def choose_for_reply(self, view: View) -> None:
        """Recalls the pages for the tokens up to the next page boundary, by the latest queries and the question's.

        The heads that will copy a fact are often not those that find it from the question. So the pages with the
        best votes are *elected*: every head keeps them. Each head fills the rest of the pool by its own scores.
        """
        scores = torch.stack([self._score_for_reply(view, *each) for each in enumerate(self._history(view))])
        everyone = scores if self._group is None else self._group.gather(scores)  # the heads of other ranks vote too
        kept = view.sealed - view.dropped
        pinned = self._pinned(view, kept)
        free = kept - pinned - NEWEST_PAGES
        votes = page_votes(everyone.flatten(0, -2).exp())[pinned:-NEWEST_PAGES]
        elected = votes.argsort(descending=True, stable=True)[: min(free // 2 + 3, free)] + pinned
        scores.index_fill_(-1, elected, 1.0)  # a head's own scores are logs of shares, so this outranks them
        self._keep_best(view, scores, 0)

    def _evict(self, command: Evict) -> None:
        storage, view, resident = self._storage, command.view, command.resident
        if command.host_pages:
            newest = storage.tables[view.slot, ..., resident - len(command.host_pages) : resident]
            storage.host.write(view, storage.pool, newest, command.host_pages)
        if not self._layout.scored:
            self._place(view, EVERY_LAYER, self._recent(view), view.sealed)
            return
        kept = view.sealed - view.dropped
        staying = storage.held[view.slot, ..., max(resident - kept, 0) : resident]
        self._place(view, EVERY_LAYER, functional.pad(staying, (kept - staying.shape[-1], 0), value=-1), view.sealed)

    def _keep_question(self, view: View) -> None:
        """At the end of a prompt: stores its last queries, which have a say in every choice for the reply."""
        valid = view.queries
        positions = torch.arange(valid.stop - QUESTION_QUERIES, valid.stop, device=self._storage.ops.device)
        offsets = positions.clamp_(min=valid.start) % QUERY_HISTORY  # a short prompt repeats its first
        for question, history in zip(self._storage.questions, self._storage.histories, strict=True):
            question[view.slot] = history[view.slot][offsets]

    def _history(self, view: View) -> list[Tensor]:
        """Each layer's latest queries, without any that an earlier turn's rejected drafts or a rewind left behind."""
        histories, valid = [history[view.slot] for history in self._storage.histories], view.queries
        if len(valid) == QUERY_HISTORY:
            return histories
        offsets = torch.arange(valid.start, valid.stop, device=self._storage.ops.device) % QUERY_HISTORY
        return [history[offsets] for history in histories]

    def _pinned(self, view: View, kept: int) -> int:
        return 0 if self._layout.policy == "exact" else min(view.pinned, kept)

    def _recent(self, view: View) -> Tensor:
        pages = torch.arange(view.sealed - view.dropped, dtype=torch.int32, device=self._storage.ops.device)
        pages[self._pinned(view, len(pages)) :] += view.dropped
        return pages.expand(*self._layout.table.shape[:2], -1)

    def _mass(self, view: View, layer: int, queries: Tensor) -> Tensor:
        """`Ops.page_mass` of the sealed pages."""
        host = self._storage.host
        assert host.sketch is not None
        return self._storage.ops.page_mass(queries, host.sketch, layer, host.pages.table[view.slot, : view.sealed])

    def _score(self, mass: Tensor) -> Tensor:
        """[kv heads, sealed pages]: the log of the largest share of attention that any query gives a page."""
        return self._storage.ops.top_shares(mass)[0]

    def _score_for_reply(self, view: View, layer: int, latest: Tensor) -> Tensor:
        """Some pages draw a head whatever the query is. Discounting that habit brings out what one query looks up."""
        queries = torch.cat((latest, self._storage.questions[layer][view.slot]))
        mass = self._mass(view, layer, queries)
        by_query = mass.unflatten(1, (len(queries), -1))  # [kv heads, queries, heads of each, pages]
        by_query.sub_(by_query.mean(1, keepdim=True), alpha=HABIT)
        return self._score(mass)

    def _keep_best(self, view: View, scores: Tensor, first_layer: int) -> None:
        """Fills the pool by `scores` [layers, kv heads, sealed pages], after the pages that always stay."""
        kept = view.sealed - view.dropped
        scores[..., : self._pinned(view, kept)] = torch.inf
        scores[..., -NEWEST_PAGES:] = torch.inf
        chosen = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept].sort().values
        self._place(view, slice(first_layer, first_layer + len(scores)), chosen.int(), view.sealed)

    def _place(self, view: View, layers: slice, chosen: Tensor, recall_below: int) -> None:
        """Rewrites the tables to list `chosen` (-1 is a vacancy), then the open page and those after it.

        A page that is resident keeps its place; the others take the places that come free, in order.
        """
        storage, length = self._storage, self._layout.table_length
        table, held = storage.tables[view.slot, layers], storage.held[view.slot, layers]
        ahead = torch.arange(chosen.shape[-1], length, dtype=torch.int32, device=table.device) + view.dropped
        wanted = torch.cat((chosen, ahead.expand(*chosen.shape[:2], -1)), -1)

        listed = held.contiguous()
        found = torch.searchsorted(listed, wanted).clamp_(max=length - 1)
        present = (listed.gather(-1, found) == wanted) & (wanted >= 0)
        stays = torch.zeros_like(found).scatter_add_(-1, found, present.long())
        freed = stays.argsort(dim=-1, stable=True).gather(-1, ((~present).cumsum(-1) - 1).clamp_(min=0))
        physical = table.gather(-1, torch.where(present, found, freed))
        table.copy_(physical)
        held.copy_(wanted)
        missing = torch.where(present | (wanted >= recall_below), -1, wanted)
        storage.ops.move_pages(storage.pool, storage.host.pages, view.slot, layers.start or 0, missing, physical, False)


def page_votes(shares: Tensor) -> Tensor:
    """[pages], from every head's `shares` [heads, pages]. A page wins when a few heads want it and the rest do not.

    The pages that most heads want, such as the nearest, need no election: those heads keep them anyway.
    """
    best = shares.topk(min(BACKERS, len(shares)), dim=0).values
    others = (shares.sum(0) - best.sum(0)) / max(len(shares) - BACKERS, 1)
    votes = best.mean(0) - BACKGROUND * others
    votes[2:] = votes[2:].maximum(RUN_ON * votes[1:-1])  # the first page is a sink, and no quotation starts there
    return votes
