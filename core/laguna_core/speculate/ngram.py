"""Drafts that come from the host: the Proposer protocol, and n-gram look-up."""

from collections.abc import Sequence
from typing import Protocol

LENGTHS = (4, 2)  # of the n-grams, the most telling first


class Proposer(Protocol):
    """Guesses how one sequence goes on. A wrong guess costs time and nothing else."""

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        """Up to `count` tokens to follow `tokens`, which only ever grows."""
        ...


class NgramLookup:
    """Proposes what followed the latest earlier occurrence of the last few tokens."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        for length in LENGTHS:
            for end in range(max(self._indexed, length), len(tokens)):
                self._follows[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens)
        for length in LENGTHS:
            if start := self._follows.get(tuple(tokens[-length:])):
                period = len(tokens) - start
                return [tokens[start + offset % period] for offset in range(count)]
        return ()
