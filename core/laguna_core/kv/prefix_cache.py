"""Prefixes that later requests go on from. They share full pages with each other and with running sequences.

A prefix also holds the window layers as they were at its end. So it serves a request that agrees with it to the end,
or to within what the windows still remember.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from laguna_core.kv.context import Context
from laguna_core.kv.kept_pages import Kept, KeptPages
from laguna_core.kv.layout import pages_for
from laguna_core.kv.manager import KVManager
from laguna_kernels.layout import PAGE, QUERY_HISTORY

MAX_PREFIXES = 128
MAX_SUPERSEDED = 12


def common_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differing[0]) if len(differing) else length


@dataclass(eq=False)
class Prefix:
    tokens: np.ndarray
    salt: str
    written: int
    exact: bool  # a cold start of any longer prompt computes the same bits
    branch: bool  # several conversations start from it
    pages: list[Kept] = field(default_factory=list)
    window_pages: list[Kept] = field(default_factory=list)
    paged: Context | None = None  # instead of those, for a context that has paged: a swapped-out copy
    superseded: bool = False  # by a longer one, so only an edit or a retry would want it


@dataclass(frozen=True)
class Match:
    prefix: Prefix | None = None
    position: int = 0
    common: int = 0  # the most that the prompt has in common with any prefix, whether or not one can go on from there

    @property
    def shared_pages(self) -> list[int]:
        """Those that it need not allocate."""
        pages = self.prefix.pages[: self.position // PAGE] if self.prefix else []
        return [each.page for each in pages if each.page is not None]


class PrefixCache:
    def __init__(self, kv: KVManager, budget: int, cheap_pages: int) -> None:
        """`budget` is in bytes of host memory."""
        self.prefixes: list[Prefix] = []  # the latest used is last
        self._paged_budget = budget // 2 * kv.layout.pages_out
        self.kept = KeptPages(kv, (budget - self._paged_budget) // kv.layout.page_bytes, cheap_pages)
        self._kv = kv
        self._clock = count(1)

    def offer(self, context: Context, salt: str, exact: bool, branch: bool = False, final: bool = False) -> None:
        """Keeps a context as it is now, if there is room. A `final` one is about to be freed, so nothing is copied."""
        # Assume the longest rejected block, so that what can be reused does not depend on the draft width.
        written = context.written if exact else max(context.written, context.length + self._kv.layout.most_drafts)
        new = Prefix(np.array(context.tokens, np.int32), salt, written, exact, branch)
        earlier = [old for old in self._salted(salt) if common_length(old.tokens, new.tokens) == len(old.tokens)]
        if any(len(old.tokens) == context.length and old.exact >= exact for old in earlier):
            return
        if not (self._keep_paged(new, context) if context.shuffled else self._keep(new, context, final)):
            return
        for old in earlier:
            old.superseded = not old.branch
        self.prefixes.append(new)
        self._touch(new)
        while len(self.prefixes) > MAX_PREFIXES or sum(each.superseded for each in self.prefixes) > MAX_SUPERSEDED:
            self.drop()

    def find(self, prompt: np.ndarray, salt: str, limit: int, pinned: int, exact: bool) -> Match:
        """The prefix that spares most of the first `limit` tokens."""
        best, longest = Match(), 0
        # Pages are chosen by the latest queries, which only a paged prefix keeps.
        unpaged_limit = min(limit, len(prompt) - QUERY_HISTORY * self._kv.layout.scored)
        for prefix in self._salted(salt):
            common = common_length(prefix.tokens, prompt)
            longest, position = max(longest, common), min(common, limit if prefix.paged else unpaged_limit)
            if prefix.paged is None:
                usable = self._kv.remembers(prefix.written, position)
            else:
                usable = position == len(prefix.tokens) and prefix.paged.pinned == pinned
            if usable and prefix.exact >= exact and position >= max(best.position, 1):
                best = Match(prefix, position)
        return Match(best.prefix, best.position, longest)

    def fill(self, context: Context, match: Match) -> bool:
        """Gives an empty context the match, if there is a slot and room for it."""
        kv, prefix, position = self._kv, match.prefix, match.position
        assert prefix is not None
        self._touch(prefix)
        if prefix.paged is not None:
            kv.fork(prefix.paged, context)
        else:
            sealed, guard = position // PAGE, kv.pages.share(match.shared_pages)
            lacking = pages_for(position) + kv.layout.window_pages(position) - len(guard)
            self.make_room(lacking, spared=prefix)
            fits = kv.slots.free and lacking <= kv.pages.free
            if fits:
                pages = self.kept.bring(prefix.pages[:sealed])
                kv.attach(context, prefix.tokens[:position].tolist(), pages, prefix.written)
                self.kept.copy_into(prefix.pages[sealed:], context.pages[sealed:])
                self.kept.copy_into(prefix.window_pages, context.window_pages)
            kv.pages.release(guard)
            if not fits:
                return False
        context.exact = prefix.exact
        return True

    def make_room(self, pages: int, spared: Prefix | None = None, shared_too: bool = False) -> bool:
        """Before `pages` are taken: sends to the host what nobody uses and would cost experts, least recent first.

        With `shared_too` it gives up every page on the device. Gives whether anything went.
        """
        kv, kept, changed = self._kv, self.kept, False
        while shared_too or not kept.has_room(pages) or kv.pages.extent > kept.cheap:
            idle = [each for page, each in kept.on_device.items() if shared_too or kv.pages.owners[page] == 1]
            idle.sort(key=lambda each: ((each.page or 0) < kept.cheap, each.used, -(each.page or 0)))
            costly = sum((each.page or 0) >= kept.cheap for each in idle)
            going = idle if shared_too else idle[: max(len(kv.pages.owners) + pages - kept.cheap, costly)]
            if sum(each.host is None for each in going) <= kept.host.free:
                kept.offload(going)
                return changed or bool(going)
            if not self.drop(spared):
                break
            changed = True
        return changed

    def drop(self, spared: Prefix | None = None, paged_only: bool = False) -> bool:
        """Forgets the least recently used prefix, a superseded one first, if there is one."""
        candidates = [each for each in self.prefixes if each is not spared and (each.paged or not paged_only)]
        if not candidates:
            return False
        prefix = min(candidates, key=lambda each: not each.superseded)
        self.prefixes.remove(prefix)
        self.kept.release([*prefix.pages, *prefix.window_pages])
        if prefix.paged is not None:
            self._kv.free(prefix.paged)
        return True

    def _keep(self, prefix: Prefix, context: Context, final: bool) -> bool:
        full, kept = context.pages[: pages_for(context.length)], self.kept
        pages = [*full, *context.window_pages[: self._kv.layout.window_pages(context.length)]]
        shared = len(pages) if final else context.length // PAGE * self._kv.may_share(context)
        copied = len(pages) - shared
        self.make_room(copied)
        while not kept.has_room(copied) and kept.host.free < copied:
            if not self.drop():
                return False
        held = [*map(kept.share, pages[:shared]), *(kept.copy(pages[shared:]) if copied else ())]
        for each in held:
            each.prefixes += 1
        prefix.pages, prefix.window_pages = held[: len(full)], held[len(full) :]
        # Where conversations take turns on the device, copy between the turns, and not while the next one waits.
        if final and kept.host.owners and kept.host.free >= 2 * sum(each.host is None for each in held):
            kept.back_up(held)
        return True

    def _keep_paged(self, prefix: Prefix, context: Context) -> bool:
        size_of = self._kv.swap_bytes
        if (room := self._paged_budget - size_of(context)) < 0:
            return False
        while sum(size_of(each.paged) for each in self.prefixes if each.paged) > room:
            self.drop(paged_only=True)
        prefix.paged = Context()
        self._kv.fork(context, prefix.paged)
        return True

    def _salted(self, salt: str) -> list[Prefix]:
        return [prefix for prefix in self.prefixes if prefix.salt == salt]

    def _touch(self, prefix: Prefix) -> None:
        self.prefixes.append(self.prefixes.pop(self.prefixes.index(prefix)))
        now = next(self._clock)
        for each in (*prefix.pages, *prefix.window_pages):
            each.used = now
