"""Starts a chat: everything that can be refused is checked before the weights are loaded."""

import dataclasses
import importlib.util
import sys
from dataclasses import dataclass

from laguna_cli.chat import oneshot
from laguna_cli.chat.display import Display
from laguna_cli.chat.screen import keys_held
from laguna_cli.chat.session import Session, check_fits, render
from laguna_cli.chat.store import ChatFile, saved_names
from laguna_cli.chat.transcript import Transcript, Turn
from laguna_cli.options import SamplingChoices
from laguna_cli.startup import announce, start
from laguna_core.checkpoint.download import locate
from laguna_core.errors import MachineError, UsageError
from laguna_core.settings import Settings


@dataclass(frozen=True)
class ChatFlags:
    resume: bool = False
    session: str | None = None
    save: bool = True
    show_reasoning: bool = True
    as_json: bool = False


def launch(prompt: str | None, flags: ChatFlags, settings: Settings, choices: SamplingChoices) -> bool:
    """Hold the chat. False if its one reply was cancelled."""
    interactive = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    if interactive and flags.as_json:
        raise UsageError("--json prints one reply. Give a PROMPT or pipe one in.")
    if interactive and importlib.util.find_spec("prompt_toolkit") is None:
        raise MachineError("An interactive chat needs prompt_toolkit. Install it with pip, or give a PROMPT.")
    file = _choose_file(flags)
    transcript = file.read() if file.exists() else Transcript(settings.model)
    given = {name: value for name, value in vars(choices).items() if value not in (None, ())}
    transcript.choices = dataclasses.replace(transcript.choices, **given)
    if settings.model == "auto":
        settings = dataclasses.replace(settings, model=transcript.model)
    if settings.model != "auto":  # a folder is saved as a path that holds in any working directory
        transcript.model = str(locate(settings.model).folder or settings.model)
    message = "" if interactive else oneshot.read_message(prompt)

    from laguna_core.load import prepare

    setup = prepare(settings)
    announce(setup)
    if interactive:  # an earlier history may be too long; /undo can mend that
        check_fits(setup, render(setup, transcript, [Turn("")]), "Shorten --system, or raise --max-context.")
    else:
        first = render(setup, transcript, [*transcript.turns, Turn(message)])
        check_fits(setup, first, "Shorten the input, or raise --max-context if the model and memory allow.")
    display = Display(setup, flags.show_reasoning)
    if not interactive:
        session = Session(start(setup), transcript, file if flags.save else None, display.warn)
        return oneshot.answer(session, display, message, flags.as_json).finish_reason != "cancelled"

    from laguna_cli.chat.repl import converse

    with keys_held(display.err, pastes=True):
        engine = start(setup)
    converse(Session(engine, transcript, file if flags.save else None, display.warn), display)
    return True


def _choose_file(flags: ChatFlags) -> ChatFile:
    if not flags.resume:
        return ChatFile(flags.session)
    if flags.session is not None:
        raise UsageError("--continue opens the latest chat and --session a named one. Give one of them.")
    if not (names := saved_names()):
        raise UsageError("There is no saved chat to continue. Leave out --continue to start one.")
    return ChatFile(names[0])
