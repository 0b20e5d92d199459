"""A request as the scheduler sees it: integers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laguna_core.engine.request import CacheMode
from laguna_core.kv.context import Context
from laguna_core.settings import Sampling
from laguna_core.speculate.ngram import Proposer


@dataclass(frozen=True, eq=False)
class Sequence:
    """`tokens` is the prompt and the reply so far, and only the engine adds to it.

    While decoding, the context holds all of them but the last. After a preemption it holds fewer, and the known
    tokens are decoded again, which gives their keys and values the same bits.
    """

    number: int
    tokens: list[int]
    prompt_length: int
    final_length: int
    context: Context
    chat: bool = False  # the caller keeps the context for another turn
    sampling: Sampling = Sampling()  # with its seed drawn
    proposer: Proposer | None = None
    system_tokens: int = 0
    reply_tokens: int = 0  # at the end of the prompt: an earlier reply, which this one continues
    cache: CacheMode = "shared"
    cache_salt: str = ""

    @property
    def reuses(self) -> bool:
        """Whether an earlier prefill can spare some of its own. Log-probabilities need every row."""
        return self.sampling.prompt_logprobs is None

    @cached_property
    def prompt(self) -> np.ndarray:
        return np.array(self.tokens[: self.prompt_length], np.int32)
