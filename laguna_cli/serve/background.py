"""Starts a server that outlives its terminal, and shows its download and load meanwhile."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from laguna_cli.remote import find, registry
from laguna_cli.remote.registry import Entry
from laguna_cli.remote.wire import Status
from laguna_cli.serve.engine_process import python_command
from laguna_cli.serve.launch import Options, serve
from laguna_cli.serve.status import habits
from laguna_cli.startup import say
from laguna_cli.terminal import printable
from laguna_core.engine.interrupts import interrupts_deferred
from laguna_core.errors import LagunaError, MachineError, UsageError
from laguna_core.settings import Settings

_OLD_LOGS = 5
_LOG_TAIL = 4096  # bytes
_ERROR = "Error: "


def detach(options: Options) -> Status:
    """`laguna serve --detach`. A server that was started with just these options is left as it is."""
    with _one_at_a_time():
        entry = next((entry for entry in registry.running() if _has(entry, options)), None)
        is_new = entry is None
        if entry is None:
            with options.listen() as listener:
                entry = _spawn(options, listener)
    if is_new:
        return _await_own(entry)
    say(f"The server at {entry.url} (pid {entry.pid}) is running already.")
    return _await(entry)


def find_or_start(wanted: Settings, options: Options, any_port: bool) -> Status:
    """A server that `wanted` has no conflict with, or else one with `options`. Two calls at once start one."""
    while True:
        servers = find.survey(wanted)
        for server in servers:
            if not server.conflicts:
                find.wake(server.entry)
                return _await(server.entry)
        for server in servers:
            if server.shares_card(options.settings):
                raise UsageError(
                    f"{server.name} has {', '.join(server.conflicts)}, and a second one would need the same GPU. "
                    "Run `laguna stop` first, or leave out the flags that differ."
                )
        with _one_at_a_time():
            if registry.running() != [server.entry for server in servers]:
                continue  # one has come or gone meanwhile
            with _listen(options, any_port) as listener:
                entry = _spawn(options, listener)
        return _await_own(entry)


def _has(entry: Entry, options: Options) -> bool:
    status = find.status_of(entry) if entry.build == registry.build() else None
    return status is not None and status.state != "stopping" and status.options == options.digest()


def _listen(options: Options, any_port: bool) -> socket.socket:
    if any_port:
        with suppress(UsageError):  # any cause but the port is met again below
            return options.listen()
        return replace(options, port=0).listen()
    return options.listen()


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    try:
        registry.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(registry.folder() / "start.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise MachineError(f"Cannot write to {registry.folder()}: {error.strerror}. Set XDG_STATE_HOME.") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _spawn(options: Options, listener: socket.socket) -> Entry:
    """Returns once other commands can find it. The options go through a pipe, since they hold the API key."""
    try:
        _remove_old_logs()
        descriptor, log = tempfile.mkstemp(".log", time.strftime("%Y%m%d-%H%M%S-"), registry.folder())
        with _stopped_if_interrupted(log), interrupts_deferred(), open(descriptor, "wb") as stderr:
            subprocess.run(
                [*python_command(__name__), str(listener.fileno()), log],
                input=msgspec.json.encode(options.detached()),
                stdout=subprocess.PIPE,
                stderr=stderr,
                pass_fds=[listener.fileno()],
                cwd="/",  # this one may be removed or unmounted
                start_new_session=True,
            )
    except OSError as error:
        raise MachineError(f"The server cannot be started: {error}. Check the disk and XDG_STATE_HOME.") from None
    for entry in registry.running():
        if entry.log == log:
            return entry
    raise _failure(log)


@contextmanager
def _stopped_if_interrupted(log: str | None) -> Iterator[None]:
    """Ctrl-C takes back the start of the server with this log, so that no download goes on unseen."""
    try:
        yield
    except KeyboardInterrupt:
        for entry in registry.running():
            if entry.log == log:
                os.kill(entry.pid, signal.SIGTERM)
        raise


def _remove_old_logs() -> None:
    in_use = {entry.log for entry in registry.running()}
    old = [path for path in sorted(registry.folder().glob("*.log")) if str(path) not in in_use]
    for path in old[:-_OLD_LOGS]:
        path.unlink(missing_ok=True)


def _await(entry: Entry) -> Status:
    status = find.follow(entry, until=find.has_started)
    if status is None:
        raise _failure(entry.log)
    return status


def _await_own(entry: Entry) -> Status:
    with _stopped_if_interrupted(entry.log):
        status = find.follow(entry, until=lambda status: status.setup is not None)
        if status is not None:
            for note in status.notes:
                say(note, warning=True)
            say(status.plan)
        status = _await(entry)
    say(f"Serving {status.model} at {entry.url} in the background. `laguna ps` shows it, and `laguna stop` stops it.")
    for line in habits(status):
        say(line)
    return status


def _failure(log: str | None) -> LagunaError:
    """Why a server ended before it was ready, from its log."""
    if log is None:
        return MachineError("The server ended or stopped answering while it started. Its terminal says why.")
    with suppress(OSError):
        tail = Path(log).read_bytes()[-_LOG_TAIL:].decode(errors="replace")
        _, found, message = f"\n{tail}".rpartition(f"\n{_ERROR}")
        if found:
            return LagunaError(message.strip())
    return MachineError(f"The server ended or stopped answering while it started. Its log is {log}.")


def main() -> None:
    """The server's process. The command that starts it reads its stdout, and goes on when that is closed."""
    options = msgspec.json.decode(sys.stdin.buffer.read(), type=Options)
    if os.fork():  # so that it is no child of the agent that the command may become
        os._exit(0)
    try:
        with socket.socket(fileno=int(sys.argv[1])) as listener:
            serve(options, listener, log=sys.argv[2], on_offer=lambda: os.dup2(2, 1))
    except LagunaError as error:
        sys.exit(_ERROR + printable(str(error)))
