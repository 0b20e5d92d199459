"""The process that holds the card. There it shares no GIL with HTTP, and only a process's end gives a GPU back whole.

It starts with a `Start`, gets ready without touching the card, and waits. After `Load` it plans and loads, reporting
each `Stage`, and from then on it serves a `RemoteEngine`. It ends when the server closes the connection.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import msgspec

from laguna_cli import startup
from laguna_cli.remote import wire
from laguna_cli.remote.borrower import Borrower
from laguna_cli.remote.client import Channel
from laguna_cli.remote.registry import build
from laguna_cli.serve import disk
from laguna_cli.serve.pauses import heap_frozen
from laguna_cli.terminal import printable, stderr_console
from laguna_core.errors import LagunaError, MachineError, UsageError
from laguna_core.events import Event, Finished, Progress
from laguna_core.kv.disk_folder import servers_folder
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_core.engine import Engine
    from laguna_core.load import Setup, Sources

CAPTURE_AFTER = 0.5  # seconds without a request. One that comes during a capture waits for that capture alone
_LOAD = b"load"


class Start(msgspec.Struct):
    build: str
    settings: Settings
    setup: str | None  # what the server's first engine chose, which every later one keeps to
    cache_disk: int


class Stage(msgspec.Struct, omit_defaults=True):
    progress: Progress | None = None
    setup: str | None = None  # the plan is made, and fits in what is free
    loaded: bool = False
    failure: wire.Failure | None = None


def python_command(module: str) -> list[str]:
    """Runs a module's `main` on the code that this process runs, and never on what the working directory holds."""
    paths = [os.path.abspath(path) for path in sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {paths!r}; from {module} import main; main()"]


class EngineProcess:
    """The server's side. The process has a session of its own, so a terminal's signals reach only the server."""

    def __init__(self, start: Start) -> None:
        ours, theirs = Pipe()
        with theirs:
            self._process = _spawn(theirs)
        self.channel = Channel(ours)
        self.channel.send(msgspec.json.encode(start))

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def failure(self) -> str | None:
        """How it ended, unless that was in good order."""
        status = self._process.poll()
        if not status:
            return None
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"The engine's process {how}. Check that memory did not run out, and run `laguna doctor`."

    def load(self) -> None:
        self.channel.send(_LOAD)

    def stage(self, seconds: float) -> Stage:
        """The next report, which is empty if none came in time. A failure is raised."""
        try:
            message = self.channel.receive(seconds)
        except EOFError:
            self._process.wait()
            raise MachineError(self.failure or "The engine's process ended.") from None
        stage = Stage() if message is None else msgspec.json.decode(message, type=Stage)
        if stage.failure is not None:
            raise stage.failure.error()
        return stage

    def dismiss(self) -> None:
        """It ends once the disk cache is written."""
        self.channel.close()

    def end(self, seconds: float = 0) -> None:
        """Returns when it is gone. It is killed after so many seconds."""
        self.dismiss()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()


def _spawn(connection: Connection) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [*python_command(__name__), str(connection.fileno())],
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,
            pass_fds=[connection.fileno()],
            start_new_session=True,
        )
    except OSError as error:
        raise MachineError(f"The engine's process cannot be started: {error}. Free some memory.") from None


def main() -> None:
    threading.Thread(target=_end_with_server, daemon=True).start()
    status = 0
    try:
        work(Connection(int(sys.argv[1])))
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)  # Python's own exit would free everything piece by piece, and wait for every thread


def work(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        try:
            engine = _load(connection)
        except LagunaError as error:
            connection.send_bytes(msgspec.json.encode(Stage(failure=wire.Failure.of(error))))
            return
        with suppress(EOFError, ConnectionError), heap_frozen():
            _Loop(engine, connection).run()
        if engine.fault is None:
            engine.close()


def _end_with_server() -> None:
    """The server holds the other end of stdin and never writes, so a read returns when it is gone, however it went."""
    os.read(0, 1)
    os._exit(LagunaError.exit_status)


def _load(connection: Connection) -> Engine:
    def report(stage: Stage) -> None:
        with sending:
            connection.send_bytes(msgspec.json.encode(stage))

    def on_progress(progress: Progress) -> None:
        report(Stage(progress=progress))

    sending = threading.Lock()  # the compiler reports from its own threads
    start = msgspec.json.decode(connection.recv_bytes(), type=Start)
    if start.build != build():
        raise MachineError("laguna has been updated since this server started. Run `laguna stop`, and start it again.")

    if start.setup is None:
        setup = startup.plan(start.settings, on_progress)
        report(Stage(setup=setup.to_json().decode()))
        connection.recv_bytes()  # the server may refuse the model before its weights are fetched
        opened = None
    else:
        setup, opened = _wait_for_wake(start.setup, connection)
        report(Stage(setup=setup.to_json().decode()))

    from laguna_core.load import load

    engine = load(setup, on_progress, opened=opened, serving=True)
    if start.cache_disk:
        try:
            engine.open_disk_cache(servers_folder(), start.cache_disk)
        except UsageError as error:
            _warn(f"{error} The server goes on without it.")
    report(Stage(loaded=True))
    return engine


def _wait_for_wake(first_setup: str, connection: Connection) -> tuple[Setup, Sources | None]:
    """Does all that needs no card, and makes the plan once it is told to load."""
    from laguna_core.load import Setup, check_files, open_ahead, replan

    setup = Setup.from_json(first_setup.encode())
    opened = open_ahead(setup)
    connection.recv_bytes()
    check_files(setup)
    return replan(setup), opened


def _warn(text: str) -> None:
    with suppress(OSError):
        stderr_console().print(printable(text), style="yellow")


class _Loop:
    """Takes orders and sends events between steps, on the engine's thread, so that nothing competes for the GIL."""

    def __init__(self, engine: Engine, connection: Connection) -> None:
        self._engine = engine
        self._connection = connection
        self._borrower = Borrower(engine)
        self._numbers: dict[int, int] = {}  # from the engine's request numbers to the server's

    def run(self) -> None:
        """Returns after a fault. Raises EOFError when the server has closed the connection."""
        engine = self._engine
        while engine.fault is None:
            if not engine.busy:
                self._capture_behind()
                self._write_behind()
            if engine.fault is not None:
                break
            if not engine.busy or self._connection.poll():
                for order in wire.ORDERS.decode(self._connection.recv_bytes()):
                    self._take(order)
            elif events := engine.step():
                self._report(events)
        # The server ends the requests that are open as ones that did nothing wrong.
        self._send(wire.News(fault=str(engine.fault)))

    def _capture_behind(self) -> None:
        """Until every graph is there, or an order comes."""
        if not self._connection.poll(CAPTURE_AFTER):
            while self._engine.capture_behind() and not self._connection.poll():
                pass

    def _write_behind(self) -> None:
        """Until the disk cache is whole, or an order comes."""
        cache = self._engine.disk
        if cache is None or self._connection.poll(disk.QUIET_SECONDS):
            return
        before = cache.problem
        while self._engine.write_behind() and not self._connection.poll():
            pass
        if cache.problem is not None and cache.problem != before:
            _warn(f"{cache.problem} Conversations that are not in it are read again after a sleep.")

    def _take(self, order: wire.Order) -> None:
        match order:
            case wire.Submit():
                self._submit(order)
            case wire.Cancel():
                for number, theirs in self._numbers.items():
                    if theirs == order.number:
                        self._engine.cancel(number)
            case wire.Close():
                self._borrower.close_context(order.context)
            case wire.Save() | wire.Restore():
                self._send(wire.News(outcome=self._borrower.perform(order)))

    def _submit(self, order: wire.Submit) -> None:
        try:
            self._numbers[self._engine.submit(self._borrower.request(order))] = order.number
        except LagunaError as error:
            refused = Finished.empty(order.number, "error", str(error))
            self._send(wire.News([wire.Item.of(order.number, refused)]))

    def _report(self, events: list[Event]) -> None:
        items = []
        for event in events:
            if self._engine.fault is not None and isinstance(event, Finished) and event.error is not None:
                continue
            items.append(wire.Item.of(self._numbers[event.request], event))
            if isinstance(event, Finished):
                del self._numbers[event.request]
        self._send(wire.News(items))

    def _send(self, news: wire.News) -> None:
        self._connection.send_bytes(wire.encode_news(news))
