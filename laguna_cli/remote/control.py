"""Describes and stops the user's servers, of any version. Imports no torch."""

import math
import os
import signal
import time
from contextlib import suppress
from typing import Any

import click
import psutil

from laguna_cli.remote.find import status_of
from laguna_cli.remote.registry import Entry, running
from laguna_cli.startup import format_size, format_time
from laguna_cli.terminal import printable
from laguna_core.errors import UsageError

_ANSWER_SECONDS = 3
_POLL_SECONDS = 0.05
_SILENT_SECONDS = 3  # of waiting, before the user is told why


def describe(entry: Entry) -> dict[str, Any]:
    """One object of `laguna ps --json`. A server that does not answer has null for what only it knows."""
    status = status_of(entry, _ANSWER_SECONDS)
    return {
        "pid": entry.pid,
        "url": entry.url,
        "state": status.state if status else "unknown",
        "model": status and (status.model or None),
        "context": status and (status.context or None),
        "vram": status and status.vram,
        "ram": _ram(entry.pid),
        "running": status and status.running,
        "waiting": status and status.waiting,
        "finished": status and status.finished,
        "idle": status and round(status.idle_seconds, 1),
        "sleeps_after": status and status.sleeps_after,
        "log": entry.log,
    }


def show(server: dict[str, Any]) -> str:
    rows = {"address": server["url"], "state": f"{server['state']}, pid {server['pid']}"}
    if server["model"] is not None:
        rows = {"model": f"{server['model']}, context {server['context']:,}", **rows}
    rows["memory"] = f"{format_size(server['ram'])} RAM"
    if server["vram"] is not None:
        rows["memory"] = f"{format_size(server['vram'])} VRAM, {rows['memory']}"
        rows["requests"] = f"{server['running']} running, {server['waiting']} waiting, {server['finished']:,} finished"
        rows["idle"] = format_time(round(server["idle"]))
    if server["sleeps_after"] is not None:
        rows["idle"] += f"; sleeps after {format_time(server['sleeps_after'])}"
    if server["log"] is not None:
        rows["log"] = server["log"]
    return "\n".join(f"{name:<10}{printable(value)}" for name, value in rows.items())


def choose(pids: tuple[int, ...]) -> list[Entry]:
    """No pids means all."""
    entries = running()
    for pid in pids:
        if pid not in (entry.pid for entry in entries):
            raise UsageError(f"No server of yours has the pid {pid}. `laguna ps` lists them.")
    return [entry for entry in entries if entry.pid in pids or not pids]


def stop(entries: list[Entry]) -> None:
    """A server keeps its entry until its engine has ended."""
    if not entries:
        click.echo("No server is running.", err=True)
    for entry in entries:
        with suppress(ProcessLookupError):
            os.kill(entry.pid, signal.SIGTERM)
            os.kill(entry.pid, signal.SIGCONT)  # Ctrl-Z may have suspended it
    for entry in entries:
        if not _ends(entry, _SILENT_SECONDS):
            click.echo("Waiting for open replies to finish. A second `laguna stop` ends them.", err=True)
            _ends(entry, math.inf)
        click.echo(f"Stopped the server at {printable(entry.url)}.", err=True)


def _ends(entry: Entry, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while entry in running():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _ram(pid: int) -> int:
    """Of the server and its engine's processes. Pages that they share count once."""
    size = 0
    with suppress(psutil.Error):
        server = psutil.Process(pid)
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                size += getattr(memory, "pss", memory.rss)  # only Linux has pss
    return size
