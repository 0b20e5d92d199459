"""Everything a chat prints: it picks the view for a reply, and puts all that is not the answer on stderr."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING

from laguna_cli.chat.meters import Notices, flow, summary_fields
from laguna_cli.chat.stream import View
from laguna_cli.chat.transcript import Turn
from laguna_cli.chat.views import PlainView, TerminalView
from laguna_cli.terminal import printable, stderr_console, stdout_console
from laguna_core.events import Finished, Stats

if TYPE_CHECKING:
    from laguna_core.load import Setup


class Display:
    def __init__(self, setup: Setup, show_reasoning: bool = True) -> None:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")  # a terminal that is not UTF-8 shows ? and the chat goes on
        self.out, self.err = stdout_console(), stderr_console()
        self.styled = sys.stdout.isatty() and self.out.is_interactive  # FORCE_COLOR must not reach a piped answer
        self.show_reasoning = show_reasoning
        self._limit = setup.plan.max_context
        self._notices = Notices(setup.drafter, setup.plan.kv_policy, self._limit)

    def view(self, silent: bool = False) -> View:
        if self.styled and not silent:
            return TerminalView(self.out, self._limit, self.show_reasoning)
        return PlainView(self.err, self._limit, silent)

    def summarise(self, finished: Finished) -> None:
        width = self.err.width if self.err.is_terminal else None
        self.say("\n".join(flow(summary_fields(finished.stats, self._limit), width)), "dim")
        for notice in self._notices.after(finished):
            self.warn(notice)

    def recap(self, turns: list[Turn]) -> None:
        """Show where a reopened chat left off."""
        if not turns:
            return
        last = turns[-1]
        self.say(f"{len(turns)} earlier turn{'s' * (len(turns) != 1)}. The last:", "dim")
        self.say(f">>> {excerpt(last.message)}", "bold")
        if last.reply is None:
            self.warn("It has no reply yet; /retry asks for one.")
        elif self.styled:
            view = self.view()
            view.show("", last.reply.text, Stats())
            view.close()

    def say(self, text: str, style: str = "") -> None:
        self.err.print(printable(text), style=style, soft_wrap=not self.err.is_terminal)

    def warn(self, text: str) -> None:
        self.say(text, "yellow")

    def error(self, text: str) -> None:
        self.say(f"Error: {text}", "red")


def excerpt(text: str, length: int = 200) -> str:
    """The start of `text` on one line."""
    words = " ".join(text[: length + 1].split())
    return words if len(text) <= length else f"{words[:length]}…"
