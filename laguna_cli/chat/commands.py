"""The slash commands: one table that serves dispatch, /help and completion."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rich.padding import Padding
from rich.table import Table

from laguna_cli.chat.display import Display
from laguna_cli.chat.files import complete_path
from laguna_cli.chat.session import Session
from laguna_cli.chat.slash import compact, model, saved, settings, tools, turns
from laguna_cli.chat.store import saved_names
from laguna_core.errors import UsageError

_KEYS = (
    ("@PATH, @PATH:10-40", "Attach a file, or those lines, to this message."),
    ("!COMMAND", "Run it, and attach its output to the next message."),
    ('Alt-Enter, """', "Write several lines."),
    ("Up, Ctrl-R", "Recall or search earlier input."),
    ("Ctrl-X Ctrl-E", "Write the message in $EDITOR."),
    ("Ctrl-C", "Cancel the reply, or clear the line."),
)


@dataclass(frozen=True)
class Command:
    names: tuple[str, ...]
    arguments: str  # as /help shows them; empty when it takes none
    summary: str
    run: Callable[[Session, Display, str], None]
    suggest: Callable[[str], Iterable[str]] = lambda typed: ()  # from the arguments so far to what they may become


def _help(session: Session, display: Display, argument: str) -> None:
    rows = [(f"{', '.join(c.names)} {c.arguments}".strip(), c.summary) for c in COMMANDS]
    if display.err.width < 60:  # two columns would leave a few letters for each
        for usage, summary in (*rows, *_KEYS):
            display.say(usage, "bold")
            display.err.print(Padding.indent(summary, 2), soft_wrap=False)
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", overflow="fold")
    table.add_column(overflow="fold")
    for row in (*rows, ("", ""), *_KEYS):
        table.add_row(*row)
    display.err.print(table, soft_wrap=False)


def _exit(session: Session, display: Display, argument: str) -> None:
    raise EOFError


COMMANDS = (
    Command(("/help", "/?"), "", "Show this list.", _help),
    Command(("/clear",), "", "Start a new chat with the same settings.", saved.clear),
    Command(("/system",), "[TEXT|default]", "Show or set the system prompt.", settings.system, lambda _: ["default"]),
    Command(
        ("/set",), "[NAME VALUE|default]", "Show or change sampling.", settings.set_value, lambda _: settings.NAMES
    ),
    Command(
        ("/think",),
        "[on|off|show|hide]",
        "Switch reasoning, or only its display.",
        settings.think,
        lambda _: settings.THINK,
    ),
    Command(("/model",), "[MODEL]", "Show the model, or go on with another.", model.model, lambda _: model.NAMES),
    Command(
        ("/tools",), "[on|off]", "Let the model work in this folder, or not.", tools.tools, lambda _: ["on", "off"]
    ),
    Command(("/diff",), "", "Show the edits that this chat made.", tools.diff),
    Command(("/retry",), "", "Write the last reply again.", turns.retry),
    Command(("/undo",), "", "Remove the last turn, and offer to restore its files.", turns.undo),
    Command(("/continue",), "", "Go on with a reply that was cut short.", turns.go_on),
    Command(("/read",), "PATH...", "Add files, folders or globs to the next message.", turns.read, complete_path),
    Command(
        ("/copy",), "[code]", "Copy the last answer, or its last code block.", turns.copy_answer, lambda _: ["code"]
    ),
    Command(
        ("/save",),
        "[NAME] [--kv]",
        "Name this chat. --kv makes a long one reopen fast.",
        saved.save,
        lambda _: ["--kv"],
    ),
    Command(("/load",), "[NAME]", "List the saved chats, or open one.", saved.load, lambda _: saved_names()),
    Command(("/history",), "[N]", "Show this chat, or its last N turns.", turns.history),
    Command(("/compact",), "[ADVICE]", "Summarise the chat to make room. No turn is lost.", compact.compact),
    Command(("/stats",), "", "Show the plan and each turn's figures.", turns.stats),
    Command(("/context",), "", "Show how full the context is.", turns.context),
    Command(("/exit", "/bye", "/quit"), "", "Leave. So does Ctrl-D.", _exit),
)
_BY_NAME = {name: command for command in COMMANDS for name in command.names}


def run_command(line: str, session: Session, display: Display) -> None:
    """Raises UsageError for a mistake, and EOFError to end the chat."""
    name, *rest = line.split(maxsplit=1)
    argument = rest[0].strip() if rest else ""
    if name not in _BY_NAME:
        close = difflib.get_close_matches(name[:40], _BY_NAME, n=1, cutoff=0.7)
        hint = f"Did you mean {close[0]}?" if close else '/help lists them; """ around a message sends it as it is.'
        raise UsageError(f"{name:.40} is not a command, and nothing was sent. {hint}")
    if argument and not _BY_NAME[name].arguments:
        raise UsageError(f"{name} takes no argument, and nothing was done. Enter it alone.")
    _BY_NAME[name].run(session, display, argument)


def complete(typed: str) -> list[str]:
    """The command lines that `typed` may become."""
    name, space, rest = typed.partition(" ")
    if not space:
        lines = list(_BY_NAME) if name else []
    else:
        lines = [f"{name} {word}" for word in _BY_NAME[name].suggest(rest)] if name in _BY_NAME else []
    return [line for line in lines if line.startswith(typed)]
