"""A matcher for a list of choices, which allows each only in its usual tokens.

A grammar would allow any spelling, so a likely fragment such as "b" could decide for "bad" against a likelier "good".
"""

import math
from collections.abc import Iterable, Sequence

Node = dict[int, "Node"]  # by the next token; an end token leads to an empty one


def only(tokens: Iterable[int], vocab: int) -> bytes:
    """A mask in llguidance's form: a bit for each token, in words of 32."""
    words = math.ceil(vocab / 32)
    mask = bytearray(4 * words)
    for token in tokens:
        mask[token >> 3] |= 1 << (token & 7)
    return bytes(mask)


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] & (1 << (token & 7)))


class ChoiceMatcher:
    """With the methods of llguidance's `LLMatcher` that `Guide` uses."""

    def __init__(self, spellings: Iterable[Sequence[int]], ends: Iterable[int], vocab: int) -> None:
        self._ends = frozenset(ends)
        self._vocab = vocab
        self._path: list[Node] = [{}]  # from the root, one node for each token taken
        for tokens in spellings:
            node = self._path[0]
            for token in tokens:
                node = node.setdefault(token, {})
            for end in self._ends:
                node[end] = {}

    def deep_copy(self) -> "ChoiceMatcher":
        copy = ChoiceMatcher((), self._ends, self._vocab)
        copy._path = self._path.copy()
        return copy

    def compute_bitmask(self) -> bytes:
        return only(self._path[-1], self._vocab)

    def compute_ff_tokens(self) -> list[int]:
        node = self._path[-1]
        forced = []
        while len(node) == 1 and self._ends.isdisjoint(node):
            (token,) = node
            forced.append(token)
            node = node[token]
        return forced

    def consume_token(self, token: int) -> bool:
        node = self._path[-1]
        if token not in node:
            return False
        self._path.append(node[token])
        return True

    def consume_tokens(self, tokens: list[int]) -> bool:
        return all(map(self.consume_token, tokens))

    def rollback(self, count: int) -> bool:
        del self._path[len(self._path) - count :]
        return True

    def is_accepting(self) -> bool:
        return not self._ends.isdisjoint(self._path[-1])

    def is_stopped(self) -> bool:
        return self._path[-1].keys() == self._ends

    def is_error(self) -> bool:
        return False

    def get_error(self) -> str:
        return ""
