"""The perplexity of the second half of a document, from the hidden states of its real prefill chunks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from laguna_core.model.forward import Target

ROWS = 64  # of logits at a time, which the plan has room for


class Perplexity:
    """The first half is left out, because pools of up to half the document hold all that comes before it."""

    def __init__(self, target: Target, document: Sequence[int]) -> None:
        self._target = target
        self._document = document
        self._losses: dict[int, float] = {}  # by the position of the token that is predicted

    @property
    def value(self) -> float:
        return math.exp(math.fsum(self._losses.values()) / len(self._losses))

    def add(self, start: int, hidden: Tensor) -> None:
        """`hidden` is the chunk that begins at position `start`."""
        end = min(start + len(hidden) + 1, len(self._document))
        for first in range(max(start + 1, len(self._document) // 2), end, ROWS):
            last = min(first + ROWS, end)
            logits = self._target.logits(hidden[first - 1 - start : last - 1 - start]).float()
            truth = torch.tensor(self._document[first:last], device=logits.device)
            losses = torch.nn.functional.cross_entropy(logits, truth, reduction="none")
            self._losses.update(enumerate(losses.tolist(), first))
