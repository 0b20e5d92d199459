"""A running server's engine, behind the methods of one in this process."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import count
from multiprocessing.connection import Client, Connection
from typing import TYPE_CHECKING

import msgspec

from laguna_cli.options import quiet
from laguna_cli.remote import wire
from laguna_cli.remote.registry import Entry, running
from laguna_cli.terminal import printable, stderr_console
from laguna_core.errors import EngineError, LagunaError
from laguna_core.events import Event, Finished, Generated, Stats
from laguna_core.plan.setup import Setup
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_core.engine import Request

_HELLO_SECONDS = 10
_STEP_SECONDS = 0.05


def find_server(settings: Settings, command: str, use: bool = True) -> RemoteEngine | None:
    """Says on stderr which server is used, or why one that is running is not."""
    entries = [(entry, entry.differences(settings)) for entry in running()]
    for entry, differences in entries:
        if use and not differences:
            with suppress(OSError, EOFError):
                engine = RemoteEngine(entry, command)
                _say(f"Using the server at {entry.url}; --no-server loads the model here instead.")
                return engine
            differences.append("stopped answering")
    for entry, differences in entries:
        server, device = f"The server at {entry.url} (pid {entry.pid})", entry.chosen["device"]
        if use:
            _say(f"{server} has {', '.join(differences)}, so this command loads its own model.")
        if device != "cpu" and settings.device != "cpu":
            fix = ", or give the same flags to use it" * use
            _say(f"{server} holds {device}. Stop it to free the memory{fix}.", warning=True)
    return None


def _say(text: str, warning: bool = False) -> None:
    if warning or not quiet():
        stderr_console().print(printable(text), style="yellow" if warning else "dim")


class RemoteEngine:
    """If the server goes, every open request ends with an error and `fault` is set, as after a device's fault."""

    def __init__(self, entry: Entry, command: str) -> None:
        self._connection: Connection = Client(entry.socket, "AF_UNIX")
        if not self._connection.poll(_HELLO_SECONDS):
            raise TimeoutError
        self.setup = Setup.from_json(self._connection.recv_bytes())
        self.fault: LagunaError | None = None
        self._url, self._command = entry.url, command
        self._numbers = count()
        self._open: dict[int, list[Event]] = {}  # each request's events so far

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def open_context(self) -> None:
        """The server finds a chat's earlier turns in its cache."""

    def submit(self, request: Request) -> int:
        if self.fault is not None:
            raise self.fault
        self.setup.check_prompt(request.prompt.token_ids)
        self._open[number := next(self._numbers)] = []
        # A batch's results may not depend on what the server has cached.
        self._send(wire.Submit(number, self._command, request.prompt, request.sampling, self._command == "chat"))
        return number

    def cancel(self, request: int) -> None:
        self._send(wire.Cancel(request))

    def step(self) -> list[Event]:
        if self.fault is not None:
            raise self.fault
        events: list[Event] = []
        try:
            while self._connection.poll(0 if events else _STEP_SECONDS):
                news = wire.NEWS.decode(self._connection.recv_bytes())
                if news.fault is not None:
                    return events + self._lose(news.fault)
                if event := news.prefilled or news.generated or news.finished:
                    events.append(replace(event, request=news.number))
                    self._open[news.number].append(event)
                if news.finished is not None:
                    del self._open[news.number]
                    break  # so that its own error is never taken for a later fault's
        except (OSError, EOFError):
            return events + self._lose("The connection was closed.")
        return events

    def close(self) -> None:
        self._connection.close()

    def _send(self, order: wire.Submit | wire.Cancel) -> None:
        with suppress(OSError):  # the next step finds the connection closed
            self._connection.send_bytes(msgspec.json.encode(order))

    def _lose(self, cause: str) -> list[Event]:
        self.fault = EngineError(f"The server at {self._url} is gone. {cause} Run the command again.")
        self.close()
        lost, self._open = self._open, {}
        return [_failed(number, events, str(self.fault)) for number, events in lost.items()]


def _failed(number: int, events: list[Event], error: str) -> Finished:
    """What had come of a reply is kept."""
    pieces = [event for event in events if isinstance(event, Generated)]
    ids = tuple(token for piece in pieces for token in piece.token_ids)
    text, reasoning = "".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces)
    return Finished(number, ids, text, reasoning or None, (), "error", events[-1].stats if events else Stats(), error)
