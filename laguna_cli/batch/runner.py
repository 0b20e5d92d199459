"""The loop that feeds rows to the engine and stores each result as it ends."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from laguna_cli.api.requests import Question
from laguna_cli.batch.output import Output
from laguna_cli.batch.progress import Meter
from laguna_cli.batch.results import ResultFormat, outcome
from laguna_cli.batch.rows import Problem, Row, problem_from
from laguna_cli.batch.worklist import Job
from laguna_core.errors import EngineError, LagunaError, UsageError
from laguna_core.events import Event, Finished

if TYPE_CHECKING:
    from laguna_core.engine import Request


class Answerer(Protocol):
    """An engine, or a pool of workers that each have one."""

    @property
    def fault(self) -> LagunaError | None: ...

    @property
    def busy(self) -> bool: ...

    def submit(self, request: Request) -> int: ...

    def step(self) -> list[Event]: ...


def step(engine: Answerer) -> list[Event]:
    """Without the endings that a device fault caused: those rows did nothing wrong, and are to be done again."""
    events = engine.step()
    if engine.fault is None:
        return events
    return [event for event in events if not (isinstance(event, Finished) and event.finish_reason == "error")]


class Runner:
    """At most `ahead` rows are with the engine at once. `engine` may be None if every job is a problem."""

    def __init__(self, engine: Answerer | None, ahead: int, form: ResultFormat, output: Output, meter: Meter) -> None:
        self._engine, self._ahead = engine, ahead
        self._form, self._output, self._meter = form, output, meter
        self._running: dict[int, Row] = {}

    def run(self, jobs: Iterable[Job]) -> None:
        with _deferred_interrupt() as interrupted, self._meter.showing():
            for row, task in jobs:
                if isinstance(task, Problem):
                    self._store(row, task)
                else:
                    self._submit(row, task)
                self._step_until(self._ahead - 1, interrupted)
            self._step_until(0, interrupted)

    def _submit(self, row: Row, question: Question) -> None:
        from laguna_core.engine import Request

        assert self._engine is not None
        request = Request(prompt=question.prompt, sampling=question.sampling)
        try:
            self._running[self._engine.submit(request)] = row
        except UsageError as error:
            self._store(row, problem_from(error))

    def _step_until(self, running: int, interrupted: threading.Event) -> None:
        while len(self._running) > running and not interrupted.is_set():
            assert self._engine is not None
            if not self._engine.busy:
                raise EngineError("The engine went idle with rows unanswered. Please report this fault.")
            for event in step(self._engine):
                self._meter.observe(event)
                if isinstance(event, Finished):
                    self._store(self._running.pop(event.request), event)
            if self._engine.fault is not None:
                raise self._engine.fault
            self._meter.refresh()
        if interrupted.is_set():
            raise KeyboardInterrupt

    def _store(self, row: Row, reply: Finished | Problem) -> None:
        if isinstance(reply, Finished) and reply.finish_reason == "error":
            reply = Problem("generation_failed", str(reply.error))
            self._meter.say(f"{row.place}: {reply.message}")
        result = self._form.result(row, reply)
        self._output.write(row, result)
        self._meter.tally.add(outcome(result))


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets a flag, so the step in hand ends and its rows are stored. A second Ctrl-C does not wait."""
    interrupted = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is not signal.default_int_handler:
        yield interrupted
        return

    def note(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, previous)
        interrupted.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
