"""Starts the server that is to be timed, waits for its first reply, and stops it afterwards."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from laguna_cli.measure.client import PATIENCE, Address, Client, NotReadyError
from laguna_cli.measure.work import prompt_of
from laguna_core.errors import EngineError, UsageError

_POLL = 0.05  # seconds
_GRACE = 10


@contextmanager
def started(command: Sequence[str], address: Address, model: str | None) -> Iterator[float]:
    """Gives the seconds from starting the command to the end of a first short reply."""
    with closing(Client(address)) as client, tempfile.TemporaryFile() as log:
        if client.listens():
            raise UsageError(f"A server listens at {address.url} already. Stop it, or leave out the command.")
        began = time.perf_counter()
        try:
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        except OSError as error:
            raise UsageError(f"Cannot run {command[0]!r}: {error.strerror}. Correct the command.") from None
        try:
            _await_reply(server, client, model)
            yield time.perf_counter() - began
        except EngineError as error:
            size = os.fstat(log.fileno()).st_size
            ending = os.pread(log.fileno(), 2000, max(0, size - 2000)).decode(errors="replace")
            raise EngineError(f"{error}\nThe server's output ended with:\n{ending}") from None
        finally:
            _stop(server)


def _await_reply(server: subprocess.Popen[bytes], client: Client, model: str | None) -> None:
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None:
        try:
            client.complete(model or client.only_model(), [prompt_of(4)], 4)
            return
        except NotReadyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL)
    raise EngineError(f"The server ended with status {server.returncode} before it answered.")


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Its whole process group, since the command may be a script around the server."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_GRACE)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()
