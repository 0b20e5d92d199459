"""Chooses how many tokens to draft, from measured acceptance and measured cost.

A cycle's cost has two parts. One is the pass itself, which is steady and grows slowly with its rows. The other is its
missed experts, which come and go with the topic and grow almost in step with the rows.

Drafting also keeps an account, in plain steps: accepted drafts pay in, and each cycle's extra cost is taken out. No
width is chosen that the account could not pay for, so no text makes a reply much slower than plain decode.
"""

from collections.abc import Sequence

from laguna_kernels.layout import BLOCK

CHOICES = (0, 1, 3, 7, 15, 31)  # with the anchor, the widths that have graphs
CONFIDENCE_CUTOFF = 0.2  # a DFlash block is cut where the product of its confidences falls under this
PUBLISHED_SURVIVAL = 0.75  # the chance that a draft is accepted, given that those before it were
MEMORY = 0.96  # of the acceptance averages, per block
PASS_MEMORY = 0.7  # of a pass's time, per cycle
MISS_MEMORY = 0.9  # of the time that misses take, per cycle
FIXED_ROWS = 7  # until it is measured, a pass costs this many rows and one more for each draft
MISS_GROWTH = 0.85  # misses grow as the rows to this power, since few rows share a cold expert
EXPLORE_EVERY = 32  # cycles, in turn one width up and one down
EXPLORING = 2  # cycles in a row, since a chained cycle is chosen one early
FIRST_CREDIT = 2.0  # of each reply, so that none can spend what an earlier one gained
MOST_CREDIT = 64.0
ALLOWANCE = 0.01  # paid in for every cycle, so that drafting can be tried again


class WidthControl:
    def __init__(self) -> None:
        # The chance that a block long enough to hold draft i has it accepted.
        self._survival = [PUBLISHED_SURVIVAL ** (depth + 1) for depth in range(BLOCK - 1)]
        self._tried = [0] * (BLOCK - 1)  # the last block that was so deep
        self._pass_seconds: dict[tuple[int, int], float] = {}  # without misses, by size of batch and width
        self._miss_seconds = 0.0  # of a cycle with one row
        self._credit = FIRST_CREDIT
        self._sequences = 1
        self._cycles = 0
        self._blocks = 0

    def begin_reply(self) -> None:
        self._credit = FIRST_CREDIT

    def choose(self, offers: Sequence[int]) -> int:
        """The draft count with the most tokens per second. Each sequence can offer so many drafts."""
        plain = self._cost(len(offers), 0)
        costs = {}  # in plain steps
        for drafts in CHOICES:
            cost = self._cost(len(offers), drafts) / plain
            if drafts and cost - 1 > self._credit:
                break
            costs[drafts] = cost
            if drafts >= max(offers):
                break

        def speed(drafts: int) -> float:
            return sum(1 + sum(self._survival[: min(drafts, offer)]) for offer in offers) / costs[drafts]

        best = max(costs, key=speed)
        turn, cycle = divmod(self._cycles, EXPLORE_EVERY)
        if cycle >= EXPLORE_EVERY - EXPLORING:  # or the neighbours' estimates would never change
            index = CHOICES.index(best) + (-1 if turn % 2 else 1)
            return CHOICES[min(max(index, 0), len(costs) - 1)]
        return best

    def record_block(self, offered: int, accepted: int) -> None:
        self._blocks += 1
        self._credit += accepted / self._sequences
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

    def record_cost(self, sequences: int, drafts: int, seconds: float | None, miss_seconds: float = 0.0) -> None:
        """`seconds` is None for a cycle that ran beside other work. Its misses took `miss_seconds` of it."""
        self._cycles += 1
        self._sequences = sequences
        of_one_row = miss_seconds / _miss_scale(sequences, drafts)
        memory = min(MISS_MEMORY, 1 - 1 / self._cycles)
        self._miss_seconds = memory * self._miss_seconds + (1 - memory) * of_one_row
        if seconds is not None:
            key = (sequences.bit_length(), _width_of(drafts))
            own = max(seconds - miss_seconds, seconds / 10)
            known = self._pass_seconds.get(key, own)
            own = min(own, 2 * known)  # one stall must not rule a width out
            self._pass_seconds[key] = PASS_MEMORY * known + (1 - PASS_MEMORY) * own
        extra = self._cost(sequences, drafts) / self._cost(sequences, 0) - 1
        self._credit = min(self._credit + ALLOWANCE - extra, MOST_CREDIT)

    def _cost(self, sequences: int, drafts: int) -> float:
        """In seconds. A pass that was never timed is scaled from the nearest width that was."""
        batch = sequences.bit_length()
        width = _width_of(drafts)
        misses = self._miss_seconds * _miss_scale(sequences, drafts)
        for near in sorted(CHOICES, key=lambda choice: abs(choice - width)):
            if (batch, near) in self._pass_seconds:
                return self._pass_seconds[batch, near] * (FIXED_ROWS + width) / (FIXED_ROWS + near) + misses
        return 1e-3 * (FIXED_ROWS + width) / FIXED_ROWS + misses


def _width_of(drafts: int) -> int:
    return next(choice for choice in CHOICES if choice >= drafts)


def _miss_scale(sequences: int, drafts: int) -> float:
    return float((sequences * (1 + drafts)) ** MISS_GROWTH)
