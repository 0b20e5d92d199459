"""One request for a reply, from its body to its last byte."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Receive, Send

from laguna_cli.api.exchange import Asked, Ending, Json, Writer
from laguna_cli.api.failures import Failure
from laguna_cli.api.relay import Relay
from laguna_cli.serve.dispatch import Dispatcher, Job
from laguna_cli.serve.guard import Limits
from laguna_cli.serve.report import Record
from laguna_cli.serve.service import Prepared, Service
from laguna_core.events import Event, Finished, Generated

# Each wake-up takes the interpreter from the engine's thread, so a fast reply is sent a few cycles at a time.
_FRAME_SECONDS = 0.02
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class ClientGone(Exception):
    """It closed the connection, or stopped reading."""


class Mailbox:
    """Carries one request's events from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._ready = asyncio.Event()
        self._woken_at = 0.0
        self._gone = False

    def put(self, event: Event) -> None:
        self._events.append(event)
        now = time.monotonic()
        news = isinstance(event, Generated) and (event.text or event.reasoning or event.call)
        if isinstance(event, Finished) or (news and now - self._woken_at >= _FRAME_SECONDS):
            self._woken_at = now
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self, seconds: float | None) -> list[Event]:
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
    writer: Writer
    record: Record

    async def give(self, dispatcher: Dispatcher, request: Request, send: Send) -> Json | None:
        """A whole reply is returned, and a stream is sent. However this ends, the sequence is freed."""
        mailbox = Mailbox()
        job = Job(self.prepared.request, mailbox.put)
        watcher = asyncio.create_task(mailbox.watch(request.receive))
        dispatcher.submit(job)
        try:
            if self.asked.stream:
                await self._stream(mailbox, send)
                return None
            while True:
                for event in await mailbox.take(None):
                    if isinstance(event, Finished):
                        return self.writer.whole(self._conclude(event))
        finally:
            watcher.cancel()
            dispatcher.cancel(job)
            self.record.stats = job.stats

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        self.record.streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send(send, self.writer.start(len(self.prepared.request.prompt.token_ids)), False)
        relay, over, sent_at = Relay(self.writer), False, time.monotonic()
        while not over:
            frames: list[str] = []
            try:
                for event in await mailbox.take(self.limits.keep_alive):
                    if isinstance(event, Generated):
                        frames += relay.take(event)
                    elif over := isinstance(event, Finished):
                        frames += relay.finish(self._conclude(event))
            except Failure as failure:
                self.record.outcome = failure.code
                frames += self.writer.fail(failure)
            if frames or time.monotonic() - sent_at >= self.limits.keep_alive:
                await self._send(send, frames or self.writer.keep_alive(), over)
                sent_at = time.monotonic()

    async def _send(self, send: Send, frames: Iterable[str], last: bool) -> None:
        try:
            async with asyncio.timeout(self.limits.patience):
                await send({"type": "http.response.body", "body": "".join(frames).encode(), "more_body": not last})
        except (TimeoutError, OSError):
            raise ClientGone from None

    def _conclude(self, reply: Finished) -> Ending:
        if reply.finish_reason == "error":
            raise Failure(500, "generation_failed", str(reply.error))
        if reply.finish_reason == "cancelled":
            raise Failure(503, "shutting_down", "The server stopped before the reply ended. Start it and try again.")
        ending = self.service.conclude(self.asked, self.prepared, reply)
        self.record.outcome = reply.finish_reason
        if dropped := len(reply.tool_calls) - len(ending.reply.tool_calls):
            self.record.notes.append(f"left out {dropped} of the calls, as the client takes one at a time")
        return ending
