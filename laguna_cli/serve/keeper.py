"""An engine whose process ends when the server is idle or the GPU fails, and starts again for the next request."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from laguna_cli import startup
from laguna_cli.remote.client import STEP_SECONDS, RemoteEngine
from laguna_cli.remote.registry import build
from laguna_cli.remote.wire import State
from laguna_cli.serve.engine_process import EngineProcess, Start
from laguna_core.checkpoint.download import is_cached
from laguna_core.errors import LagunaError, UsageError
from laguna_core.events import Event, Finished, FinishReason, OnProgress, Restored
from laguna_core.plan.setup import Setup
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_core.engine import Context, Request

_WRITE_SECONDS = 60  # for a dismissed engine to finish the disk cache
_GONE = "The engine stopped, and the server starts a new one. {}"
_GONE_FOR_GOOD = "The engine stopped, and the server ends. {}"


class Keeper:
    """Every engine keeps to the first one's setup, so the context and the replies stay the same.

    While it is asleep the next engine's process already waits, with Python, torch and the checkpoint's index loaded,
    and with no hold on the card. That takes some seconds off the wake.

    If it `restarts`, an engine's fault ends only the requests that were open. Otherwise it becomes the keeper's own.
    """

    def __init__(self, settings: Settings, idle: float | None, cache_disk: int, restarts: bool) -> None:
        self.fault: LagunaError | None = None
        self.say: Callable[[str, bool], None] = lambda text, warning: None
        self.has_card = False
        self.vram = 0  # bytes, by the latest engine's plan
        self.idle = idle
        self._restarts = restarts
        self._start = Start(build(), settings, None, cache_disk)
        self._process: EngineProcess | None = EngineProcess(self._start)  # the one that serves, loads or waits
        self._engine: RemoteEngine | None = None
        self._leaving: EngineProcess | None = None  # it was dismissed, and still holds the card
        self._left_at = 0.0
        self._woken_at: float | None = None  # set while it wakes
        self._told_to_load = False
        self._phases: dict[str, float] = {}  # when each began, in the latest wake
        self._refusal = ""  # why the latest wake failed
        self._used_at = time.monotonic()
        self._numbers = count()
        self._held: dict[int, Request] = {}  # until there is an engine
        self._running: dict[int, int] = {}  # from the engine's request numbers to ours
        self._events: list[Event] = []

    def prepare(self, on_progress: OnProgress) -> Setup:
        """Has the first engine choose the model and make the plan, since asking the card takes some of its memory."""
        assert self._process is not None
        while self._start.setup is None:
            stage = self._process.stage(STEP_SECONDS)
            self._start.setup = stage.setup
            if stage.progress is not None:
                on_progress(stage.progress)
        self.setup = Setup.from_json(self._start.setup.encode())
        self.vram = self.setup.plan.vram_bytes
        locations = filter(None, (self.setup.location, self.setup.drafter_location))
        if all(map(is_cached, locations)):  # a refusal would waste no download, so the engine need not wait for one
            self._tell_to_load()
        return self.setup

    def load(self, on_progress: OnProgress) -> None:
        assert self._process is not None
        self._tell_to_load()
        while not (stage := self._process.stage(STEP_SECONDS)).loaded:
            if stage.progress is not None:
                on_progress(stage.progress)
        self.has_card = True
        self._serve_with(self._process)

    @property
    def state(self) -> State:
        if self._woken_at is not None:
            return "waking"
        return "asleep" if self._engine is None and self._leaving is None else "ready"

    @property
    def busy(self) -> bool:
        return bool(self._held or self._running or self._events)

    def submit(self, request: Request) -> int:
        number = next(self._numbers)
        if self._engine is None:
            self._held[number] = request
            self.wake()
        else:
            self._running[self._engine.submit(request)] = number
        return number

    def cancel(self, request: int) -> None:
        if self._held.pop(request, None) is not None:
            self._end(request, "cancelled")
        for theirs, ours in self._running.items():
            if ours == request and self._engine is not None:
                self._engine.cancel(theirs)

    def step(self) -> list[Event]:
        self._advance(0 if self._events else STEP_SECONDS)
        self._used_at = time.monotonic()
        events = self._events
        self._events = []
        return events

    def rest(self) -> None:
        """Called in place of `step` while no request is open."""
        self._advance(0)
        if self._engine is not None and self.idle is not None and time.monotonic() - self._used_at >= self.idle:
            self.say("Idle, so the model is unloaded. The next request loads it again.", False)
            self._dismiss()

    def wake(self) -> None:
        self._used_at = time.monotonic()
        if self._engine is None and self._woken_at is None:
            self._woken_at = time.monotonic()
            self._told_to_load = False
            self._phases = {"plan": self._woken_at}

    def nudge(self) -> None:
        """Ends the wait in `step`. Any thread may call it."""
        process = self._process
        if process is not None and self._running:
            process.channel.nudge()

    def open_context(self) -> Context:
        """It is empty again after a sleep."""
        from laguna_core.engine import Context

        return Context()

    def close_context(self, context: Context) -> None:
        if self._engine is not None:
            self._engine.close_context(context)

    def save_context(self, context: Context, path: Path, ids: Sequence[int] = ()) -> int:
        return self._awake().save_context(context, path, ids)

    def restore_context(self, context: Context, path: Path, cache_salt: str = "") -> Restored:
        return self._awake().restore_context(context, path, cache_salt)

    def close(self) -> None:
        """Returns when the card is free."""
        if self._leaving is not None:
            self._leaving.end(_WRITE_SECONDS)
        if self._process is not None:
            self._process.end(_WRITE_SECONDS if self._engine is not None else 0)
            if self.fault is not None and self._process.failure is not None:
                startup.say(self._process.failure, warning=True)  # the server prints no more by now

    def _tell_to_load(self) -> None:
        assert self._process is not None
        if not self._told_to_load:
            self._process.load()
            self._told_to_load = True

    def _awake(self) -> RemoteEngine:
        self.wake()
        while self._woken_at is not None:
            self._advance(STEP_SECONDS)
        if self._engine is None:
            raise UsageError(self._refusal)
        return self._engine

    def _advance(self, seconds: float) -> None:
        if self.fault is not None:
            return
        if self._engine is not None:
            self._relay(self._engine, seconds)
        elif self._leaving is not None:
            if self._leaving.ended or time.monotonic() - self._left_at > _WRITE_SECONDS:
                if self._leaving.failure is not None:
                    self.say(self._leaving.failure, True)
                self._leaving.end()
                self._leaving = None
            else:
                time.sleep(seconds)
        elif self._woken_at is not None:
            try:
                self._go_on_waking(seconds)
            except LagunaError as error:
                self._refuse(error)

    def _relay(self, engine: RemoteEngine, seconds: float) -> None:
        was_working = bool(self._running)
        for event in engine.step(seconds):
            self._events.append(replace(event, request=self._running[event.request]))
            if isinstance(event, Finished):
                del self._running[event.request]
        if not self._restarts:
            self.fault = engine.fault
        elif engine.fault is not None:
            self.say(str(engine.fault), True)
            self._dismiss()
            if was_working:  # one that is killed while idle, perhaps for its memory, waits until it is needed
                self.wake()

    def _go_on_waking(self, seconds: float) -> None:
        if not self._told_to_load:
            if self._process is not None and self._process.ended:
                self._process.end()
                self._process = None
            self._process = self._process or EngineProcess(self._start)
            self._tell_to_load()
        assert self._process is not None
        stage = self._process.stage(seconds)
        while stage.progress is not None:
            if stage.progress.label.startswith("kernels"):
                self._phases.setdefault("warm-up", time.monotonic())
            stage = self._process.stage(0)
        if stage.setup is not None:
            self._phases["weights and kernels"] = time.monotonic()
            self.has_card = True
            self.vram = Setup.from_json(stage.setup.encode()).plan.vram_bytes
        if stage.loaded:
            self.say(_wake_times(self._phases), False)
            self._serve_with(self._process)

    def _serve_with(self, process: EngineProcess) -> None:
        self._engine = RemoteEngine(process.channel, self.setup, _GONE if self._restarts else _GONE_FOR_GOOD)
        self._woken_at = None
        self._used_at = time.monotonic()
        for number, request in self._held.items():
            try:
                self._running[self._engine.submit(request)] = number
            except LagunaError as error:
                self._end(number, "error", str(error))
        self._held.clear()

    def _refuse(self, error: LagunaError) -> None:
        self._refusal = f"The server is asleep and cannot load the model now. {error}"
        self.say(self._refusal, True)
        for number in self._held:
            self._end(number, "error", self._refusal, unavailable=True)
        self._held.clear()
        self._woken_at = None
        self._dismiss()

    def _dismiss(self) -> None:
        """Lets the process end, and starts the next."""
        self._engine = None
        self.has_card = False
        self._leaving = self._process
        self._left_at = time.monotonic()
        self._process = None
        if self._leaving is not None:
            self._leaving.dismiss()
        with suppress(LagunaError):  # the wake tries again, and reports it
            self._process = EngineProcess(self._start)

    def _end(self, number: int, reason: FinishReason, error: str | None = None, unavailable: bool = False) -> None:
        self._events.append(Finished.empty(number, reason, error, unavailable))


def _wake_times(phases: dict[str, float]) -> str:
    times = [*phases.values(), time.monotonic()]
    parts = (f"{name} {end - start:.1f}" for name, (start, end) in zip(phases, pairwise(times), strict=True))
    return f"Loaded the model again in {times[-1] - times[0]:.1f} s ({', '.join(parts)})."
