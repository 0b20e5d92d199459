"""Starts a chat: everything that can be refused is checked before the weights are loaded."""

import dataclasses
import importlib.util
import sys
from contextlib import nullcontext
from dataclasses import dataclass

from laguna_cli.chat import kv_state, oneshot
from laguna_cli.chat.display import Display, Messages
from laguna_cli.chat.files import Attachment, read_files
from laguna_cli.chat.screen import keys_held
from laguna_cli.chat.session import Session, fitting
from laguna_cli.chat.stdin import read_message
from laguna_cli.chat.store import ChatFile, saved_names
from laguna_cli.chat.transcript import Transcript, Turn
from laguna_cli.main import INTERRUPTED
from laguna_cli.options import SamplingChoices
from laguna_cli.startup import announce, start
from laguna_core.checkpoint.download import locate
from laguna_core.errors import EngineError, MachineError, UsageError
from laguna_core.settings import Settings

_STATUS = {"cancelled": INTERRUPTED, "error": EngineError.exit_status}  # by finish reason


@dataclass(frozen=True)
class ChatFlags:
    resume: bool = False
    session: str | None = None
    save: bool = True
    show_reasoning: bool = True
    as_json: bool = False
    files: tuple[str, ...] = ()
    save_kv: bool = False
    stop_loops: bool | None = None
    stdin: bool = True
    quiet: bool = False


def launch(prompt: str | None, flags: ChatFlags, settings: Settings, choices: SamplingChoices) -> int:
    """Hold the chat, and give the exit status."""
    interactive = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    if interactive and flags.as_json:
        raise UsageError("--json prints one reply. Give a PROMPT or pipe one in.")
    if interactive and importlib.util.find_spec("prompt_toolkit") is None:
        raise MachineError("An interactive chat needs prompt_toolkit. Install it with pip, or give a PROMPT.")
    if flags.save_kv and not flags.save:
        raise UsageError("--save-kv stores the KV state beside the saved chat. Drop it, or drop --no-save.")
    if flags.save_kv and settings.tp > 1:
        raise UsageError("--save-kv cannot be used with --tp, where each rank holds its own heads. Drop one of them.")
    file = _choose_file(flags)
    transcript, settings = _open(file, flags, settings, choices)
    messages = Messages(flags.quiet)
    files = read_files(flags.files, messages.warn) if flags.files else Attachment()
    files = files.new_to((turn.files for turn in transcript.turns), messages.note)
    message = "" if interactive else read_message(prompt, flags.stdin, messages)

    from laguna_core.load import prepare

    setup = prepare(settings)
    announce(setup)
    display = Display(setup, flags.show_reasoning, flags.quiet)
    earlier = [] if interactive else transcript.turns  # at the prompt, /undo can mend a history that is too long
    shorten = "Shorten --system, or" if interactive else "Shorten the input, or"
    ways_out = files.ways_out() if files.texts else f"{shorten} raise --max-context if the model and memory allow."
    fitting(setup, transcript, [*earlier, Turn(message, None, files.text)], ways_out)
    if files.texts:
        display.note(f"{files.summary(len(setup.codec.encode(files.text)))}.")
    with keys_held(display.err, pastes=True) if interactive else nullcontext():
        session = Session(start(setup), transcript, file if flags.save else None, display.warn)
        kv_state.restore(session, display, file)
    session.attached = [files.text] if files.texts else []
    status = 0
    if interactive:
        from laguna_cli.chat.repl import converse

        converse(session, display)
    else:
        status = _STATUS.get(oneshot.answer(session, display, message, flags.as_json).finish_reason, 0)
    if flags.save_kv and status == 0 and session.transcript.turns:
        kv_state.save(session, display)
    return status


def _open(
    file: ChatFile, flags: ChatFlags, settings: Settings, choices: SamplingChoices
) -> tuple[Transcript, Settings]:
    """A flag overrides what the saved chat holds."""
    transcript = file.read() if file.exists() else Transcript(settings.model)
    given = {name: value for name, value in vars(choices).items() if value not in (None, ())}
    transcript.choices = dataclasses.replace(transcript.choices, **given)
    if flags.stop_loops is not None:
        transcript.stop_loops = flags.stop_loops
    if settings.model == "auto":
        settings = dataclasses.replace(settings, model=transcript.model)
    if settings.model != "auto":  # a folder is saved as a path that holds in any working directory
        transcript.model = str(locate(settings.model).folder or settings.model)
    return transcript, settings


def _choose_file(flags: ChatFlags) -> ChatFile:
    if not flags.resume:
        return ChatFile(flags.session)
    if flags.session is not None:
        raise UsageError("--continue opens the latest chat and --session a named one. Give one of them.")
    if not (names := saved_names()):
        raise UsageError("There is no saved chat to continue. Leave out --continue to start one.")
    return ChatFile(names[0])
