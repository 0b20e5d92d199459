"""Lends the engine to the same user's `chat` and `run`, over a socket that only that user can open."""

import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue

import msgspec

from laguna_cli.api.requests import Question
from laguna_cli.remote import wire
from laguna_cli.remote.registry import Entry, published
from laguna_cli.serve.dispatch import Job
from laguna_cli.serve.report import Record
from laguna_cli.serve.server import Server
from laguna_core.events import Event, Finished

_STOPPED = "The server was stopped."


@contextmanager
def offered(server: Server, url: str) -> Iterator[None]:
    setup = server.service.setup
    hello = setup.to_json()
    with ExitStack() as stack:
        try:
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="laguna-")), "engine")
            listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
            stack.enter_context(published(Entry.of(setup, url, path)))
        except OSError as error:
            server.reporter.say(f"chat and run will not find this server: {error}.", warning=True)
        else:
            links: set[_Link] = set()
            threading.Thread(target=_accept, args=(server, listener, hello, links), name="link", daemon=True).start()
            stack.callback(_flush, links)
        yield


def _flush(links: "set[_Link]") -> None:
    for link in links.copy():
        link.flush()


def _accept(server: Server, listener: socket.socket, hello: bytes, links: "set[_Link]") -> None:
    def serve(link: _Link) -> None:
        links.add(link)
        link.serve()
        links.remove(link)

    with suppress(OSError):
        while True:
            connection = Connection(listener.accept()[0].detach())
            if server.stopping:
                connection.close()
            else:
                threading.Thread(target=serve, args=(_Link(server, connection, hello),), daemon=True).start()


class _Link:
    """One client. When it goes, its requests are cancelled."""

    def __init__(self, server: Server, connection: Connection, hello: bytes) -> None:
        self._server, self._connection = server, connection
        self._jobs: dict[int, Job] = {}
        self._outbox: SimpleQueue[wire.News | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, args=(hello,), daemon=True)
        self._writer.start()

    def serve(self) -> None:
        with self._connection:
            with suppress(EOFError, OSError, msgspec.MsgspecError):
                while True:
                    self._take(wire.ORDERS.decode(self._connection.recv_bytes()))
            for job in self._jobs.copy().values():
                self._server.dispatcher.cancel(job)
            self.flush(None)

    def flush(self, seconds: float | None = 1) -> None:
        """Sends what is waiting, and nothing more."""
        self._outbox.put(None)
        self._writer.join(seconds)

    def _take(self, order: wire.Submit | wire.Cancel) -> None:
        server = self._server
        if isinstance(order, wire.Cancel):
            if job := self._jobs.get(order.number):
                server.dispatcher.cancel(job)
        elif server.stopping:
            self._outbox.put(wire.News(order.number, fault=_STOPPED))
        else:
            request = server.service.request(Question(order.prompt, order.sampling), order.reuse_replies)
            self._jobs[order.number] = Job(request, partial(self._deliver, order.number, Record(order.command)))
            server.dispatcher.submit(self._jobs[order.number])

    def _deliver(self, number: int, record: Record, event: Event) -> None:
        server, fault = self._server, None
        if isinstance(event, Finished):
            del self._jobs[number]
            record.outcome, record.stats = event.finish_reason, event.stats
            server.reporter.add(record)
            if server.dispatcher.engine.fault is not None:
                fault = str(server.dispatcher.engine.fault)
            elif server.stopping and event.finish_reason == "cancelled":
                fault = _STOPPED
        self._outbox.put(wire.News.of(number, event, fault))

    def _write(self, hello: bytes) -> None:
        with suppress(OSError):
            self._connection.send_bytes(hello)
            while (news := self._outbox.get()) is not None:
                self._connection.send_bytes(msgspec.json.encode(news))
