"""The engine's work on one request's replies, as the event loop sees it."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from laguna_cli.serve.dispatch import Dispatcher, Job
from laguna_cli.serve.handover import Handover
from laguna_cli.serve.service import Prepared
from laguna_core.events import Event, Finished, Generated, Stats

if TYPE_CHECKING:
    from laguna_core.engine import Request
    from laguna_core.load import Setup

# Each wake-up takes the interpreter from the engine's thread, so a fast reply is sent a few cycles at a time.
_FRAME_SECONDS = 0.02
_OPEN_TOKENS = 1 << 20  # of one request's prompts in the engine, whose thread reads each as it arrives

Events = list[tuple[int, Event]]  # each with the index of its reply


class Mailbox:
    """Carries one request's events from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, Event]] = deque()
        self._ready = asyncio.Event()
        self._woken_at = 0.0

    def put(self, index: int, event: Event) -> None:
        self._events.append((index, event))
        now = time.monotonic()
        news = isinstance(event, Generated) and (event.text or event.reasoning or event.call)
        if isinstance(event, Finished) or (news and now - self._woken_at >= _FRAME_SECONDS):
            self._woken_at = now
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self, seconds: float | None) -> Events:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ready.wait()
        self._ready.clear()
        return [self._events.popleft() for _ in range(len(self._events))]


class Replies:
    """The engine copies a prompt for each reply, so it gets only enough of them at a time to keep its slots full."""

    def __init__(self, dispatcher: Dispatcher, prepared: Prepared, setup: Setup) -> None:
        self.stats = [Stats()] * len(prepared.requests)  # the latest of each reply
        self._dispatcher = dispatcher
        self._mailbox = Mailbox()
        self._jobs: dict[int, Job] = {}
        self._waiting = deque(enumerate(prepared.requests))
        longest = max(len(request.prompt.token_ids) for request in prepared.requests)
        self._window = max(min(2 * setup.plan.slots, _OPEN_TOKENS // longest), 1)
        self._handovers: dict[int, Handover] = {}
        if prepared.sent is not None:
            for index, request in self._waiting:
                self._handovers[index] = Handover(request, prepared.sent, setup.codec, setup.plan.max_context)
        self._submit()

    @property
    def asleep(self) -> bool:
        return self._dispatcher.asleep

    async def take(self, seconds: float | None) -> Events:
        """What has happened, once there is news or `seconds` have passed."""
        events = self._passed_on(await self._mailbox.take(seconds))
        self._submit()
        return events

    def close(self) -> None:
        """Frees the sequences of the replies that have not ended."""
        for index, job in self._jobs.items():
            self._dispatcher.cancel(job)
            self.stats[index] = job.stats

    def _passed_on(self, taken: Events) -> Events:
        events: Events = []
        for index, event in taken:
            if isinstance(event, Finished):
                del self._jobs[index]
            handover = self._handovers.get(index)
            if handover is None:
                events.append((index, event))
            elif (sequel := handover.sequel(event)) is not None:
                self._waiting.appendleft((index, sequel))
            else:
                events += [(index, each) for each in handover.translate(event)]
        for index, event in events:
            self.stats[index] = event.stats
        return events

    def _submit(self) -> None:
        jobs = []
        while self._waiting and len(self._jobs) < self._window:
            jobs.append(self._job(*self._waiting.popleft()))
        if jobs:
            self._dispatcher.submit(*jobs)

    def _job(self, index: int, request: Request) -> Job:
        self._jobs[index] = Job(request, partial(self._mailbox.put, index))
        return self._jobs[index]
