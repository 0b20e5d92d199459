"""Makes the engine write a scripted reply through its real decode path, and notes what the model would have chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from laguna_core.bench.perplexity import Perplexity
from laguna_core.bench.proposers import Scripted
from laguna_core.engine import Engine, Request
from laguna_core.kv.paging.chunks import Chunks
from laguna_core.runner.batch import Prefill, Result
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
        self._prefill, self._result, self._schedule = (
            engine.runner.prefill,
            engine.runner.result,
            engine.scheduler.schedule,
        )
        vars(engine.runner).update(prefill=self._steered_prefill, result=self._steered_result)
        vars(engine.scheduler).update(schedule=self._checkpoint_and_schedule)
        chunks = engine.scheduler.chunks
        engine.scheduler.chunks = _PausingChunks(chunks.pool, chunks.size, len(document))
        # With overlap the device would go on from its own tokens. The width is only for speed.
        engine.tune(overlap=False, draft_tokens=MAX_DRAFT_TOKENS)

    def restart(self) -> None:
        """Forgets all that follows the document."""
        self.engine.scheduler.kv.rewind(self._context, len(self._document))

    def follow(self, prompt: Prompt, reply: Sequence[int]) -> dict[int, int]:
        """The model's greedy choice at each position of the reply, given the script before that position."""
        self._script, self._choices = (*prompt.token_ids, *reply), {}
        drafts = Scripted(self._script, self.engine.setup.shape.vocab, lambda: MAX_DRAFT_TOKENS)
        sampling = Sampling(max_tokens=len(reply), ignore_eos=True)
        self.engine.generate(Request(prompt, sampling, context=self._context, proposer=drafts))
        return {position: self._choices[position] for position in range(len(prompt.token_ids), len(self._script))}

    def _checkpoint_and_schedule(self) -> object:
        if self._context.length == len(self._document):
            self.engine.scheduler.kv.checkpoint(self._context)
        return self._schedule()

    def _steered_prefill(self, chunk: Prefill) -> tuple[Tensor, Tensor]:
        start, (hidden, sample) = chunk.block.view.length, self._prefill(replace(chunk, graphed=False))
        assert hidden is not None
        self.perplexity.add(start, hidden)
        return hidden, sample.fill_(self._steer(start + chunk.block.count, int(sample)))

    def _steered_result(self) -> Result:
        result = self._result()
        if not result.verified:
            return result
        (verified,) = result.verified
        samples = tuple(self._steer(*each) for each in enumerate(verified.samples, self._context.length + 1))
        return replace(result, verified=(replace(verified, samples=samples),))

    def _steer(self, position: int, sample: int) -> int:
        self._choices[position] = sample
        failed = sample < 0  # logits that are not finite, which the engine must get to report
        return sample if failed or position >= len(self._script) else self._script[position]
