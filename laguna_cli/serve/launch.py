"""Starts a server: everything that can be refused is checked before the weights are loaded."""

from __future__ import annotations

import hashlib
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from laguna_cli import startup
from laguna_cli.remote.find import portable
from laguna_cli.serve.keeper import Keeper
from laguna_cli.serve.link import offered
from laguna_cli.serve.pauses import heap_frozen
from laguna_cli.serve.server import Policy, Server, stopped_by_signals
from laguna_cli.serve.sockets import listen, url_of
from laguna_cli.serve.status import Board, habits
from laguna_cli.terminal import printable, stderr_console
from laguna_core.errors import MachineError, UsageError
from laguna_core.events import OnProgress, Progress
from laguna_core.platform.head_start import collecting_seldom
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_core.load import Setup


@dataclass(frozen=True)
class Options:
    """All that `laguna serve` was given."""

    host: str
    port: int
    settings: Settings
    policy: Policy

    def digest(self) -> str:
        """Equal for two calls that ask for the same server."""
        return hashlib.sha256(msgspec.json.encode(self.detached())).hexdigest()

    def detached(self) -> Options:
        """As a background server reads them, which has another working directory and writes to a log."""
        options = replace(self, settings=portable(self.settings), policy=replace(self.policy, quiet=False))
        return msgspec.convert(msgspec.to_builtins(options), Options)

    def listen(self) -> socket.socket:
        return listen(self.host, self.port, self.policy.api_key, self.policy.limits)


def serve(
    options: Options, listener: socket.socket, log: str | None = None, on_offer: Callable[[], object] | None = None
) -> None:
    """Returns when the server has stopped. A background server has a `log`."""
    policy = options.policy
    board = Board(url_of(listener), options.settings, policy, options.digest(), log)
    with ExitStack() as stack:
        # Until the server has its own handler, this one unwinds the load, so that no file or process is left.
        before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, before)
        _offer(board, stack)
        if on_offer is not None:
            on_offer()
        restarts = policy.idle is not None or bool(policy.cache_disk) or log is not None
        keeper = stack.enter_context(closing(Keeper(options.settings, policy.idle, policy.cache_disk, restarts)))
        _load(keeper, policy, board)
        server = Server(keeper, listener, policy, keeper)
        keeper.say = server.reporter.say
        with heap_frozen(), stopped_by_signals(server):
            board.server = server
            _greet(server, board)
            server.run()


def _offer(board: Board, stack: ExitStack) -> None:
    try:
        stack.enter_context(offered(board))
    except OSError as error:
        problem = f"Other laguna commands cannot find this server: {error}. Check TMPDIR and XDG_STATE_HOME."
        if board.log is not None:  # nothing could stop it
            raise MachineError(problem) from None
        stderr_console().print(printable(problem), style="yellow")


def _load(keeper: Keeper, policy: Policy, board: Board) -> None:
    with _showing(board) as on_progress:
        setup = keeper.prepare(on_progress)
    with collecting_seldom():
        _accept(setup, policy, board)
    with _showing(board) as on_progress:
        keeper.load(on_progress)


def _accept(setup: Setup, policy: Policy, board: Board) -> None:
    if policy.choices.think and not setup.codec.can_think:
        raise UsageError(f"{setup.name} has no thinking mode. Leave out --think, or use a Laguna model.")
    startup.announce(setup)
    board.describe(setup)


@contextmanager
def _showing(board: Board) -> Iterator[OnProgress]:
    """Progress goes to this terminal, and to that of any command that waits for the server."""
    with startup.progress_display() as show:

        def on_progress(progress: Progress) -> None:
            show(progress)
            board.show(progress)

        yield on_progress


def _greet(server: Server, board: Board) -> None:
    setup = server.service.setup
    stop = "Ctrl-C" if board.log is None else "`laguna stop`"
    server.reporter.say(f"Serving {setup.name} at {board.url} (OpenAI clients: {board.url}/v1). {stop} stops it.")
    for line in habits(board.status()):
        server.reporter.say(line)
    if not setup.codec.can_call_tools:
        server.reporter.say(f"{setup.name} cannot call tools, so most coding agents cannot use it.")
