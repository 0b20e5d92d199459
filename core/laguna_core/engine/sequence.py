"""A request as the scheduler sees it: integers."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from laguna_core.engine.request import CacheMode
from laguna_core.kv.context import Context
from laguna_core.kv.prefix import Prefix
from laguna_core.kv.tables import Table
from laguna_core.settings import Sampling
from laguna_core.speculate.ngram import Proposer


@dataclass(frozen=True, eq=False)
class Sequence:
    """`tokens` is the prompt and the reply so far, and only the engine adds to it.

    While decoding, the table holds all of them but the last. If it was preempted and its snapshot evicted, it holds
    fewer, and the known tokens are decoded again, which gives their keys and values the same bits.
    """

    number: int
    tokens: list[int]
    prompt_length: int
    final_length: int
    sampling: Sampling = Sampling()  # with its seed drawn
    proposer: Proposer | None = None
    system_tokens: int = 0
    reply_tokens: int = 0  # at the end of the prompt: an earlier reply, which this one continues
    table: Table = field(default_factory=Table)

    # For the store
    context: Context | None = None  # holds the snapshots that are taken of it
    keeps: CacheMode = "shared"
    inexact: bool = False  # it may start from others' snapshots whose bits are not those of a cold start
    cache_salt: str = ""
    persist: bool = False

    # For fairness
    batch: bool = False
    client: str = ""
    group: str = ""

    @cached_property
    def prefix(self) -> Prefix:
        """The prompt's."""
        return Prefix.of(self.tokens[: self.prompt_length], self.cache_salt)

    @property
    def prompt(self) -> np.ndarray:
        return self.prefix.tokens
