"""Everything a chat prints: it picks the view for a reply, and puts all that is not the answer on stderr."""

from __future__ import annotations

import io
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from laguna_cli.chat.meters import Notices, Room, flow, summary_fields
from laguna_cli.chat.stream import View
from laguna_cli.chat.transcript import Turn
from laguna_cli.chat.views import PlainView, TerminalView
from laguna_cli.terminal import printable, stderr_console, stdout_console
from laguna_core.events import Finished, Stats

if TYPE_CHECKING:
    from laguna_core.load import Setup


class Messages:
    """Lines on stderr. `quiet` drops the notes, and never a warning or an error."""

    def __init__(self, quiet: bool = False) -> None:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")  # a terminal that is not UTF-8 shows ? and the chat goes on
        self.err, self.quiet = stderr_console(), quiet

    def status(self, text: str) -> AbstractContextManager[object]:
        """Shown while something slow runs."""
        return self.err.status(text) if self.err.is_interactive and not self.quiet else nullcontext()

    def say(self, text: str, style: str = "") -> None:
        self.err.print(printable(text), style=style, soft_wrap=not self.err.is_terminal)

    def note(self, text: str) -> None:
        """Something that the user did not ask for and can do without."""
        if not self.quiet:
            self.say(text, "dim")

    def warn(self, text: str) -> None:
        self.say(text, "yellow")

    def error(self, text: str) -> None:
        self.say(f"Error: {text}", "red")


class Display(Messages):
    """The messages and the replies of a chat."""

    def __init__(self, setup: Setup, show_reasoning: bool = True, quiet: bool = False) -> None:
        super().__init__(quiet)
        self.out = stdout_console()
        self.styled = sys.stdout.isatty() and self.out.is_interactive  # FORCE_COLOR must not reach a piped answer
        self.show_reasoning = show_reasoning
        self.use(setup)

    def use(self, setup: Setup) -> None:
        self.room = Room(setup.plan.max_context, setup.device != "cpu", setup.plan.kv_pool_tokens)
        self._notices = Notices(setup.drafter, setup.plan.kv_policy, self.room, setup.settings.draft_tokens)

    def view(self, silent: bool = False, earlier: str = "") -> View:
        room = None if self.quiet else self.room
        if self.styled and not silent:
            return TerminalView(self.out, room, self.show_reasoning, earlier)
        return PlainView(self.err, room, silent)

    def summarise(self, finished: Finished, hints: bool = False) -> None:
        """`hints` names the commands that a chat at the prompt can go on with."""
        width = self.err.width if self.err.is_terminal else None
        self.note("\n".join(flow(summary_fields(finished.stats, self.room), width)))
        for notice in self._notices.after(finished):
            self.warn(notice)
        if finished.finish_reason == "error":
            self.error(finished.error or "The reply failed.")
        stats = finished.stats
        has_room = stats.prompt_tokens + stats.completion_tokens < self.room.limit
        if hints and has_room and finished.token_ids and finished.finish_reason in ("length", "loop", "cancelled"):
            self.note("/continue goes on from there.")
        elif hints and not has_room:
            self.note("/compact summarises the chat to make room.")

    def recap(self, turns: list[Turn]) -> None:
        """Show where a reopened chat left off."""
        if not turns:
            return
        last = turns[-1]
        self.say(f"{counted(len(turns), 'earlier turn')}. The last:", "dim")
        self.say(f">>> {excerpt(last.message)}", "bold")
        if last.reply is None:
            self.warn("It has no reply yet; /retry asks for one.")
        elif self.styled:
            view = self.view()
            view.show("", last.reply.text, Stats())
            view.close()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def excerpt(text: str, length: int = 200) -> str:
    """The start of `text` on one line."""
    words = " ".join(text[: length + 1].split())
    return words if len(text) <= length else f"{words[:length]}…"
