"""One request for a reply, from its body to its last byte."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from starlette.requests import Request
from starlette.types import Receive, Send

from laguna_cli.api.exchange import Asked, Choice, Ending, Json, Writer
from laguna_cli.api.failures import Failure
from laguna_cli.api.relay import Relay
from laguna_cli.serve.dispatch import Dispatcher, Job
from laguna_cli.serve.guard import Limits
from laguna_cli.serve.report import Record
from laguna_cli.serve.service import Prepared, Service
from laguna_core.events import Event, Finished, Generated, Stats

# Each wake-up takes the interpreter from the engine's thread, so a fast reply is sent a few cycles at a time.
_FRAME_SECONDS = 0.02
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class ClientGone(Exception):
    """It closed the connection, or stopped reading."""


class Mailbox:
    """Carries one request's events from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, Event]] = deque()
        self._ready = asyncio.Event()
        self._woken_at = 0.0
        self._gone = False

    def put(self, choice: int, event: Event) -> None:
        self._events.append((choice, event))
        now = time.monotonic()
        news = isinstance(event, Generated) and (event.text or event.reasoning or event.call)
        if isinstance(event, Finished) or (news and now - self._woken_at >= _FRAME_SECONDS):
            self._woken_at = now
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self, seconds: float | None) -> list[tuple[int, Event]]:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ready.wait()
        self._ready.clear()
        if self._gone:
            raise ClientGone
        return [self._events.popleft() for _ in range(len(self._events))]

    async def watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gone = True
        self._ready.set()


@dataclass
class Answer:
    service: Service
    limits: Limits
    asked: Asked
    prepared: Prepared
    writer: type[Writer]
    record: Record
    _endings: dict[int, Ending] = field(default_factory=dict)  # by choice

    async def give(self, dispatcher: Dispatcher, request: Request, send: Send) -> Json | None:
        """A whole reply is returned, and a stream is sent. However this ends, the sequences are freed."""
        mailbox, setup, requests = Mailbox(), self.service.setup, self.prepared.requests
        jobs = [Job(each, partial(mailbox.put, index)) for index, each in enumerate(requests)]
        choices = (Choice(index, each.prompt.token_ids, setup.codec.token_bytes) for index, each in enumerate(requests))
        writers = [self.writer(self.asked, setup.name, choice) for choice in choices]
        watcher = asyncio.create_task(mailbox.watch(request.receive))
        dispatcher.submit(*jobs)
        try:
            if self.asked.stream:
                await self._stream(mailbox, send, writers)
                return None
            return await self._whole(mailbox, writers)
        finally:
            watcher.cancel()
            for job in jobs:
                dispatcher.cancel(job)
            self.record.stats = self._together([job.stats for job in jobs])

    async def _whole(self, mailbox: Mailbox, writers: list[Writer]) -> Json:
        replies: dict[int, Finished] = {}
        while len(replies) < len(writers):
            replies |= {index: event for index, event in await mailbox.take(None) if isinstance(event, Finished)}
        wholes = []
        for index, writer in enumerate(writers):
            scored = replies[index - index % self.prepared.n].prompt_logprobs  # a prompt is scored once
            wholes.append(writer.whole(self._conclude(index, replace(replies[index], prompt_logprobs=scored))))
        if len(wholes) == 1:
            return wholes[0]
        return wholes[0] | {"choices": [whole["choices"][0] for whole in wholes], "usage": wholes[-1]["usage"]}

    async def _stream(self, mailbox: Mailbox, send: Send, writers: list[Writer]) -> None:
        self.record.streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send(send, [frame for each in writers for frame in each.start(len(each.which.prompt))], False)
        relays, over, sent_at = [*map(Relay, writers)], False, time.monotonic()
        while not over:
            frames: list[str] = []
            try:
                for index, event in await mailbox.take(self.limits.keep_alive):
                    if isinstance(event, Generated):
                        frames += relays[index].take(event)
                    elif isinstance(event, Finished):
                        frames += relays[index].finish(ending := self._conclude(index, event))
                        over = ending.last
            except Failure as failure:
                self.record.outcome, over = failure.code, True
                frames += writers[0].fail(failure)
            if frames or time.monotonic() - sent_at >= self.limits.keep_alive:
                await self._send(send, frames or writers[0].keep_alive(), over)
                sent_at = time.monotonic()

    async def _send(self, send: Send, frames: Iterable[str], last: bool) -> None:
        try:
            async with asyncio.timeout(self.limits.patience):
                await send({"type": "http.response.body", "body": "".join(frames).encode(), "more_body": not last})
        except (TimeoutError, OSError):
            raise ClientGone from None

    def _conclude(self, index: int, reply: Finished) -> Ending:
        if reply.finish_reason == "error":
            raise Failure(500, "generation_failed", str(reply.error))
        if reply.finish_reason == "cancelled":
            raise Failure(503, "shutting_down", "The server stopped before the reply ended. Start it and try again.")
        ending = self.service.conclude(self.asked, self.prepared, reply)
        self.record.outcome = reply.finish_reason
        if dropped := len(reply.tool_calls) - len(ending.reply.tool_calls):
            self.record.notes.append(f"left out {dropped} of the calls, as the client takes one at a time")
        self._endings[index] = ending
        if len(self._endings) < len(self.prepared.requests):
            return replace(ending, last=False)
        endings = [each for _, each in sorted(self._endings.items())]
        stats, reasoning = self._together([e.reply.stats for e in endings]), sum(e.reasoning_tokens for e in endings)
        if self.asked.prompt_only:
            stats, reasoning = replace(stats, completion_tokens=0), 0
        return replace(ending, reply=replace(ending.reply, stats=stats), reasoning_tokens=reasoning)

    def _together(self, choices: list[Stats]) -> Stats:
        """The first choice's figures, with the tokens of them all. Each prompt counts once."""
        prompts = choices[:: self.prepared.n]
        return replace(
            choices[0],
            prompt_tokens=sum(each.prompt_tokens for each in prompts),
            cached_tokens=sum(each.cached_tokens for each in prompts),
            completion_tokens=sum(each.completion_tokens for each in choices),
        )
