"""Prefixes that several requests share, prefilled once and kept on the host."""

from collections.abc import Sequence

from laguna_core.kv.context import Context
from laguna_core.kv.manager import KVManager

MAX_PREFIXES = 4


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """By bisection, since comparing slices is far quicker than a loop over a long prompt."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class PrefixCache:
    def __init__(self, kv: KVManager, budget: int) -> None:
        self.kept: list[Context] = []  # the latest used is last
        self._kv = kv
        self._budget = budget  # bytes of host memory

    def offer(self, context: Context) -> None:
        """Keeps a copy of a context that is on the device, if it fits the budget."""
        size = self._kv.swap_bytes(context)
        if size > self._budget:
            return
        while len(self.kept) >= MAX_PREFIXES or size + sum(map(self._kv.swap_bytes, self.kept)) > self._budget:
            self.evict()
        self.kept.append(Context())
        self._kv.fork(context, self.kept[-1])

    def fill(self, context: Context, tokens: list[int], limit: int, pinned: int) -> None:
        """Gives an empty context the longest kept prefix of the first `limit` tokens, if there is one."""
        usable = [
            kept
            for kept in self.kept
            if kept.length <= limit
            and (not kept.dropped or kept.pinned == pinned)
            and tokens[: kept.length] == kept.tokens
        ]
        if usable:
            best = max(usable, key=lambda kept: kept.length)
            self.kept.remove(best)
            self.kept.append(best)
            self._kv.fork(best, context)

    def evict(self, paged_only: bool = False) -> bool:
        """Drops the least recently used prefix, if there is one."""
        for kept in self.kept:
            if kept.host_pages or not paged_only:
                self.kept.remove(kept)
                self._kv.free(kept)
                return True
        return False
