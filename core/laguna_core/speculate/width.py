"""Chooses how many tokens to draft, from measured acceptance and measured cost."""

from bisect import bisect
from collections.abc import Sequence

from laguna_kernels.layout import BLOCK

CHOICES = (0, 1, 3, 7, 15, 31)  # with the anchor, the widths that have graphs
CONFIDENCE_CUTOFF = 0.2  # a DFlash block is cut where the product of its confidences falls under this
MEMORY = 0.96  # of the acceptance averages, per block
MISS_RATES = (0.01, 0.05, 0.2)
FIXED_ROWS = 7  # with no misses, a pass costs this many rows and one more for each draft
EXPLORE_EVERY = 64  # cycles
EXPLORING = (30, 31)  # two in a row, since a chained cycle is chosen one early


class WidthControl:
    def __init__(self) -> None:
        # The chance that a block long enough to hold draft i has it accepted. It starts at the published rates.
        self._survival = [0.75 ** (depth + 1) for depth in range(BLOCK - 1)]
        self._seconds: dict[tuple[int, int, int], float] = {}
        self._missed = 0.0  # the recent share of experts that had to be fetched
        self._tried = [0] * (BLOCK - 1)
        self._cycles = self._blocks = 0

    def choose(self, offers: Sequence[int]) -> int:
        """The draft count with the most tokens per second. Each sequence can offer so many drafts."""
        batch, longest = len(offers).bit_length(), max(offers)
        if not longest:
            return 0
        choices = [drafts for index, drafts in enumerate(CHOICES) if index == 0 or CHOICES[index - 1] < longest]
        gains = [1.0]
        for chance in self._survival:
            gains.append(gains[-1] + chance)
        best = max(choices, key=lambda n: sum(gains[min(n, offer)] for offer in offers) / self._cost(batch, n))
        if self._cycles % (EXPLORE_EVERY // 2) in EXPLORING:
            # Try the neighbours in turn, or their estimates would never change.
            step = 1 if self._cycles % EXPLORE_EVERY < EXPLORE_EVERY // 2 else -1
            best = choices[min(max(choices.index(best) + step, 0), len(choices) - 1)]
        return best

    def record_block(self, offered: int, accepted: int) -> None:
        self._blocks += 1
        for depth in range(offered):
            # A depth that is seldom tried must learn more from each try.
            memory = MEMORY ** min(self._blocks - self._tried[depth], 8)
            self._survival[depth] = memory * self._survival[depth] + (1 - memory) * (depth < accepted)
            self._tried[depth] = self._blocks
        known = sum(map(bool, self._tried))
        for depth in range(max(offered, 1), BLOCK - 1):
            if depth >= known > 0:  # until it is tried, drafts are taken to go on failing at the same rate
                self._survival[depth] = self._survival[known - 1] * self._survival[depth - known]
            self._survival[depth] = min(self._survival[depth], self._survival[depth - 1])

    def record_cost(self, sequences: int, drafts: int, seconds: float | None, missed: float = 0.0) -> None:
        """`seconds` is None for a cycle that ran beside other work. Costs are kept apart by the miss rate."""
        self._missed = 0.9 * self._missed + 0.1 * missed
        key = (
            bisect(MISS_RATES, self._missed),
            sequences.bit_length(),
            next(choice for choice in CHOICES if choice >= drafts),
        )
        self._cycles += 1
        if seconds is None:
            return
        known = self._seconds.get(key, seconds)
        self._seconds[key] = 0.7 * known + 0.3 * min(seconds, 2 * known)  # one stall must not rule a width out

    def _cost(self, batch: int, drafts: int) -> float:
        """Measured, or else scaled from the nearest width that was. Misses make it grow faster with the rows."""
        regime, fixed = bisect(MISS_RATES, self._missed), 2 + (FIXED_ROWS - 2) / (1 + 30 * self._missed)
        for near in sorted(CHOICES, key=lambda choice: abs(choice - drafts)):
            if (regime, batch, near) in self._seconds:
                return self._seconds[regime, batch, near] * (fixed + drafts) / (fixed + near)
        return fixed + drafts
