"""Steps the engine on one thread, for requests that come from any other."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from laguna_core.errors import LagunaError
from laguna_core.events import Event, Finished, Generated, Stats

if TYPE_CHECKING:
    from laguna_core.engine import Engine, Request

_IDLE_SECONDS = 0.05


@dataclass(eq=False)
class Job:
    """`deliver` is called on the engine's thread and must not wait. Its last event is always `Finished`."""

    request: Request
    deliver: Callable[[Event], None]
    stats: Stats = field(default_factory=Stats)
    number: int = -1


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.generated = 0  # tokens since start-up
        self._jobs: dict[int, Job] = {}
        self._inbox: SimpleQueue[tuple[Callable[[Job], None], tuple[Job, ...]]] = SimpleQueue()
        self._refusing = threading.Event()

    @property
    def fault(self) -> LagunaError | None:
        """Why the server cannot go on."""
        return self.engine.fault

    @property
    def asleep(self) -> bool:
        """Whether a request may yet be refused because the card is taken."""
        return False

    def submit(self, *jobs: Job) -> None:
        """They reach the engine before the same step, so that it sees what their prompts share."""
        self._inbox.put((self._start, jobs))

    def cancel(self, job: Job) -> None:
        """Harmless once the job has finished."""
        self._inbox.put((self._cancel, (job,)))

    def open_jobs(self) -> list[Job]:
        return list(self._jobs.copy().values())

    def cancel_all(self) -> None:
        """Those still to come too."""
        self._refusing.set()

    def turn(self) -> None:
        """One step, or a short wait for work."""
        with suppress(Empty):
            wait = not self._jobs
            while True:
                action, jobs = self._inbox.get(wait, _IDLE_SECONDS)
                for job in jobs:
                    action(job)
                wait = False
        if self._refusing.is_set():
            for number in self._jobs:
                self.engine.cancel(number)
        for event in self.engine.step() if self._jobs else ():
            job = self._jobs.pop(event.request) if isinstance(event, Finished) else self._jobs[event.request]
            job.stats = event.stats
            self.generated += len(event.token_ids) if isinstance(event, Generated) else 0
            job.deliver(event)

    def _start(self, job: Job) -> None:
        try:
            job.number = self.engine.submit(job.request)
        except LagunaError as error:
            job.deliver(Finished(-1, (), "", None, (), "error", Stats(), str(error)))
        else:
            self._jobs[job.number] = job

    def _cancel(self, job: Job) -> None:
        if job.number in self._jobs:
            self.engine.cancel(job.number)
