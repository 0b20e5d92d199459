"""Puts signals off while work is under way whose result must be saved."""

import signal
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class HeldSignals:
    """A context in which Ctrl-C, SIGTERM and SIGHUP only set `received`. The last two take their course on exit."""

    def __init__(self) -> None:
        self.received = False
        self._fatal: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in _SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._fatal is not None:
            signal.raise_signal(self._fatal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if number != signal.SIGINT:
            self._fatal = number
        if number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)  # a second one ends even work that hangs
