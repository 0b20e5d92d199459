"""Runs one shell command, shows its output as it comes, and leaves none of its processes behind."""

import codecs
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from laguna_cli.chat.signals import HeldSignals
from laguna_core.errors import UsageError

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1  # from SIGTERM to SIGKILL, in which git removes its lock
_PIPE_BYTES = 2**20  # the most that a pipe holds


@dataclass(frozen=True)
class Outcome:
    output: str  # stdout and stderr together
    left_out: int  # characters missing from its middle
    ending: str  # a sentence for the user and the model


class _Output:
    """Shows all of the output, and keeps its start and its end."""

    def __init__(self, keep: int, show: Callable[[str], None]) -> None:
        self._head_size = keep // 4
        self._tail_size = keep - self._head_size
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pieces: list[str] = []
        self._held = 0
        self._total = 0

    def add(self, data: bytes, final: bool = False) -> None:
        text = self._decoder.decode(data, final)
        self._show(text)
        self._pieces.append(text)
        self._held += len(text)
        self._total += len(text)
        if self._held > 4 * self._tail_size:
            self._pieces = list(self._ends())
            self._held = sum(map(len, self._pieces))

    def outcome(self, ending: str) -> Outcome:
        head, tail = self._ends()
        left_out = self._total - len(head) - len(tail)
        gap = f"\n[{left_out:,} characters are left out here.]\n" if left_out else ""
        return Outcome(head + gap + tail, left_out, ending)

    def _ends(self) -> tuple[str, str]:
        text = "".join(self._pieces)
        return text[: self._head_size], text[self._head_size :][-self._tail_size :]


def run(
    command: str, folder: Path, signals: HeldSignals, show: Callable[[str], None], keep: int, seconds: float | None
) -> Outcome:
    """In a session of its own with no stdin, the command cannot read the keyboard or write past `show`."""
    try:
        process = subprocess.Popen(
            ["bash", "-c", "--", command],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"bash could not be started with that command: {error}.") from None
    output = _Output(keep, show)
    with process:
        assert process.stdout is not None
        pipe = process.stdout.fileno()
        try:
            ending = _watch(process, pipe, output, signals, seconds)
            exited = process.poll() is not None
        finally:
            any_left = _end_processes(process)
        if select.select([pipe], [], [], 0)[0]:
            output.add(os.read(pipe, _PIPE_BYTES))
        output.add(b"", final=True)
    if exited and any_left:
        ending += " What it left running was ended."
    return output.outcome(ending)


def _watch(
    process: subprocess.Popen[bytes], pipe: int, output: _Output, signals: HeldSignals, seconds: float | None
) -> str:
    """Waits for the shell and not for the pipe, which a background job would hold open."""
    began = time.monotonic()
    open_pipes = [pipe]
    while process.poll() is None:
        if signals.received:
            return "Cancelled by the user."
        if seconds is not None and time.monotonic() - began > seconds:
            return f"Ended at the time limit of {seconds:g} s."
        if select.select(open_pipes, [], [], _POLL_SECONDS)[0]:
            data = os.read(pipe, _PIPE_BYTES)
            output.add(data)
            if not data:
                open_pipes.clear()
    if process.returncode < 0:
        return f"Ended by signal {-process.returncode}."
    return f"Exit status {process.returncode}."


def _end_processes(shell: subprocess.Popen[bytes]) -> bool:
    """Gives whether any was still running."""
    processes = _started_by(shell)
    _send(processes, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _send(processes | _started_by(shell), signal.SIGKILL)
    return bool(processes)


def _started_by(shell: subprocess.Popen[bytes]) -> set[psutil.Process]:
    """Its session holds its orphans and other process groups. Their children may have started sessions of their own."""
    found = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid and os.getsid(pid) == shell.pid:
                member = psutil.Process(pid)
                found |= {member, *member.children(recursive=True)}
    return set(filter(_is_alive, found))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(processes: set[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil checks that the pid has not been given to another process
            process.send_signal(number)
