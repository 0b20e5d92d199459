"""One reply for a script: the message comes from the argument and stdin, and stdout gets only the answer."""

import codecs
import json
import select
import sys
from contextlib import nullcontext, suppress
from typing import Any

import click

from laguna_cli.chat.display import Display
from laguna_cli.chat.screen import keys_held
from laguna_cli.chat.session import Session
from laguna_core.errors import UsageError
from laguna_core.events import Finished

MAX_INPUT_BYTES = 16 * 2**20  # several times what a million tokens take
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


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 or UTF-16 text (byte {error.start:,}). Convert it to UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{source} holds NUL bytes, so it is not text. Send text in UTF-8.")
    return text


def answer(session: Session, display: Display, message: str, as_json: bool) -> Finished:
    with keys_held(display.out, pastes=False) if display.styled else nullcontext():
        finished = session.ask(message, display.view(silent=as_json))
    if as_json:
        click.echo(json.dumps(_result(session, finished)))
    display.summarise(finished)
    return finished


def _result(session: Session, finished: Finished) -> dict[str, Any]:
    """The fields of a `laguna run` result, and the name of the saved chat."""
    stats = finished.stats
    return {
        "text": finished.text,
        "reasoning": finished.reasoning,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in finished.tool_calls],
        "finish_reason": finished.finish_reason,
        "model": session.setup.name,
        "usage": {
            "prompt_tokens": stats.prompt_tokens,
            "cached_tokens": stats.cached_tokens,
            "completion_tokens": stats.completion_tokens,
        },
        "stats": {
            "decode_tok_s": round(stats.decode_tok_s, 1),
            "prefill_tok_s": round(stats.prefill_tok_s, 1),
            "ttft_ms": round(stats.ttft_seconds * 1000, 1),
            "tokens_per_pass": round(stats.tokens_per_pass, 2),
            "paged": stats.paged,
        },
        "error": None,
        "session": session.file.name if session.file and session.saved else None,
    }
