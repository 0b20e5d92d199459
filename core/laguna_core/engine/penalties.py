"""The bias and the penalties of one sequence, kept up to date token by token."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from laguna_core.runner.batch import Rule
from laguna_core.settings import Sampling


class Penalties:
    """As in vLLM: repetition counts the prompt and the reply, presence and frequency the reply alone."""

    def __init__(self, sampling: Sampling, prompt: np.ndarray, vocab: int) -> None:
        self._sampling = sampling
        self._bias = dict(sampling.logit_bias)
        self._counts: Counter[int] = Counter()
        # The tokens whose logits get something added, and how much, in the form that a `Rule` holds.
        self._tokens = array("i", self._bias.keys())
        self._added = array("f", self._bias.values())
        self._places = {token: place for place, token in enumerate(self._tokens)}
        # A bit for each token. Both are empty without a repetition penalty.
        self._in_prompt = b""
        if sampling.repetition_penalty != 1:
            present = np.zeros(vocab, bool)
            present[prompt] = True
            self._in_prompt = np.packbits(present, bitorder="little").tobytes()
        self._seen = bytearray(self._in_prompt)

    def count(self, token: int, times: int = 1) -> None:
        """A negative number of times takes it back."""
        self._counts[token] += times
        if self._seen:
            self._update_seen(token)
        if self._sampling.presence_penalty or self._sampling.frequency_penalty:
            self._update_added(token)

    def _update_seen(self, token: int) -> None:
        byte = token >> 3
        bit = 1 << (token & 7)
        if self._counts[token] or self._in_prompt[byte] & bit:
            self._seen[byte] |= bit
        else:
            self._seen[byte] &= ~bit

    def _update_added(self, token: int) -> None:
        if token not in self._places:
            self._places[token] = len(self._tokens)
            self._tokens.append(token)
            self._added.append(0)
        count = self._counts[token]
        penalty = self._sampling.frequency_penalty * count
        if count > 0:
            penalty += self._sampling.presence_penalty
        self._added[self._places[token]] = self._bias.get(token, 0) - penalty

    def rules(self, drafts: Sequence[int], masks: Sequence[bytes]) -> list[Rule]:
        """One for each mask: the next token's, and then the one after each draft."""
        if not masks:
            return []
        rules = [self._rule(masks[0])]
        followed = drafts[: len(masks) - 1]
        for draft, mask in zip(followed, masks[1:], strict=True):
            self.count(draft)
            rules.append(self._rule(mask))
        for draft in followed:
            self.count(draft, times=-1)
        return rules

    def _rule(self, mask: bytes) -> Rule:
        return Rule(
            allowed=mask,
            tokens=self._tokens.tobytes(),
            added=self._added.tobytes(),
            seen=bytes(self._seen),
            repetition=self._sampling.repetition_penalty,
        )
