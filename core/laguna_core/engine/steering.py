"""The engine's side of steered requests: those wait for their grammar, and their cycles are drawn in a second part."""

from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import cached_property

from laguna_core.engine.guide import Compiled, Grammars
from laguna_core.engine.output import Output
from laguna_core.engine.rules import ForcedDrafts
from laguna_core.engine.scheduler import Scheduled
from laguna_core.engine.sequence import Sequence
from laguna_core.errors import UsageError
from laguna_core.runner.batch import Batch, Steer
from laguna_core.runner.runner import Runner
from laguna_core.settings import Sampling
from laguna_core.text.codec import Codec

IDLE_WAIT = 0.02  # seconds that a step with nothing else to do waits for a grammar


def check_steering(sampling: Sampling, codec: Codec) -> None:
    """What `Sampling` cannot check without the model."""
    sampling.check_ids(codec.vocab_size)
    if sampling.constraint is not None and not codec.stop_ids:
        raise UsageError("This model has no end token, which a constraint needs. Set eos_token_id in its config.json.")


class Steering:
    def __init__(self, runner: Runner, codec: Codec, outputs: dict[int, Output]) -> None:
        self._runner = runner
        self._codec = codec
        self._outputs = outputs
        self._held: dict[Future[Compiled], list[Output]] = {}
        self._undrawn: Scheduled | None = None

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._codec)

    def hold(self, output: Output) -> bool:
        """Whether the request must wait for `release`."""
        if (constraint := output.sequence.sampling.constraint) is not None:
            self._held.setdefault(self._grammars.compile(constraint), []).append(output)
        return constraint is not None

    def release(self) -> list[Output]:
        """Those whose grammar has been compiled. One that has ended has a grammar that could not be."""
        self._forget_ended()
        if not self._held:
            return []
        idle = sum(map(len, self._held.values())) >= len(self._outputs)
        done = wait(self._held, IDLE_WAIT * idle, FIRST_COMPLETED).done
        released = []
        for compiled in [each for each in self._held if each in done]:
            for output in self._held.pop(compiled):
                output.follow(compiled)
                released.append(output)
        return released

    def _forget_ended(self) -> None:
        """A grammar that nobody waits for any more is not compiled, unless that has begun."""
        for compiled, outputs in list(self._held.items()):
            outputs[:] = [output for output in outputs if output.reason is None]
            if not outputs:
                compiled.cancel()
                del self._held[compiled]

    def steer(self, scheduled: Scheduled) -> Scheduled:
        """The batch with what its steered sequences need. Others' batches stay as they are."""
        batch, admitted = scheduled.batch, scheduled.prefilling
        if admitted and (rules := self._outputs[admitted[0].sequence.number].rules):
            (chunk,) = batch.prefill
            batch = replace(batch, prefill=(replace(chunk, steer=rules.steer_chunk(chunk)),))
        if batch.decode and any(each.sampling.steered for each in scheduled.decoding):
            batch = replace(batch, decode=replace(batch.decode, steered=True))
            self._undrawn = replace(scheduled, batch=batch)
            return self._undrawn
        return scheduled if batch is scheduled.batch else replace(scheduled, batch=batch)

    def draw(self, oldest: Scheduled, strayed: Collection[Sequence] = ()) -> None:
        """Launches the rest of the oldest running cycle, if it waits for rules. All before it have been taken."""
        if oldest is not self._undrawn:
            return
        self._undrawn, steers = None, []
        for sequence, tokens in zip(oldest.decoding, self._runner.steering.drafted(), strict=True):
            rules = None if sequence in strayed else self._outputs[sequence.number].rules
            steers.append(rules.steer(sequence.context.length + 1, tokens[1:]) if rules else Steer())
        self._runner.launch(Batch(draw=tuple(steers)))

    def may_chain(self, running: Scheduled) -> bool:
        """A cycle that is queued behind a running one cannot know which tokens the grammar will force."""
        return running.batch.decode is None or not (
            running.batch.decode.steered
            and any(
                isinstance(each.proposer, ForcedDrafts) and each.proposer.expected(len(each.tokens))
                for each in running.decoding
            )
        )
