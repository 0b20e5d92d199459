"""Prefixes that several requests share, prefilled once and kept on the host."""

from collections.abc import Sequence
from dataclasses import replace

from laguna_core.kv.context import Context
from laguna_core.kv.storage import Storage

MAX_PREFIXES = 4


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """By bisection, since comparing slices is far quicker than a loop over a long prompt."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class PrefixCache:
    def __init__(self, storage: Storage, budget: int) -> None:
        self._storage = storage
        self._budget = budget  # bytes of host memory
        self._kept: list[Context] = []  # the latest used is last

    def offer(self, context: Context) -> None:
        """Keeps a copy of a seated context, if it fits the budget."""
        size_of = self._storage.snapshot_bytes
        size = size_of(context)
        if size > self._budget:
            return
        while len(self._kept) >= MAX_PREFIXES or size + sum(map(size_of, self._kept)) > self._budget:
            self.evict()
        self._kept.append(replace(self._fork(context), snapshot=self._storage.snapshot(context)))

    def find(self, tokens: list[int], limit: int, pinned: int) -> Context:
        """A new context that holds the longest kept prefix of the first `limit` tokens. It may be empty."""
        usable = [
            kept
            for kept in self._kept
            if kept.length <= limit
            and (not kept.dropped or kept.pinned == pinned)
            and tokens[: kept.length] == kept.tokens
        ]
        if not usable:
            return Context()
        best = max(usable, key=lambda kept: kept.length)
        self._kept.remove(best)
        self._kept.append(best)
        return self._fork(best)

    def evict(self, archived_only: bool = False) -> bool:
        """Drops the least recently used prefix, if there is one."""
        for kept in self._kept:
            if kept.entries or not archived_only:
                self._kept.remove(kept)
                self._storage.clear(kept)
                return True
        return False

    def _fork(self, context: Context) -> Context:
        """Archived pages are sealed, so they are shared and not copied."""
        entries = self._storage.space.share_entries(context.entries[: context.archived])
        return replace(context, tokens=list(context.tokens), slot=None, frames=[], entries=entries, marks=[])
