"""The interactive loop: read a line, then run a command or stream a reply."""

import shlex

from laguna_cli.chat.attach import complete_mention, mentioned_files, run_and_attach
from laguna_cli.chat.commands import complete, run_command
from laguna_cli.chat.display import Display
from laguna_cli.chat.editor import Editor, Entry
from laguna_cli.chat.screen import keys_held
from laguna_cli.chat.session import Session
from laguna_cli.chat.store import data_folder
from laguna_cli.chat.turn import finish_at_prompt
from laguna_core.errors import EngineError, UsageError


def converse(session: Session, display: Display) -> None:
    editor = Editor(data_folder() / "history" if session.file else None, _complete, display.warn)
    display.ask = editor.ask
    display.recap(session.transcript.turns)
    display.note("/help lists the commands. Ctrl-D leaves.")
    try:
        while True:
            try:
                entry = editor.read()
                if entry.text.strip():
                    with keys_held(display.err, pastes=True):
                        handle(entry, session, display)
                if session.fault is not None:
                    raise EngineError("The engine cannot go on after that fault. Start laguna again.")
            except KeyboardInterrupt:
                display.say("Ctrl-D or /exit leaves.", "dim")
    except EOFError:
        pass
    finally:
        if not session.saved and session.transcript.turns:
            session.save()  # an earlier attempt may have failed
        if session.file and session.saved and not display.quiet:
            command = f"laguna chat --session {shlex.quote(session.file.name)}"
            display.err.print(f"To reopen this chat: {command}", style="dim")  # unbroken, so that it copies


def _complete(typed: str) -> list[str]:
    return complete(typed) if typed.startswith("/") else complete_mention(typed)


def handle(entry: Entry, session: Session, display: Display) -> None:
    try:
        if not entry.is_command:
            _send(entry, session, display)
        elif entry.text.startswith("!"):
            run_and_attach(entry.text[1:].strip(), session, display)
        else:
            run_command(entry.text, session, display)
    except UsageError as error:
        display.error(str(error))
    display.say("")


def _send(entry: Entry, session: Session, display: Display) -> None:
    files = session.new_files(mentioned_files(entry.typed, display.warn), display.say)
    if files.texts:
        session.fitting(session.turns_with(entry.text, files.text), files.ways_out())
        display.say(f"{files.summary(len(session.setup.codec.encode(files.text)))}.", "dim")
    finish_at_prompt(session.ask(entry.text, display.view(), files.text), session, display)
    turn = session.transcript.turns[-1]
    if turn.reply is None and not turn.steps and session.fault is None:
        display.say("Your message is kept: /retry answers it, /undo removes it.", "dim")
