"""The one loop behind every command. A step schedules a batch, runs it, and updates the sequences with its result."""

import secrets
from collections import abc, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, get_args

from laguna_core.engine import saved
from laguna_core.engine.drafts import Tuning
from laguna_core.engine.interrupts import interrupts_deferred
from laguna_core.engine.output import Output
from laguna_core.engine.queues import Admitted
from laguna_core.engine.request import CacheMode, Request
from laguna_core.engine.rules import ForcedDrafts
from laguna_core.engine.scheduler import Scheduled, Scheduler
from laguna_core.engine.sequence import Sequence
from laguna_core.engine.steering import Steering, check_steering
from laguna_core.errors import EngineError, LagunaError, UsageError
from laguna_core.events import Event, Finished, Prefilled, Restored
from laguna_core.kv.context import Context
from laguna_core.plan.setup import Setup
from laguna_core.platform.device import current
from laguna_core.runner.batch import Batch, Block, Misses, Prefill, Result, Verified
from laguna_core.runner.runner import Runner
from laguna_core.speculate.ngram import ALONE, COPYING, NgramLookup


class Engine:
    """One thread at a time may call it."""

    def __init__(self, setup: Setup, runner: Runner) -> None:
        self.setup = setup
        self.runner = runner
        tuning = Tuning(setup.settings.draft_tokens, overlap=runner.ops.device.type != "cpu")
        self.scheduler = Scheduler(runner.storage.layout, setup.plan, tuning)
        self.fault: LagunaError | None = None  # once set, the engine takes no more requests
        self._numbers = count()
        self._outputs: dict[int, Output] = {}
        self._steering = Steering(runner, setup.codec, self._outputs)
        self._cancelled: set[int] = set()
        self._running: deque[Scheduled] = deque()
        self._events: list[Event] = []

    @property
    def busy(self) -> bool:
        return bool(self._outputs or self._events)

    def open_context(self) -> Context:
        """Pass it in each request of a chat, and whatever prefix still matches is not prefilled again."""
        return Context()

    def close_context(self, context: Context) -> None:
        """Frees a context's memory now. It can be used again, from empty."""
        self._check_idle(context)
        if self.fault is None:
            with self._guarded():
                self.scheduler.queues.forget(context)
                self.flush()

    def save_context(self, context: Context, path: Path, ids: abc.Sequence[int] = ()) -> int:
        """Writes a KV file, and gives the number of tokens saved. `ids` are kept for the caller. Raises OSError."""
        return saved.save_context(self, context, path, ids)

    def restore_context(self, context: Context, path: Path) -> Restored:
        """Replaces what `context` holds. Raises UsageError for a stale or damaged file."""
        return saved.restore_context(self, context, path)

    def submit(self, request: Request) -> int:
        """Queues a request and gives the number that its events carry."""
        if self.fault is not None:
            raise self.fault
        self.setup.check_prompt(request.prompt.token_ids)
        check_steering(request.sampling, self.setup.codec)
        if request.cache not in get_args(CacheMode):
            raise UsageError(f"cache must be one of {', '.join(get_args(CacheMode))}; got {request.cache!r:.60}.")
        if request.context is not None:
            self._check_idle(request.context)
        sequence = self._sequence(request)
        output = Output(sequence, request, self.setup.codec)
        with interrupts_deferred():
            self._outputs[sequence.number] = output
            if not self._steering.hold(output):
                self.scheduler.queues.waiting.append(sequence)
        return sequence.number

    def cancel(self, request: int) -> None:
        """The next step finishes the request with what it has so far."""
        self._cancelled.update(self._outputs.keys() & {request})

    def step(self) -> list[Event]:
        """Runs one decode cycle for all running requests, and one prefill pass.

        Ctrl-C is raised once the step is whole, and the next call gives its events.
        """
        if self.fault is not None and not self._events:
            raise self.fault
        if not self._events:
            with self._guarded():
                self._step()
        events, self._events = self._events, []
        return events

    def generate(self, request: Request) -> Finished:
        """Runs one request to its end, on an engine that has no others. Its error, if any, is raised."""
        if self.busy:
            raise UsageError("generate() would drop the events of other requests. Use submit() and step().")
        events: list[Event] = []
        try:
            self.submit(request)
            while self.busy:
                events = self.step()
        finally:
            self._cancelled.update(self._outputs)
            while self.busy:
                self.step()
        finished = events[-1]
        assert isinstance(finished, Finished)
        if finished.error is not None:
            raise self.fault or EngineError(finished.error)
        return finished

    def close(self) -> None:
        """Ends the other ranks of `--tp` now."""
        self.runner.close()

    def tune(self, **changes: Any) -> Tuning:
        """Changes fields of `Tuning`, and gives the one before."""
        drafts = self.scheduler.drafts
        before, drafts.tuning = drafts.tuning, replace(drafts.tuning, **changes)
        return before

    def flush(self) -> None:
        """Has the device do what was decided since the last batch."""
        if commands := self.scheduler.kv.take_commands():
            self.runner.launch(Batch(tuple(commands)))

    def _step(self) -> None:
        scheduler, overlap = self.scheduler, self.scheduler.drafts.tuning.overlap
        cancelled, self._cancelled = self._cancelled & self._outputs.keys(), set()
        released = self._steering.release()
        scheduler.queues.waiting += [output.sequence for output in released if output.reason is None]
        refused = [output for output in released if output.reason is not None]

        if not self._running and not cancelled:
            self._run(scheduler.schedule())
        if self._running:
            self._steering.draw(self._running[0])
        if self._running and overlap and not cancelled and self._steering.may_chain(self._running[0]):
            self._run(scheduler.schedule_after(self._running[0]))

        touched = self._update() + refused + [self._outputs[number] for number in sorted(cancelled)]
        for number in cancelled:
            self._outputs[number].end("cancelled")
        self._report(touched)

        hurried = cancelled or (self._events and isinstance(self._events[0], Prefilled))
        if overlap and not self._running and not hurried and scheduler.queues.steady():
            self._run(scheduler.schedule())
        elif not self._outputs:
            self.flush()

    def _run(self, scheduled: Scheduled | None) -> None:
        if scheduled is not None:
            scheduled = self._steering.steer(scheduled)
            self.runner.launch(scheduled.batch)
            if scheduled.decoding or scheduled.prefilling:
                self._running.append(scheduled)

    def _update(self, strayed: frozenset[Sequence] = frozenset()) -> list[Output]:
        """Takes the oldest batch's result. A sequence that ends, or is made to take another token than it drew,
        strays from what the cycle behind assumed, so that one is taken too."""
        if not self._running:
            return []
        self._steering.draw(self._running[0], strayed)
        scheduled, result = self._running.popleft(), self.runner.result()
        touched, straying = [self._outputs[sequence.number] for sequence in scheduled.decoding], set()
        if cycle := scheduled.batch.decode:
            self.scheduler.drafts.record_cost(cycle, result)
            for output, block, verified in zip(touched, cycle.blocks, result.verified, strict=True):
                if output.sequence in strayed:
                    self.scheduler.commit_wasted(output.sequence)
                elif not self._accept(output, block, verified, result.experts):
                    straying.add(output.sequence)
        for number, (admitted, chunk) in enumerate(zip(scheduled.prefilling, scheduled.batch.prefill, strict=True)):
            touched.append(self._take_chunk(admitted, chunk, result, number))
        if straying:
            self._update(frozenset(straying))
        return touched

    def _accept(self, output: Output, block: Block, verified: Verified, experts: Misses) -> bool:
        """A draft is accepted when it is the token that the target drew, so drafts cannot change the output.

        Gives whether the sequence goes on as the device expects.
        """
        context, drafts = output.sequence.context, verified.tokens[1:]
        output.note(verified.scores)
        for accepted, sample in enumerate(verified.samples):
            token = output.take(context.length + accepted + 1, sample)
            if output.reason is not None or accepted == len(drafts) or not token == sample == drafts[accepted]:
                break
        self.scheduler.kv.commit(context, verified.tokens[: accepted + 1], len(verified.tokens))
        self.scheduler.drafts.record_block(block, accepted)
        output.count_pass(len(drafts), accepted, experts)
        return output.reason is None and token == sample

    def _take_chunk(self, admitted: Admitted, chunk: Prefill, result: Result, number: int) -> Output:
        sequence, output = admitted.sequence, self._outputs[admitted.sequence.number]
        self.scheduler.commit_chunk(admitted, chunk)
        output.count_chunk(admitted.cached, chunk.block.count, result.seconds)
        self._events.append(Prefilled(sequence.number, output.stats()))
        output.note(result.scores, chunk)
        if chunk.last:
            output.take(sequence.prompt_length, result.next_tokens[number])
        return output

    def _report(self, outputs: list[Output]) -> None:
        for output in dict.fromkeys(outputs):
            self._events += output.report()
            if output.reason is None:
                continue
            sequence = output.sequence
            if output.error is not None:
                self.scheduler.kv.free(sequence.context)  # what is not finite must not reach the next turn
            elif sequence.chat and output.decoded:
                self.scheduler.kv.end_turn(sequence.context)
            self.scheduler.queues.retire(sequence)
            del self._outputs[sequence.number]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Work that must not stop halfway. If it does, nothing can be trusted, so every open request ends."""
        with interrupts_deferred(), current(self.runner.ops.device):
            try:
                yield
            except BaseException as error:
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                failed = EngineError(f"The engine failed: {cause}\nRun `laguna doctor` to check the machine.")
                self.fault, failed.__cause__ = error if isinstance(error, LagunaError) else failed, error
                for output in self._outputs.values():
                    output.end("error", str(self.fault))
                    self._events += output.report()
                self._outputs.clear()
                if not isinstance(error, LagunaError | RuntimeError):  # which is how torch reports a device's faults
                    raise

    def _sequence(self, request: Request) -> Sequence:
        prompt, sampling, proposer, limit = (
            request.prompt,
            request.sampling,
            request.proposer,
            self.setup.plan.max_context,
        )
        if sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbits(64))
        if proposer is None and self.setup.drafter != "none":
            proposer = NgramLookup(COPYING if self.setup.drafter == "dflash" else ALONE)
        if proposer is not None and sampling.constraint is not None:
            proposer = ForcedDrafts(proposer, self.setup.drafter == "dflash")
        length = len(prompt.token_ids)
        return Sequence(
            next(self._numbers), list(prompt.token_ids), length, min(length + (sampling.max_tokens or limit), limit),
            request.context or Context(), request.context is not None, sampling, proposer,
            prompt.system_tokens, prompt.reply_tokens, request.cache, request.cache_salt,
        )  # fmt: skip

    def _check_idle(self, context: Context) -> None:
        if any(output.sequence.context is context for output in self._outputs.values()):
            raise UsageError("This context is in use by a request. Wait for it to finish, or cancel it.")
