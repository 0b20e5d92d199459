"""Drafts that come from the host: the Proposer protocol, and n-gram look-up."""

from array import array
from collections.abc import Sequence
from typing import Protocol

ALONE = (4, 2)  # n-gram lengths, the most telling first, for a model with no drafter
COPYING = (16,)  # beside DFlash: a match this long means that the reply is copying, as a code edit does
TOKEN_BYTES = array("i").itemsize


class Proposer(Protocol):
    """Guesses how one sequence goes on. A wrong guess costs time and nothing else."""

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        """Up to `count` tokens to follow `tokens`, which only ever grows."""
        ...


class NgramLookup:
    """Proposes what followed the latest earlier occurrence of the last few tokens.

    It searches their bytes, which is quick enough that a long prompt needs no index.
    """

    def __init__(self, lengths: Sequence[int] = ALONE) -> None:
        self._lengths = lengths
        self._bytes = bytearray()

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        text = self._bytes
        text += array("i", tokens[len(text) // TOKEN_BYTES :]).tobytes()
        for length in self._lengths:
            ending = text[-length * TOKEN_BYTES :]
            found = text.rfind(ending, 0, len(text) - 1)
            while found > 0 and found % TOKEN_BYTES:
                found = text.rfind(ending, 0, found + len(ending) - 1)
            if found >= 0:
                start = found // TOKEN_BYTES + length
                return [tokens[start + offset % (len(tokens) - start)] for offset in range(count)]
        return ()
