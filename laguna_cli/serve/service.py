"""From what a client asks to the engine's request, and from the engine's reply to what the client is told."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from laguna_cli.api.exchange import Asked, Ending
from laguna_cli.api.fields import Fields
from laguna_cli.api.requests import Question, ask
from laguna_cli.options import SamplingChoices
from laguna_cli.serve.turns import Place, Turns
from laguna_core.errors import ContextError
from laguna_core.events import Finished
from laguna_core.text.messages import normalise_messages

if TYPE_CHECKING:
    from laguna_core.engine import Request
    from laguna_core.load import Setup

_ENCODED_CHARACTERS = 8 << 20  # an agent sends its whole history with every turn


@dataclass(frozen=True)
class Prepared:
    requests: tuple[Request, ...]  # `n` for each prompt
    place: Place | None
    n: int = 1

    @property
    def request(self) -> Request:
        return self.requests[0]


class Service:
    """Its methods may be called from any thread."""

    def __init__(self, setup: Setup, choices: SamplingChoices, reuse_replies: bool) -> None:
        self.setup, self._choices = setup, choices
        setup.codec.keep_encodings(_ENCODED_CHARACTERS)
        self._turns = Turns(setup.codec) if reuse_replies else None

    def request(self, question: Question, reuse_replies: bool = True) -> Request:
        from laguna_core.engine import Request

        reuse = reuse_replies and self._turns is not None
        return Request(question.prompt, question.sampling, cache="replies" if reuse else "prompts")

    def prepare(self, asked: Asked) -> Prepared:
        fields, limit, place = asked.fields, self.setup.plan.max_context, None
        question, *others = (self._question(each, asked.raw) for each in (fields, *asked.others))
        if self._turns is not None and fields.messages is not None:
            prompt, place = self._turns.restore(normalise_messages(fields.messages), question.prompt)
            if len(prompt.token_ids) < limit:  # reasoning that the client dropped may not fit any more
                question = replace(question, prompt=prompt)
        singles = (Question(each.prompt, sampling) for each in (question, *others) for sampling in each.samplings())
        return Prepared(tuple(map(self.request, singles)), place, question.n)

    def _question(self, fields: Fields, raw: bool) -> Question:
        if raw and fields.prompt is not None:
            ids = self.setup.codec.raw(fields.prompt, limit=self.setup.plan.max_context)
            fields = msgspec.structs.replace(fields, prompt=None, prompt_token_ids=ids)
        return ask(fields, self.setup, self._choices)

    def count(self, asked: Asked) -> int:
        """Also of a prompt that is too long, though counting stops somewhere past the limit."""
        try:
            return len(self.prepare(asked).request.prompt.token_ids)
        except ContextError as error:
            return error.tokens + (not error.exact)

    def conclude(self, asked: Asked, prepared: Prepared, reply: Finished) -> Ending:
        codec, ids = self.setup.codec, reply.token_ids
        if asked.one_call and len(reply.tool_calls) > 1:
            reply = replace(reply, tool_calls=reply.tool_calls[:1])
        elif self._turns is not None and prepared.place is not None:
            self._turns.remember(prepared.place, reply, prepared.request.prompt.tools)
        reasoning = 0 if reply.reasoning is None else ids.index(codec.think_end) if codec.think_end in ids else len(ids)
        stop = None
        if reply.finish_reason == "stop" and ids and ids[-1] not in codec.stop_ids:
            stop = _stop_string(codec.decode(ids), reply.text, tuple(prepared.request.sampling.stop))
        return Ending(reply, reasoning, stop)


def _stop_string(generated: str, text: str, stops: tuple[str, ...]) -> str | None:
    """The one that follows the answer's text in what was generated."""
    end = text[-64:]
    found = {stop: generated.rfind(end + stop) for stop in stops}
    return max((stop for stop in stops if found[stop] >= 0), key=found.__getitem__, default=None)
