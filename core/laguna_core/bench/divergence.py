"""How far one engine's predictions are from another's."""

from typing import NamedTuple

import torch
from torch import Tensor

KEPT = 256  # the likeliest tokens at each position; all the others count as one


class Predictions(NamedTuple):
    """What an engine expected at each position of a reply."""

    tokens: Tensor  # [positions, KEPT]
    logprobs: Tensor  # [positions, KEPT + 1]

    @classmethod
    def of(cls, logits: Tensor) -> "Predictions":
        tokens = logits.topk(min(KEPT, logits.shape[1] - 1)).indices
        return cls(tokens, _logprobs(logits, tokens))

    def divergence(self, logits: Tensor) -> float:
        """The KL divergence of other logits from these, in nats, added over the positions."""
        return float((self.logprobs.exp() * (self.logprobs - _logprobs(logits, self.tokens))).sum())


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    rest = logits.scatter(1, tokens, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat((logits.gather(1, tokens), rest), 1).double().log_softmax(1)
