"""The slash commands: one table that serves dispatch, /help and completion."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from laguna_cli.chat.display import Display, excerpt
from laguna_cli.chat.meters import flow, summary_fields
from laguna_cli.chat.session import Session
from laguna_cli.chat.store import ChatFile, saved_names
from laguna_cli.chat.transcript import Transcript, Turn
from laguna_cli.options import parse_count
from laguna_core.errors import UsageError

_SETTINGS: dict[str, Callable[[str], Any]] = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "seed": int,
    "max_tokens": parse_count,
    "think_budget": parse_count,
    "stop": lambda text: (text,),
}
_THINK = ("on", "off", "show", "hide")
_KEYS = (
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
    suggest: Callable[[], Iterable[str]] = tuple


def _help(session: Session, display: Display, argument: str) -> None:
    rows = [(f"{', '.join(c.names)} {c.arguments}".strip(), c.summary) for c in COMMANDS]
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", overflow="fold")
    table.add_column(overflow="fold")
    for row in (*rows, ("", ""), *_KEYS):
        table.add_row(*row)
    display.err.print(table, soft_wrap=False)


def _clear(session: Session, display: Display, argument: str) -> None:
    kept = f" The old one is saved as {session.file.name}." if session.file and session.saved else ""
    session.switch(dataclasses.replace(session.transcript, turns=[]), ChatFile() if session.file else None)
    display.say(f"New chat.{kept}", "dim")


def _system(session: Session, display: Display, argument: str) -> None:
    if argument:
        session.choose(system=None if argument == "default" else argument)
    system = session.transcript.choices.system
    display.say("The system prompt is the model's default." if system is None else f"System prompt: {system}", "dim")


def _set(session: Session, display: Display, argument: str) -> None:
    name, _, value = argument.partition(" ")
    name, value = name.replace("-", "_"), value.strip()
    if name and name not in _SETTINGS:
        raise UsageError(f"{name!r:.40} is not a setting. Choose from {', '.join(_SETTINGS)}.")
    if value == "default":
        session.choose(**{name: () if name == "stop" else None})
    elif value:
        try:
            parsed = _SETTINGS[name](value)
        except ValueError:
            kind = "a whole number" if _SETTINGS[name] is int else "a number"
            raise UsageError(f"{name} takes {kind}, or `default`; got {value!r:.40}.") from None
        session.choose(**{name: parsed})
    for shown in [name] if name else _SETTINGS:
        current = getattr(session.sampling, shown)
        display.say(f"{shown} {'unset' if current in (None, ()) else list(current) if shown == 'stop' else current}")


def _think(session: Session, display: Display, argument: str) -> None:
    if argument and argument not in _THINK:
        raise UsageError(f"/think takes one of {', '.join(_THINK)}; got {argument!r:.40}.")
    codec = session.setup.codec
    if argument == "on" and not codec.can_think:
        raise UsageError("This model has no thinking mode. The Laguna models have.")
    if argument in ("on", "off"):
        session.choose(think=argument == "on")
    elif argument:
        display.show_reasoning = argument == "show"
    think = session.transcript.choices.think
    state = "on" if (codec.think_default if think is None else think) else "off"
    display.say(f"Thinking is {state}, and reasoning is {'shown' if display.show_reasoning else 'hidden'}.", "dim")


def _retry(session: Session, display: Display, argument: str) -> None:
    if not session.transcript.turns:
        raise UsageError("There is nothing to retry yet. Send a message first.")
    display.summarise(session.retry(display.view()))


def _undo(session: Session, display: Display, argument: str) -> None:
    if not session.transcript.turns:
        raise UsageError("There is nothing to undo: this chat has no turns.")
    display.say(f"Removed the last turn: {excerpt(session.undo().message, 60)}", "dim")


def _save(session: Session, display: Display, argument: str) -> None:
    if argument and (session.file is None or argument != session.file.name):
        file = ChatFile(argument)
        if file.exists():
            raise UsageError(f"A chat is already saved as {argument!r}. Choose another name, or /load that one.")
        session.switch(session.transcript, file)
    elif session.file is None:
        session.switch(session.transcript, ChatFile())
    session.save()
    if session.file and session.saved:
        display.say(f"Saved as {session.file.name}, in {session.file.path}.", "dim")


def _load(session: Session, display: Display, argument: str) -> None:
    if not argument:
        names = saved_names()
        more = [f"and {len(names) - 20:,} older ones, which Tab completes"] if len(names) > 20 else []
        display.say("\n".join([*names[:20], *more]) or "No chats are saved.")
        return
    file = ChatFile(argument)
    saved = file.read()
    model = session.transcript.model
    if saved.model != model:
        display.warn(f"That chat was held with {saved.model}; it continues with {model}.")
    session.switch(Transcript(model, saved.choices, saved.turns), file if session.file else None)
    display.recap(saved.turns)


def _stats(session: Session, display: Display, argument: str) -> None:
    setup = session.setup
    display.say(f"{setup.name} on {setup.device}, drafter {setup.drafter}: {setup.plan.summary()}")
    for number, stats in enumerate(session.history, 1):
        fields = [*summary_fields(stats, setup.plan.max_context), f"first token in {stats.ttft_seconds:.2f} s"]
        display.say(f"{number}. {flow(fields, None)[0]}")


def _context(session: Session, display: Display, argument: str) -> None:
    plan, turns = session.setup.plan, session.transcript.turns
    used = len(session.prompt_for([*turns, Turn("")]).token_ids)
    display.say(f"{used:,} of {plan.max_context:,} tokens ({used / plan.max_context:.0%}) in {len(turns)} turn(s).")
    if plan.kv_pool_tokens < plan.max_context:
        display.say(f"Past {plan.kv_pool_tokens:,} tokens the context is paged, with the {plan.kv_policy} policy.")


def _exit(session: Session, display: Display, argument: str) -> None:
    raise EOFError


COMMANDS = (
    Command(("/help", "/?"), "", "Show this list.", _help),
    Command(("/clear",), "", "Start a new chat with the same settings.", _clear),
    Command(("/system",), "[TEXT|default]", "Show or set the system prompt.", _system, lambda: ["default"]),
    Command(("/set",), "[NAME VALUE|default]", "Show or change sampling.", _set, _SETTINGS.keys),
    Command(("/think",), "[on|off|show|hide]", "Switch reasoning, or only its display.", _think, lambda: _THINK),
    Command(("/retry",), "", "Answer the last message again.", _retry),
    Command(("/undo",), "", "Remove the last message and its reply.", _undo),
    Command(("/save",), "[NAME]", "Save this chat under a name from now on.", _save),
    Command(("/load",), "[NAME]", "List the saved chats, or open one.", _load, saved_names),
    Command(("/stats",), "", "Show the plan and each reply's figures.", _stats),
    Command(("/context",), "", "Show how full the context is.", _context),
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
    name, space, _ = typed.partition(" ")
    if not space:
        lines = list(_BY_NAME) if name else []
    else:
        lines = [f"{name} {word}" for word in _BY_NAME[name].suggest()] if name in _BY_NAME else []
    return [line for line in lines if line.startswith(typed)]
