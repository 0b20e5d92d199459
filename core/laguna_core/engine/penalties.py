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
        self._places = {token: place for place, token in enumerate(self._bias)}
        self._tokens, self._added = array("i", self._bias), array("f", self._bias.values())
        self._in_prompt = self._seen = bytearray()
        if sampling.repetition_penalty != 1:
            present = np.zeros(vocab, bool)
            present[prompt] = True
            self._in_prompt = bytearray(np.packbits(present, bitorder="little").tobytes())
            self._seen = self._in_prompt.copy()

    def count(self, token: int, times: int = 1) -> None:
        """A negative number of times takes it back."""
        sampling = self._sampling
        self._counts[token] = count = self._counts[token] + times
        if self._seen:
            byte, bit = token >> 3, 1 << (token & 7)
            self._seen[byte] = self._seen[byte] & ~bit | (bit if count else self._in_prompt[byte] & bit)
        if sampling.presence_penalty or sampling.frequency_penalty:
            if (place := self._places.setdefault(token, len(self._tokens))) == len(self._tokens):
                self._tokens.append(token)
                self._added.append(0)
            penalty = sampling.frequency_penalty * count + sampling.presence_penalty * (count > 0)
            self._added[place] = self._bias.get(token, 0) - penalty

    def rules(self, drafts: Sequence[int], masks: Sequence[bytes]) -> list[Rule]:
        """One for each mask: the next token's, and then the one after each draft."""
        rules, drafts = [], drafts[: max(len(masks) - 1, 0)]
        for row, allowed in enumerate(masks):
            if row:
                self.count(drafts[row - 1])
            repetition = self._sampling.repetition_penalty
            rules.append(Rule(allowed, self._tokens.tobytes(), self._added.tobytes(), bytes(self._seen), repetition))
        for token in drafts:
            self.count(token, -1)
        return rules
