"""Steps the engine on one thread, for requests that come from any other."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from laguna_cli.engines import ChatEngine
from laguna_core.errors import LagunaError
from laguna_core.events import Event, Finished, Generated, Stats

if TYPE_CHECKING:
    from laguna_cli.serve.keeper import Keeper
    from laguna_core.engine import Request

_IDLE_SECONDS = 0.05


@dataclass(eq=False)
class Job:
    """`deliver` is called on the engine's thread and must not wait. Its last event is always `Finished`."""

    request: Request
    deliver: Callable[[Event], None]
    stats: Stats = field(default_factory=Stats)
    number: int = -1


class Dispatcher:
    """`keeper` is the engine again, if that has a process of its own."""

    def __init__(self, engine: ChatEngine, keeper: Keeper | None = None) -> None:
        self.engine = engine
        self.keeper = keeper
        self.generated = 0  # tokens since start-up
        self.finished = 0  # requests since start-up
        self._used_at = time.monotonic()
        self._jobs: dict[int, Job] = {}
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._refusing = threading.Event()

    @property
    def fault(self) -> LagunaError | None:
        """Why the server cannot go on."""
        return self.engine.fault

    @property
    def asleep(self) -> bool:
        """Whether a request may yet be refused because the card is taken."""
        return self.keeper is not None and not self.keeper.has_card

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._jobs else time.monotonic() - self._used_at

    def submit(self, *jobs: Job) -> None:
        """They reach the engine before the same step, so that it sees what their prompts share."""
        self.call(partial(self.start, *jobs))

    def cancel(self, job: Job) -> None:
        """Harmless once the job has finished."""
        self.call(partial(self._cancel, job))

    def call(self, work: Callable[[], object]) -> None:
        """Has the engine's thread do it before the next step."""
        self._inbox.put(work)
        if self.keeper is not None:
            self.keeper.nudge()

    def start(self, *jobs: Job) -> None:
        """`submit`, for the engine's own thread."""
        for job in jobs:
            try:
                job.number = self.engine.submit(job.request)
            except LagunaError as error:
                job.deliver(Finished.empty(-1, "error", str(error)))
            else:
                self._jobs[job.number] = job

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
                self._inbox.get(wait, _IDLE_SECONDS)()
                wait = False
        if self._refusing.is_set():
            for number in self._jobs:
                self.engine.cancel(number)
        if self._jobs:
            for event in self.engine.step():
                self._deliver(event)
            self._used_at = time.monotonic()
        elif self.keeper is not None:
            self.keeper.rest()

    def _deliver(self, event: Event) -> None:
        job = self._jobs[event.request]
        job.stats = event.stats
        if isinstance(event, Generated):
            self.generated += len(event.token_ids)
        elif isinstance(event, Finished):
            del self._jobs[event.request]
            self.finished += 1
        job.deliver(event)

    def _cancel(self, job: Job) -> None:
        if job.number in self._jobs:
            self.engine.cancel(job.number)
