"""The one loop behind chat, batch and bench: submit, cancel, and step to get events."""

from contextlib import nullcontext
from functools import partial
from itertools import count

import torch

from laguna_core.engine.decode import Decoder, checked
from laguna_core.engine.prefill import Chunks, prefill_chunk
from laguna_core.engine.request import Job, Request
from laguna_core.engine.scheduler import Scheduler
from laguna_core.errors import EngineError, LagunaError, UsageError
from laguna_core.events import Event, Finished, Prefilled
from laguna_core.kv.context import Context
from laguna_core.kv.paging.policy import Pager
from laguna_core.kv.rewind import mark, settle
from laguna_core.plan.setup import Setup
from laguna_core.runner.runner import Runner
from laguna_core.speculate.ngram import ALONE, COPYING, NgramLookup

__all__ = ["Context", "Engine", "Request"]

LONGEST_QUESTION = 1024  # tokens at the end of a long message that can change without it all being prefilled again


class Engine:
    """One thread at a time may call it."""

    def __init__(self, setup: Setup, runner: Runner) -> None:
        plan = setup.plan
        self.setup = setup
        self.runner = runner
        self.pager = Pager(runner.storage, runner.target.stack.group)
        self.chunks = Chunks(plan.kv_pool_tokens, plan.chunk)
        self.decoder = Decoder(runner, self.pager, plan.step_rows, setup.settings.draft_tokens)
        self.scheduler = Scheduler(
            runner.storage, self.chunks, plan.host_parts["shared prefixes"], plan.host_parts["suspended rows"]
        )
        device = runner.ops.device  # the current GPU is a property of the calling thread
        self._on_device = nullcontext if device.type == "cpu" else partial(torch.accelerator.device_index, device.index)
        # The next cycle runs on the GPU while this one's events are made and the caller handles them.
        self.overlaps = device.type != "cpu"
        self._numbers = count()
        self._open: dict[int, Job] = {}
        self._cancelled: list[Job] = []
        self.fault: LagunaError | None = None

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def open_context(self) -> Context:
        """Pass it in each request of a chat, and whatever prefix still matches is not prefilled again."""
        self.runner.storage.mark_buffers.expect()
        return Context()

    def close_context(self, context: Context) -> None:
        """Frees a context's memory now. It can be used again, from empty."""
        self._check_idle(context)
        self.scheduler.forget(context)

    def submit(self, request: Request) -> int:
        """Queues a request and gives the number that its events carry."""
        self.setup.check_prompt(request.prompt.token_ids)
        if request.context is not None:
            self._check_idle(request.context)
        job = Job(next(self._numbers), request, self.setup.codec, self.setup.plan.max_context)
        if job.proposer is None and self.setup.drafter != "none":
            job.proposer = NgramLookup(COPYING if self.setup.drafter == "dflash" else ALONE)
        self._open[job.number] = job
        self.scheduler.waiting.append(job)
        return job.number

    def cancel(self, request: int) -> None:
        """The next step finishes the request with what it has so far."""
        job = self._open.get(request)
        if job is not None and job not in self._cancelled:
            self._cancelled.append(job)

    def step(self) -> list[Event]:
        """Runs one decode cycle for all running requests, and one prefill chunk."""
        if self.fault is not None:
            raise self.fault
        try:
            with self._on_device():
                return self._step()
        except LagunaError as error:
            self.fault = error
            raise
        except RuntimeError as error:  # how torch reports a device that failed or ran out of memory
            cause = str(error).strip().partition("\n")[0]
            self.fault = EngineError(f"The engine failed: {cause}\nRun `laguna doctor` to check the machine.")
            raise self.fault from error

    def generate(self, request: Request) -> Finished:
        """Runs one request to its end, on an engine that has no others."""
        if self.busy:
            raise UsageError("generate() would drop the events of other requests. Use submit() and step().")
        self.submit(request)
        while True:
            for event in self.step():
                if isinstance(event, Finished):
                    return event

    def _check_idle(self, context: Context) -> None:
        if any(job.context is context for job in self._open.values()):
            raise UsageError("This context is in use by a request. Wait for it to finish, or cancel it.")

    def _step(self) -> list[Event]:
        scheduler, decoder = self.scheduler, self.decoder
        if not decoder.running and not self._cancelled:
            scheduler.admit()
            if ready := scheduler.reserve():
                decoder.start(ready)
        if self.overlaps and not self._cancelled and scheduler.steady():
            decoder.chain()
        jobs = decoder.finish(everything=bool(self._cancelled))
        if self._cancelled:
            cancelled, self._cancelled = self._cancelled, []
            for job in cancelled:
                job.reason = job.reason or "cancelled"
            return [event for job in dict.fromkeys((*jobs, *cancelled)) for event in self._report(job)]
        if self.overlaps and jobs and not decoder.running and scheduler.steady():
            decoder.start(list(scheduler.decoding))
        events = [event for job in jobs for event in self._report(job)]
        if scheduler.prefilling is not None:
            events += self._prefill(scheduler.prefilling)
        return events

    def _prefill(self, job: Job) -> list[Event]:
        context, storage, chat = job.context, self.runner.storage, job.request.context is not None
        end = self.chunks.end(context.length, job.prompt_length)
        if context.length < job.share_at < end:
            end = job.share_at
        last, paged = end == job.prompt_length, self.pager.overflows(end)
        if chat and last and paged:
            mark(storage, context)  # a retry must choose its pages with this whole chunk again
        elif chat and job.cached < context.length <= job.prompt_length - LONGEST_QUESTION < end:
            mark(storage, context)  # another question about the same long text starts from here
        _, sample = prefill_chunk(self.runner, self.pager, job, end, wait=last or bool(self.scheduler.decoding))
        if end == job.share_at:
            self.scheduler.prefixes.offer(context)
        if not last:
            return [Prefilled(job.number, job.stats())]
        events: list[Event] = [Prefilled(job.number, job.stats())]
        job.take(checked(int(sample)))
        if chat and not paged:
            mark(storage, context)
        self.scheduler.prefilled()
        return [*events, *self._report(job)]

    def _report(self, job: Job) -> list[Event]:
        events: list[Event] = [*job.report()]
        if job.reason is not None:
            if job.request.context is not None and job.passes:
                settle(job.context)
                if job.context.slot is not None:
                    mark(self.runner.storage, job.context)
            self.scheduler.retire(job)
            del self._open[job.number]
        return events
