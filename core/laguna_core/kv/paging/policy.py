"""KVFlash: which pages each layer and KV head keeps in the pool.

A choice depends on the tokens and the queries alone, never on what was resident before. Nothing here waits for the
GPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

from laguna_core.kv import commands as do
from laguna_core.kv.commands import View
from laguna_core.kv.layout import QUESTION_QUERIES
from laguna_core.kv.storage import Storage
from laguna_core.platform.group import Group
from laguna_kernels.layout import PAGE, QUERY_HISTORY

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

    def apply(self, command: do.PagingCommand) -> None:
        storage = self._storage
        match command:
            case do.Archive(slot, entry, _, pages):
                storage.archive.write(command, storage.pool, storage.tables[slot, ..., entry : entry + len(pages)])
            case do.Evict(view, resident):
                self._evict(view, resident)
            case do.SaveSlot():
                self._save_slot(command)
            case do.LoadSlot():
                self._load_slot(command)
            case do.KeepQuestion(view):
                self._keep_question(view)
            case do.ChooseForReply(view):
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

    def _evict(self, view: View, resident: int) -> None:
        storage = self._storage
        if not self._layout.scored:
            self._place(view, EVERY_LAYER, self._recent(view))
            return
        kept = view.sealed - view.dropped
        staying = storage.held[view.slot, ..., max(resident - kept, 0) : resident]
        self._place(view, EVERY_LAYER, functional.pad(staying, (kept - staying.shape[-1], 0), value=-1))

    def _save_slot(self, command: do.SaveSlot) -> None:
        storage = self._storage
        view = command.view
        if view.dropped and view.length % PAGE:
            physical = storage.tables[view.slot, ..., view.sealed - view.dropped].long()  # [layers, kv heads]
            layers = torch.arange(physical.shape[0], device=physical.device)
            heads = torch.arange(physical.shape[1], device=physical.device)
            storage.pool[command.open_page] = storage.pool[physical, layers[:, None], heads]
        if command.slot_pages:
            parts = storage.slots[view.slot].split(self._layout.page_bytes)
            for number, part in zip(command.slot_pages, parts, strict=True):
                storage.pages[number, : len(part)] = part

    def _load_slot(self, command: do.LoadSlot) -> None:
        """The slot's page table is new, so every head has the same pages, and only the open one is filled."""
        storage = self._storage
        layout = self._layout
        view = command.view
        if command.slot_pages:
            saved = torch.cat([storage.pages[number] for number in command.slot_pages])
            storage.slots[view.slot, : layout.query_bytes] = saved[: layout.query_bytes]
            if command.same_pages:
                held_part = slice(layout.slot_bytes - layout.table.size, layout.slot_bytes)
                storage.slots[view.slot, held_part] = saved[held_part]
        if not view.dropped:
            return
        held = storage.held[view.slot]
        if not command.same_pages:
            held.copy_(self._with_open_pages(view, self._recent(view)))
        kept = view.sealed - view.dropped
        physical = storage.tables[view.slot, ..., :kept]
        storage.ops.move_pages(storage.pool, storage.archive.pages, view.slot, 0, held[..., :kept], physical, False)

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
        archive = self._storage.archive
        assert archive.sketch is not None
        sealed = archive.pages.table[view.slot, : view.sealed]
        return self._storage.ops.page_mass(queries, archive.sketch, layer, sealed)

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
        self._place(view, slice(first_layer, first_layer + len(scores)), chosen.int())

    def _with_open_pages(self, view: View, chosen: Tensor) -> Tensor:
        """A whole page table of logical pages: `chosen`, then the open page and those after it."""
        entries = torch.arange(chosen.shape[-1], self._layout.table_length, dtype=torch.int32, device=chosen.device)
        ahead = entries + view.dropped
        return torch.cat((chosen, ahead.expand(*chosen.shape[:2], -1)), -1)

    def _place(self, view: View, layers: slice, chosen: Tensor) -> None:
        """Rewrites the tables to list `chosen` (-1 is a vacancy), then the open page and those after it.

        A page that is resident keeps its place; the others take the places that come free, in order.
        """
        storage, length = self._storage, self._layout.table_length
        table, held = storage.tables[view.slot, layers], storage.held[view.slot, layers]
        wanted = self._with_open_pages(view, chosen)

        listed = held.contiguous()
        found = torch.searchsorted(listed, wanted).clamp_(max=length - 1)
        present = (listed.gather(-1, found) == wanted) & (wanted >= 0)
        stays = torch.zeros_like(found).scatter_add_(-1, found, present.long())
        freed = stays.argsort(dim=-1, stable=True).gather(-1, ((~present).cumsum(-1) - 1).clamp_(min=0))
        physical = table.gather(-1, torch.where(present, found, freed))
        table.copy_(physical)
        held.copy_(wanted)
        missing = torch.where(present | (wanted >= view.sealed), -1, wanted)
        storage.ops.move_pages(
            storage.pool, storage.archive.pages, view.slot, layers.start or 0, missing, physical, False
        )


def page_votes(shares: Tensor) -> Tensor:
    """[pages], from every head's `shares` [heads, pages]. A page wins when a few heads want it and the rest do not.

    The pages that most heads want, such as the nearest, need no election: those heads keep them anyway.
    """
    best = shares.topk(min(BACKERS, len(shares)), dim=0).values
    others = (shares.sum(0) - best.sum(0)) / max(len(shares) - BACKERS, 1)
    votes = best.mean(0) - BACKGROUND * others
    votes[2:] = votes[2:].maximum(RUN_ON * votes[1:-1])  # the first page is a sink, and no quotation starts there
    return votes
