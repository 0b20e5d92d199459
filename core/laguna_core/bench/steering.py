"""Makes the engine write a scripted reply through its real decode path, and notes what the model would have chosen."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from laguna_core.bench.perplexity import Perplexity
from laguna_core.bench.proposers import Scripted
from laguna_core.engine import Engine, Request
from laguna_core.engine.prefill import Chunks
from laguna_core.kv.rewind import mark, rewind
from laguna_core.model.forward import LayerHook
from laguna_core.runner.batch import Block, Verdict
from laguna_core.runner.runner import Ticket
from laguna_core.settings import MAX_DRAFT_TOKENS, Sampling
from laguna_core.text.codec import Prompt


@dataclass(frozen=True)
class _PausingChunks(Chunks):
    """Paged chunks end at the pause anyway. Unpaged ones may end anywhere with no change to the result."""

    pause: int

    def end(self, start: int, prompt_length: int) -> int:
        end = super().end(start, prompt_length)
        return min(end, self.pause) if start < self.pause else end


class Steering:
    """Takes over an engine for good. All prompts begin with `document`, which is prefilled once."""

    def __init__(self, engine: Engine, document: Sequence[int]) -> None:
        self.engine = engine
        self.perplexity = Perplexity(engine.runner.target, document)
        self._document = document
        self._context = engine.open_context()
        self._script: Sequence[int] = ()
        self._choices: dict[int, int] = {}
        self._prefill, self._finish = engine.runner.prefill, engine.runner.finish
        vars(engine.runner).update(prefill=self._steered_prefill, finish=self._steered_finish)
        engine.chunks = _PausingChunks(engine.chunks.pool, engine.chunks.size, len(document))
        engine.overlaps = False  # the device would go on from its own tokens
        engine.decoder.draft_tokens = MAX_DRAFT_TOKENS  # only for speed: the draft width changes no token

    def restart(self) -> None:
        """Forgets all that follows the document."""
        rewind(self.engine.runner.storage, self._context, len(self._document))

    def follow(self, prompt: Prompt, reply: Sequence[int]) -> dict[int, int]:
        """The model's greedy choice at each position of the reply, given the script before that position."""
        self._script, self._choices = (*prompt.token_ids, *reply), {}
        drafts = Scripted(self._script, self.engine.setup.shape.vocab, lambda: MAX_DRAFT_TOKENS)
        sampling = Sampling(max_tokens=len(reply), ignore_eos=True)
        self.engine.generate(Request(prompt, sampling, context=self._context, proposer=drafts))
        return {position: self._choices[position] for position in range(len(prompt.token_ids), len(self._script))}

    def _steered_prefill(self, block: Block, on_queries: LayerHook | None = None) -> tuple[Tensor, Tensor]:
        start = block.context.length
        if start == len(self._document):
            mark(self.engine.runner.storage, block.context)
        hidden, sample = self._prefill(block, on_queries)
        self.perplexity.add(start, hidden)
        return hidden, sample.fill_(self._steer(start + block.count, int(sample)))

    def _steered_finish(self, ticket: Ticket) -> list[Verdict]:
        """A lookahead probe comes through here too. The real passes after it overwrite its choices."""
        (verdict,) = self._finish(ticket)
        samples = enumerate(verdict.samples, self._context.length + 1)
        return [Verdict(verdict.tokens, [self._steer(position, sample) for position, sample in samples])]

    def _steer(self, position: int, sample: int) -> int:
        self._choices[position] = sample
        failed = sample < 0  # logits that are not finite, which the engine must get to report
        return sample if failed or position >= len(self._script) else self._script[position]
