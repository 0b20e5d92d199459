"""One turn: the model replies, its calls are carried out, and it replies again, until it has an answer."""

import dataclasses
from collections import Counter

from laguna_cli.chat.display import Display
from laguna_cli.chat.session import Session
from laguna_cli.chat.tools.calls import carry_out
from laguna_cli.chat.transcript import Step
from laguna_core.events import Finished

MAX_CALLS = 50
MAX_REPEATS = 3


class _Limits:
    """Counts the calls since the user last spoke."""

    def __init__(self) -> None:
        self._calls = 0
        self._repeats = Counter[str]()
        self.reached: str | None = None

    def count(self, call_and_result: str, changed_a_file: bool = False) -> None:
        self._calls += 1
        if changed_a_file:  # running the same test after each edit is no loop
            self._repeats.clear()
        self._repeats[call_and_result] += 1
        if self._repeats[call_and_result] >= MAX_REPEATS:
            self.reached = f"Stopped: the model made the same call {MAX_REPEATS} times, with the same result."
        elif self._calls >= MAX_CALLS:
            self.reached = f"Stopped after {MAX_CALLS} calls in one turn."


def finish(finished: Finished, session: Session, display: Display, silent: bool = False) -> Finished:
    """Goes on from a turn's first reply, and gives its last. The sums are then last in `session.history`."""
    first = len(session.history) - 1
    limits = _Limits()
    try:
        while session.pending is not None:
            if silent and session.pending.text.strip():
                display.note(session.pending.text.strip())
            _carry_out(session.pending, session, display, limits)
            if limits.reached:
                display.warn(limits.reached)
                return dataclasses.replace(finished, finish_reason="tool_calls")
            finished = session.answer(display.view(silent))
    except KeyboardInterrupt:
        return dataclasses.replace(finished, finish_reason="cancelled")
    finally:
        session.join_history(first)
    return finished


def finish_at_prompt(finished: Finished, session: Session, display: Display) -> None:
    finished = finish(finished, session, display)
    display.summarise(finished, session.history[-1], at_prompt=True)


def _carry_out(step: Step, session: Session, display: Display, limits: _Limits) -> None:
    assert session.access is not None
    if step.error is not None:
        display.warn("The model wrote a call that could not be read.")
        limits.count(step.error)
    for call in step.calls:
        changes = len(session.transcript.changes)
        carry_out(call, session.access, session, display)
        limits.count(repr(call), changed_a_file=len(session.transcript.changes) > changes)
        if limits.reached:
            return
