"""One reply for a script: stdout gets only the answer."""

import dataclasses
import json
from contextlib import nullcontext
from typing import Any

import click

from laguna_cli.api.replies import asked_fields, reply_fields, stats_fields, usage_fields
from laguna_cli.chat import turn
from laguna_cli.chat.display import Display
from laguna_cli.chat.screen import keys_held
from laguna_cli.chat.session import Session
from laguna_core.events import Finished


def answer(session: Session, display: Display, message: str, as_json: bool) -> Finished:
    # Until a reply ends, nobody knows whether it is the answer or leads up to a call.
    held_back = session.access is not None and not display.styled
    silent = as_json or held_back
    with keys_held(display.out, pastes=False) if display.styled else nullcontext():
        finished = turn.finish(session.ask(message, display.view(silent)), session, display, silent)
    stats = session.history[-1]
    if as_json:
        click.echo(json.dumps(_result(session, dataclasses.replace(finished, stats=stats))))
    elif held_back and session.transcript.turns[-1].reply is not None:
        view = display.view()
        view.show("", session.transcript.turns[-1].reply.text, stats)
        view.close()
    display.summarise(finished, stats)
    return finished


def _result(session: Session, finished: Finished) -> dict[str, Any]:
    """The fields of a `laguna run` result, and the name of the saved chat."""
    return {
        **reply_fields(finished),
        **asked_fields(finished, session.sampling, session.setup.codec.token_bytes),
        "model": session.setup.name,
        "usage": usage_fields(finished.stats),
        "stats": stats_fields(finished.stats),
        "error": {"code": "generation_failed", "message": finished.error}
        if finished.finish_reason == "error"
        else None,
        "session": session.file.name if session.file and session.saved else None,
    }
