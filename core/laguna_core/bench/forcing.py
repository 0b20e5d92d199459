"""Makes the engine write a scripted reply through its real decode path, and notes what the model would have chosen."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from laguna_core.bench.perplexity import Perplexity
from laguna_core.bench.proposers import Scripted
from laguna_core.bench.trace import recording_logits
from laguna_core.engine import Engine, Request, instruments
from laguna_core.events import Stats
from laguna_core.settings import MAX_DRAFT_TOKENS, Sampling
from laguna_core.text.codec import Prompt


@dataclass(frozen=True)
class Followed:
    """What the model made of each position of a reply, given the script before that position."""

    choices: dict[int, int]  # its greedy token, by position
    logits: Tensor  # [reply, vocabulary], on the host
    stats: Stats


class Forcing:
    """The engine's `Observer`. All prompts begin with `document`, which is prefilled once."""

    def __init__(self, engine: Engine, document: Sequence[int]) -> None:
        self.engine = engine
        self.perplexity = Perplexity(engine.runner.target, document)
        self._document = document
        self._context = engine.open_context()
        self._script: Sequence[int] = ()
        self._choices: dict[int, int] = {}
        # With overlap the device would go on from its own tokens. The width is only for speed.
        engine.tune(observer=self, pause=len(document), overlap=False, draft_tokens=MAX_DRAFT_TOKENS)

    def restart(self) -> None:
        """Forgets all that follows the document."""
        instruments.rewind(self.engine, self._context, len(self._document))

    def follow(self, prompt: Prompt, reply: Sequence[int]) -> Followed:
        self._script = (*prompt.token_ids, *reply)
        self._choices = {}
        drafts = Scripted(self._script, self.engine.setup.shape.vocab, lambda: MAX_DRAFT_TOKENS)
        sampling = Sampling(max_tokens=len(reply), ignore_eos=True)
        with recording_logits(self.engine) as logits:
            finished = self.engine.generate(Request(prompt, sampling, context=self._context, proposer=drafts))
        positions = range(len(prompt.token_ids), len(self._script))
        return Followed(
            choices={position: self._choices[position] for position in positions},
            logits=torch.stack([logits[position] for position in positions]),
            stats=finished.stats,
        )

    def prefilled(self, start: int, hidden: Tensor) -> None:
        self.perplexity.add(start, hidden)

    def sampled(self, position: int, token: int) -> int:
        self._choices[position] = token
        failed = token < 0  # logits that are not finite, which the engine must get to report
        return token if failed or position >= len(self._script) else self._script[position]
