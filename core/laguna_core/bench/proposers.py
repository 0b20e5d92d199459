"""Scripted drafts, which set the acceptance that random weights cannot give."""

import random
from collections.abc import Callable, Sequence

PUBLISHED_TOKENS_PER_PASS = 3.8  # with up to seven drafts


class Scripted:
    """Proposes the true continuation for `right()` tokens, then random wrong ones, which keep the routing spread."""

    def __init__(self, truth: Sequence[int], vocab: int, right: Callable[[], int]) -> None:
        self._truth = truth  # prompt and reply
        self._vocab = vocab
        self._right = right
        self._random = random.Random(0)

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        truth, right = self._truth[len(tokens) : len(tokens) + count], self._right()
        return [
            token if depth < right else (token + self._random.randrange(1, self._vocab)) % self._vocab
            for depth, token in enumerate(truth)
        ]


class Scattered:
    """Random tokens that depend on the position alone. A random drafter repeats one token, which few experts serve."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        return random.Random(len(tokens)).choices(range(self._vocab), k=count)


def published_acceptance() -> Callable[[], int]:
    """Accepted drafts per pass, in a fixed pattern whose mean gives the published tokens per pass."""
    pattern, turn = (3, 0, 7, 1, 2, 5, 1, 3, 0, 6), -1
    assert 1 + sum(pattern) / len(pattern) == PUBLISHED_TOKENS_PER_PASS

    def right() -> int:
        nonlocal turn
        turn += 1
        return pattern[turn % len(pattern)]

    return right
