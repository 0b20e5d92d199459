"""Turns a chat into a prompt, and refuses one that is too long."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from laguna_cli.chat.tools.access import Access
from laguna_cli.chat.transcript import Transcript, Turn
from laguna_core.errors import ContextError

if TYPE_CHECKING:
    from laguna_core.load import Setup
    from laguna_core.text.codec import Prompt


def render(
    setup: Setup,
    transcript: Transcript,
    turns: list[Turn],
    access: Access | None = None,
    after: tuple[int, ...] = (),
    limit: int | None = None,
) -> Prompt:
    """The prompt that asks for a reply to the last of `turns`."""
    messages = transcript.messages(
        transcript.visible(turns),
        briefing=access.briefing if access else "",
        calls_as_text=not setup.codec.can_call_tools,
    )
    tools = access.declarations if access else None
    return setup.codec.prompt(messages, think=transcript.choices.think, tools=tools, after=after, limit=limit)


@contextmanager
def refusing(ways_out: str) -> Iterator[None]:
    """Gives a prompt that is too long the advice that suits a chat."""
    try:
        yield
    except ContextError as error:
        raise error.with_fix(f"Nothing was sent or dropped. {ways_out}") from None


def fitting(
    setup: Setup,
    transcript: Transcript,
    turns: list[Turn],
    access: Access | None,
    ways_out: str,
    after: tuple[int, ...] = (),
) -> Prompt:
    """`render`, or ContextError. Counting stops once the limit is passed."""
    with refusing(ways_out):
        prompt = render(setup, transcript, turns, access, after, setup.plan.max_context)
        setup.check_prompt(prompt.token_ids)
    return prompt
