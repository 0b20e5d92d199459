"""One reply for a script: the message comes from the argument and stdin, and stdout gets only the answer."""

import json
import select
import sys
from contextlib import nullcontext, suppress
from typing import Any

import click

from laguna_cli.api.replies import reply_fields, stats_fields, usage_fields
from laguna_cli.chat.display import Display
from laguna_cli.chat.files import MAX_INPUT_BYTES, decode_text
from laguna_cli.chat.screen import keys_held
from laguna_cli.chat.session import Session
from laguna_core.errors import UsageError
from laguna_core.events import Finished

_PATIENCE_SECONDS = 3


def read_message(prompt: str | None) -> str:
    """The argument, then whatever is piped in."""
    piped = "" if sys.stdin is None or sys.stdin.isatty() else _read_stdin()
    message = "\n\n".join(part for part in (prompt, piped) if part and not part.isspace())
    if not message:
        raise UsageError("The message is empty. Give a PROMPT, pipe text in, or run `laguna chat` in a terminal.")
    return message


def _read_stdin() -> str:
    with suppress(OSError, ValueError):
        if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
            click.echo("Waiting for stdin to end. If there is nothing to read, add </dev/null.", err=True)
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise UsageError(f"stdin holds over {MAX_INPUT_BYTES // 2**20} MiB, more than any context. Send a part of it.")
    return decode_text(data, "stdin")


def answer(session: Session, display: Display, message: str, as_json: bool) -> Finished:
    with keys_held(display.out, pastes=False) if display.styled else nullcontext():
        finished = session.ask(message, display.view(silent=as_json))
    if as_json:
        click.echo(json.dumps(_result(session, finished)))
    display.summarise(finished)
    return finished


def _result(session: Session, finished: Finished) -> dict[str, Any]:
    """The fields of a `laguna run` result, and the name of the saved chat."""
    return {
        **reply_fields(finished),
        "model": session.setup.name,
        "usage": usage_fields(finished.stats),
        "stats": stats_fields(finished.stats),
        "error": {"code": "generation_failed", "message": finished.error}
        if finished.finish_reason == "error"
        else None,
        "session": session.file.name if session.file and session.saved else None,
    }
