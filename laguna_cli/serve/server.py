"""A server's life: the engine on the calling thread, HTTP on another, and an orderly end."""

from __future__ import annotations

import math
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from laguna_cli.engines import ChatEngine
from laguna_cli.options import SamplingChoices
from laguna_cli.serve.app import App
from laguna_cli.serve.disk import keeping_turns
from laguna_cli.serve.dispatch import Dispatcher
from laguna_cli.serve.guard import Guard, Limits, is_loopback
from laguna_cli.serve.pauses import heap_frozen
from laguna_cli.serve.report import Reporter
from laguna_cli.serve.service import Service
from laguna_cli.serve.sockets import http_server, listen

if TYPE_CHECKING:
    from laguna_cli.serve.keeper import Keeper

T = TypeVar("T")
_SWITCH_SECONDS = 0.0005  # a waiting thread gets the GIL after this long; the default is more than a decode cycle
_LAST_WORDS_SECONDS = 2  # for clients to be told that their replies were cancelled


@dataclass(frozen=True)
class Policy:
    api_key: str | None = None
    reuse_replies: bool = True
    grace: float = 30.0  # seconds that replies get to finish
    quiet: bool = False
    limits: Limits = Limits()
    choices: SamplingChoices = SamplingChoices()
    origins: tuple[str, ...] = ()  # of the pages and apps that need no key
    idle: float | None = None  # seconds without a request, after which the card is given back
    cache_disk: int = 0  # bytes


class Server:
    def __init__(
        self, engine: ChatEngine, listener: socket.socket, policy: Policy, keeper: Keeper | None = None
    ) -> None:
        self.policy = policy
        self.dispatcher = Dispatcher(engine, keeper)
        self.service = Service(engine.setup, policy.choices, policy.reuse_replies)
        self.reporter = Reporter(self.dispatcher, policy.quiet)
        guard = Guard(is_loopback(listener.getsockname()[0]), policy.api_key, policy.limits, policy.origins)
        self._http = http_server(App(self.service, self.dispatcher, guard, self.reporter), policy.limits)
        self._listener = listener
        self._deadline = math.inf

    @property
    def stopping(self) -> bool:
        return self._deadline < math.inf

    def stop(self) -> None:
        """Takes no more requests and lets the open ones finish; a second call cancels them. Safe in a handler."""
        self._deadline = time.monotonic() + (0 if self.stopping else self.policy.grace)
        self._http.should_exit = True

    def run(self) -> None:
        """Returns after `stop`. A fault of the device is raised, once every client has been told of it."""
        dispatcher = self.dispatcher
        told = False
        http = threading.Thread(target=self._http.run, args=([self._listener],), name="http", daemon=True)
        with ExitStack() as stack:
            stack.enter_context(self.reporter.showing())
            if self.policy.cache_disk:
                stack.enter_context(keeping_turns(self.service, dispatcher))
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            http.start()
            while dispatcher.open_jobs() or http.is_alive():
                dispatcher.turn()
                if dispatcher.fault is not None and not self.stopping:
                    self.stop()
                if self.stopping and not told and dispatcher.open_jobs():
                    told = True
                    self.reporter.say(f"Stopping. Open replies get {self.policy.grace:g} s; Ctrl-C ends them now.")
                if time.monotonic() >= self._deadline:
                    dispatcher.cancel_all()
                if time.monotonic() >= self._deadline + _LAST_WORDS_SECONDS and not dispatcher.open_jobs():
                    break
        if dispatcher.fault is not None:
            raise dispatcher.fault


@contextmanager
def stopped_by_signals(server: Server) -> Iterator[None]:
    """The third signal ends even a step that hangs."""

    def stop(number: int, frame: object) -> None:
        if server.stopping:
            signal.signal(number, signal.SIG_DFL)
        server.stop()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def serve_during(engine: ChatEngine, client: Callable[[tuple[str, int]], T]) -> T:
    """Serves on a free port of loopback until `client`, which gets the address, has returned."""
    policy = Policy(grace=0, quiet=True)
    with listen("127.0.0.1", 0, None, policy.limits) as listener, ThreadPoolExecutor(1) as thread, heap_frozen():
        server = Server(engine, listener, policy)
        result = thread.submit(client, listener.getsockname())
        result.add_done_callback(lambda _: server.stop())
        server.run()
        return result.result()
