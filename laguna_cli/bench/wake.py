"""A background server's life, timed through the real executable: turns, a batch beside them, sleep, wake, restart."""

import dataclasses
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import psutil

from laguna_cli.bench.agent_client import take_turn
from laguna_cli.bench.speed import print_table
from laguna_cli.remote import find, registry
from laguna_cli.remote.wire import Status
from laguna_cli.startup import format_size
from laguna_cli.terminal import printable, stderr_console
from laguna_core.bench.agent import Trace, Turn, script
from laguna_core.checkpoint.synthetic import write_checkpoint, write_drafter
from laguna_core.errors import EngineError, UsageError
from laguna_core.plan.prepare import prepare_synthetic
from laguna_core.plan.setup import Setup
from laguna_core.platform import nvml
from laguna_core.settings import Settings

_TIMED = 3  # turns alone, and then beside the batch
_TURNS = 1 + 2 * _TIMED + 2  # with the first, and one each after the sleep and the restart
_ON_GPU = Trace(start=100 * 1024, turns=_TURNS, added=1024, generated=200, conversations=1)
_ON_CPU = Trace(start=512, turns=_TURNS, added=64, generated=32, conversations=1)
_LAGUNA = (sys.executable, "-m", "laguna_cli")
_SIZES = ("vram", "ram", "pinned")
_IDLE = "6s"
_ROWS = 5000  # more than finish while the turns are timed
_POLL_SECONDS = 0.1


def run_wake(settings: Settings, sizes: dict[str, int | None], synthetic: bool, as_json: bool) -> None:
    if registry.running():
        raise UsageError("A server is running, and would disturb the figures. Run `laguna stop` first.")
    with tempfile.TemporaryDirectory(prefix="laguna-bench-") as folder, _own_home(Path(folder)):
        if synthetic:
            _say("Writing a checkpoint of random weights")
            # In a process of its own, so that this one holds nothing on the card.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                settings = pool.submit(_write_random, settings, Path(folder)).result()
        try:
            report = _measure(_flags(settings), sizes, synthetic, Path(folder))
        finally:
            _laguna("stop")
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _measure(flags: list[str], sizes: dict[str, int | None], synthetic: bool, folder: Path) -> dict[str, Any]:
    _say("Holding the conversation with a foreground server, for the right replies")
    vram_before = nvml.used_bytes()
    with _beside("serve", "--port", "0", *flags) as server:
        status = _wait_for(server, lambda status: status.state == "ready")
        assert status.setup is not None
        setup = Setup.from_json(status.setup.encode())
        given = {name: size for name, size in sizes.items() if size is not None}
        trace = dataclasses.replace(_ON_CPU if setup.device == "cpu" else _ON_GPU, **given)
        trace.check(setup)
        unbroken = _Conversation(setup, trace, synthetic)
        foreground = [unbroken.turn() for _ in range(_TURNS)]

    _say("Holding it with a background server")
    detach = ("serve", "--detach", "--port", "0", "--idle", _IDLE, *flags)
    conversation = _Conversation(setup, trace, synthetic)
    start_seconds = _laguna(*detach)
    first = conversation.turn()
    alone = [conversation.turn() for _ in range(_TIMED)]
    with _batch(folder, conversation):
        beside = [conversation.turn() for _ in range(_TIMED)]

    _say("Letting it sleep, and waking it")
    _until(lambda: _status().state == "asleep")
    _until_settled(_status().pid)
    vram_asleep = nvml.used_bytes()
    [asleep] = json.loads(subprocess.check_output([*_LAGUNA, "ps", "--json"]))
    wake = conversation.aside()
    after_wake = conversation.turn()

    _say("Restarting it")
    stop_seconds = _laguna("stop")
    wakes = [line for line in Path(asleep["log"]).read_text().splitlines() if line.startswith("Loaded")]
    _laguna(*detach)
    after_restart = conversation.turn()
    return {
        "version": 1,
        "plan": status.plan,
        "card": setup.card,
        "random_weights": synthetic,
        "trace": dataclasses.asdict(trace),
        "start_seconds": start_seconds,
        "stop_seconds": stop_seconds,
        "asleep_vram": None if setup.card is None or vram_before is None else (vram_asleep or 0) - vram_before,
        "asleep_ram": asleep["ram"],
        "wake_seconds": wake.first_token_seconds,
        "wake_log": wakes,
        "first_turn": dataclasses.asdict(first),
        "after_wake": dataclasses.asdict(after_wake),
        "after_restart": dataclasses.asdict(after_restart),
        "foreground": _typical(foreground[1 : 1 + _TIMED]),
        "alone": _typical(alone),
        "beside_run": _typical(beside),
        "same_replies": [ours == theirs for ours, theirs in zip(conversation.replies, unbroken.replies, strict=True)],
    }


class _Conversation:
    """An agent's, with whichever server is running."""

    def __init__(self, setup: Setup, trace: Trace, synthetic: bool) -> None:
        steps = script(setup, trace, seed=0)
        self._messages = [{"role": "system", "content": steps[0][1]}]
        self._to_say = iter([message for _, _, message in steps])
        self._fields: dict[str, Any] = {"max_tokens": trace.generated, "ignore_eos": True, "seed": 0, "think": False}
        if synthetic:  # or random weights repeat the prompt's last token, which has no text to stream
            self._fields |= {"temperature": 1000.0, "top_k": 20}

    @property
    def replies(self) -> list[str]:
        return [message["content"] for message in self._messages if message["role"] == "assistant"]

    def turn(self) -> Turn:
        self._messages.append({"role": "user", "content": next(self._to_say)})
        return self._ask(self._messages)

    def aside(self) -> Turn:
        """A short request that is no part of it."""
        return self._ask([{"role": "user", "content": "Hello"}])

    def _ask(self, messages: list[dict[str, str]]) -> Turn:
        with closing(HTTPConnection(urlsplit(_status().url).netloc)) as connection:
            figures: list[Any] = take_turn(connection, messages, self._fields)
        return Turn(*figures)


@contextmanager
def _batch(folder: Path, conversation: _Conversation) -> Iterator[None]:
    """`laguna run`, at work on the server throughout the block."""
    rows = (
        {"prompt": f"{number}. " + "A row. " * 20, "max_tokens": 128, "ignore_eos": True} for number in range(_ROWS)
    )
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with _beside("run", str(folder / "rows.jsonl")) as run:
        _wait_for(run, lambda status: status.running > 0, meanwhile=conversation.aside)  # which keeps it awake
        yield
        if run.poll() is not None:
            raise EngineError("`laguna run` ended before the turns beside it did.")


def _typical(turns: list[Turn]) -> dict[str, float]:
    return {
        "first_token_seconds": statistics.median(turn.first_token_seconds for turn in turns),
        "turn_seconds": statistics.median(turn.first_token_seconds + turn.decode_seconds for turn in turns),
        "decode_tok_s": statistics.median((turn.completion_tokens - 1) / turn.decode_seconds for turn in turns),
    }


def _print(report: dict[str, Any]) -> None:
    def first_token(turn: dict[str, Any]) -> str:
        return f"{turn['first_token_seconds']:.2f} s, {turn['cached_tokens']:,} of {turn['prompt_tokens']:,} cached"

    def typical(turn: dict[str, float]) -> str:
        first = f"first token {1000 * turn['first_token_seconds']:,.0f} ms"
        return f"{turn['turn_seconds']:.2f} s: {first}, {turn['decode_tok_s']:,.0f} tok/s"

    vram = "not measured" if report["asleep_vram"] is None else f"{report['asleep_vram'] / 2**20:,.0f} MiB"
    slowdown = report["beside_run"]["turn_seconds"] / report["alone"]["turn_seconds"]
    rows = {
        "Start; stop": f"{report['start_seconds']:.1f} s; {report['stop_seconds']:.1f} s",
        "Asleep: VRAM; RAM": f"{vram}; {format_size(report['asleep_ram'])}",
        "Wake to first token": f"{report['wake_seconds']:.1f} s",
        "The conversation's first token: cold": first_token(report["first_turn"]),
        "After the wake": first_token(report["after_wake"]),
        "After a restart": first_token(report["after_restart"]),
        "A turn: foreground server": typical(report["foreground"]),
        "Background server": typical(report["alone"]),
        f"Beside laguna run ({slowdown:.2f} times as long)": typical(report["beside_run"]),
        "Replies equal to the foreground server's": f"{sum(report['same_replies'])} of {_TURNS}",
    }
    click.echo(printable(report["plan"]))
    if report["random_weights"]:
        click.echo("The weights are random, so routing is uniform and few drafts are accepted.")
    print_table("A background server", ("", ""), rows.items())
    for line in report["wake_log"]:
        click.echo(printable(f"The server's log: {line}"))


def _write_random(settings: Settings, folder: Path) -> Settings:
    setup = prepare_synthetic(settings)
    write_checkpoint(folder / "target", setup.shape, setup.device)
    settings = dataclasses.replace(settings, model=str(folder / "target"))
    if setup.drafter_shape is None:
        return settings
    write_drafter(folder / "drafter", setup.drafter_shape, setup.shape, setup.device)
    return dataclasses.replace(settings, drafter=str(folder / "drafter"))


def _flags(settings: Settings) -> list[str]:
    flags = []
    for name in find.given(settings):
        value = getattr(settings, name)
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif name != "concurrency":
            flags.append(f"--{flag}={value}{'B' if name in _SIZES else ''}")
    return flags


@contextmanager
def _own_home(folder: Path) -> Iterator[None]:
    """The user's servers, defaults and disk cache are left alone, and their downloads are used."""
    from huggingface_hub.constants import HF_HOME

    before = dict(os.environ)
    for name in before:
        if name.startswith("LAGUNA_"):
            del os.environ[name]
    os.environ["HF_HOME"] = HF_HOME
    os.environ.update({f"XDG_{kind}_HOME": str(folder / kind.lower()) for kind in ("STATE", "CACHE", "CONFIG")})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _laguna(*arguments: str) -> float:
    """Gives the seconds that the command took."""
    began = time.perf_counter()
    done = subprocess.run([*_LAGUNA, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise EngineError(f"`laguna {arguments[0]}` failed. {done.stderr.strip()}")
    return time.perf_counter() - began


@contextmanager
def _beside(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [*_LAGUNA, *arguments, "--quiet"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def _status() -> Status:
    for entry in registry.running():
        if (status := find.status_of(entry)) is not None:
            return status
    raise EngineError("The server has ended, or does not answer.")


def _wait_for(
    process: subprocess.Popen[bytes], condition: Callable[[Status], bool], meanwhile: Callable[[], object] | None = None
) -> Status:
    while process.poll() is None:
        if registry.running() and condition(status := _status()):
            return status
        if meanwhile is not None:
            meanwhile()
        time.sleep(_POLL_SECONDS)
    raise EngineError("A command of the benchmark failed. Its message is above.")


def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(_POLL_SECONDS)


def _until_settled(server: int) -> None:
    """Until the next engine's process has done all that it does while the server sleeps, as it has after minutes."""
    for process in psutil.Process(server).children():
        while process.cpu_percent(interval=0.5) > 5:
            pass


def _say(text: str) -> None:
    stderr_console().print(text, style="dim")
