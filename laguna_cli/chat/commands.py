"""The slash commands: one table that serves dispatch, /help and completion."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rich.padding import Padding
from rich.table import Table

from laguna_cli.chat import kv_state
from laguna_cli.chat.clipboard import copy
from laguna_cli.chat.display import Display, excerpt
from laguna_cli.chat.files import complete_path, read_files, split_paths
from laguna_cli.chat.markdown import code_blocks
from laguna_cli.chat.meters import flow, summary_fields
from laguna_cli.chat.session import Session
from laguna_cli.chat.store import ChatFile, saved_names
from laguna_cli.options import parse_count
from laguna_core.errors import UsageError


def _switch(text: str) -> bool:
    if text not in ("on", "off"):
        raise UsageError(f"stop_loops takes on or off; got {text!r:.40}.")
    return text == "on"


_SETTINGS: dict[str, Callable[[str], Any]] = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "seed": int,
    "max_tokens": parse_count,
    "think_budget": parse_count,
    "stop": lambda text: (text,),
    "stop_loops": _switch,
}
_LONG_CHAT = 16384  # tokens from which a prefill is worth avoiding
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


def _clear(session: Session, display: Display, argument: str) -> None:
    kept = f" The old one is saved as {session.file.name}." if session.file and session.saved else ""
    session.switch(dataclasses.replace(session.transcript, turns=[]), ChatFile() if session.file else None)
    session.attached.clear()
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
        if isinstance(current, bool):
            current = "on" if current else "off"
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
    display.summarise(session.retry(display.view()), hints=True)


def _continue(session: Session, display: Display, argument: str) -> None:
    if not session.transcript.turns:
        raise UsageError("There is nothing to continue yet. Send a message first.")
    reply = session.transcript.turns[-1].reply
    if reply is None:
        _retry(session, display, argument)
    elif reply.finish_reason in ("stop", "tool_calls"):
        raise UsageError("The last reply is complete. Send a message, or /retry for another reply.")
    else:
        display.summarise(session.go_on(reply, display.view(earlier=reply.text)), hints=True)


def _read(session: Session, display: Display, argument: str) -> None:
    if not argument:
        raise UsageError("/read takes files, folders or globs, such as /read README.md src tests/**/*.py.")
    with display.status("Reading"):
        files = read_files(split_paths(argument), display.warn)
        tokens = session.attach(files)
    display.say(f"Read {files.summary()}: {tokens:,} tokens, to go with your next message.", "dim")


def _copy(session: Session, display: Display, argument: str) -> None:
    if argument not in ("", "code"):
        raise UsageError(f"/copy takes `code` or nothing; got {argument!r:.40}.")
    answers = [turn.reply.text for turn in session.transcript.turns if turn.reply and turn.reply.text.strip()]
    if not answers:
        raise UsageError("There is no answer to copy yet. Send a message first.")
    texts = code_blocks(answers[-1]) if argument else answers
    if not texts:
        raise UsageError("The last answer has no code block. /copy alone takes all of it.")
    display.say(copy(texts[-1], display.err), "dim")


def _undo(session: Session, display: Display, argument: str) -> None:
    if session.attached:
        session.attached.pop()
        display.say("Removed the files that were read last.", "dim")
        return
    if not session.transcript.turns:
        raise UsageError("There is nothing to undo: this chat has no turns.")
    display.say(f"Removed the last turn: {excerpt(session.undo().message, 60)}", "dim")
    if session.attached:
        display.say("Its files go with your next message; /undo again removes them.", "dim")


def _save(session: Session, display: Display, argument: str) -> None:
    argument, with_kv = re.subn(r"(^|\s+)--kv($|\s+)", "", argument)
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
        if with_kv:
            kv_state.save(session, display)
        elif session.history and session.history[-1].context_tokens >= _LONG_CHAT:
            display.say("/save --kv also stores the KV state, so that it reopens with no prefill.", "dim")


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
    session.switch(dataclasses.replace(saved, model=model), file if session.file else None)
    kv_state.restore(session, display, file)
    display.recap(saved.turns)


def _stats(session: Session, display: Display, argument: str) -> None:
    setup = session.setup
    display.say(f"{setup.name} on {setup.device}, drafter {setup.drafter}: {setup.plan.summary()}")
    for number, stats in enumerate(session.history, 1):
        fields = [*summary_fields(stats, display.room), f"first token in {stats.ttft_seconds:.2f} s"]
        rows = flow(fields, display.err.width - len(label := f"{number}. "))
        display.say(label + f"\n{' ' * len(label)}".join(rows))


def _context(session: Session, display: Display, argument: str) -> None:
    plan, turns = session.setup.plan, session.transcript.turns
    used = len(session.prompt_for(session.turns_with("")).token_ids)
    display.say(f"{used:,} of {plan.max_context:,} tokens ({used / plan.max_context:.0%}) in {len(turns)} turn(s).")
    if plan.kv_pool_tokens < plan.max_context:
        display.say(f"Past {plan.kv_pool_tokens:,} tokens the context is paged, with the {plan.kv_policy} policy.")


def _exit(session: Session, display: Display, argument: str) -> None:
    raise EOFError


COMMANDS = (
    Command(("/help", "/?"), "", "Show this list.", _help),
    Command(("/clear",), "", "Start a new chat with the same settings.", _clear),
    Command(("/system",), "[TEXT|default]", "Show or set the system prompt.", _system, lambda _: ["default"]),
    Command(("/set",), "[NAME VALUE|default]", "Show or change sampling.", _set, lambda _: _SETTINGS),
    Command(("/think",), "[on|off|show|hide]", "Switch reasoning, or only its display.", _think, lambda _: _THINK),
    Command(("/retry",), "", "Answer the last message again.", _retry),
    Command(("/undo",), "", "Remove the last message and its reply.", _undo),
    Command(("/continue",), "", "Go on with a reply that was cut short.", _continue),
    Command(("/read",), "PATH...", "Add files, folders or globs to the next message.", _read, complete_path),
    Command(("/copy",), "[code]", "Copy the last answer, or its last code block.", _copy, lambda _: ["code"]),
    Command(
        ("/save",), "[NAME] [--kv]", "Name this chat. --kv lets it reopen with no prefill.", _save, lambda _: ["--kv"]
    ),
    Command(("/load",), "[NAME]", "List the saved chats, or open one.", _load, lambda _: saved_names()),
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
    name, space, rest = typed.partition(" ")
    if not space:
        lines = list(_BY_NAME) if name else []
    else:
        lines = [f"{name} {word}" for word in _BY_NAME[name].suggest(rest)] if name in _BY_NAME else []
    return [line for line in lines if line.startswith(typed)]
