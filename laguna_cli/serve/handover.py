"""Keeps what the server put back into a prompt from shortening the reply.

A prompt with earlier reasoning restored is longer than the one that the client sent. If the reply fills the context,
it goes on from the client's own prompt, and the client sees one reply that had all the room it expected.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from laguna_core.events import CallPiece, Event, Finished, Generated, Stats
from laguna_core.text.codec import Codec, Prompt
from laguna_core.text.reply import ReplyParser

if TYPE_CHECKING:
    from laguna_core.engine import Request


class Handover:
    """Stands between the engine and the reader of one reply, which has no log-probabilities."""

    def __init__(self, request: Request, sent: Prompt, codec: Codec, limit: int) -> None:
        self._request = request
        self._sent = sent
        self._codec = codec
        self._limit = limit
        self._tokens: list[int] = []  # of the first part, as far as it was passed on
        self._first = Stats()
        self._shown = 0  # characters of its text
        self._owed = ""  # text that the first part held back, and that the second takes as shown
        self._previewed = 0  # characters of a call's arguments that the second part would repeat
        self._last: list[Event] = []  # what filled the context; its text is that of a reply that was cut off
        self._handed_over = False

    def sequel(self, event: Event) -> Request | None:
        """The request for the second part, if this event ends a first part that ran out of room."""
        if self._handed_over or not isinstance(event, Finished) or event.finish_reason != "length":
            return None
        sampling = self._request.sampling
        if len(event.token_ids) == sampling.max_tokens:
            return None
        self._handed_over = True
        if sampling.max_tokens is not None:
            sampling = replace(sampling, max_tokens=sampling.max_tokens - len(self._tokens))
        prompt = replace(self._sent, token_ids=(*self._sent.token_ids, *self._tokens), reply_tokens=len(self._tokens))
        parser = ReplyParser(self._codec, prompt.token_ids, sampling, prompt.tools, prompt.reply_tokens)
        self._owed = parser.text[self._shown :]
        return replace(self._request, prompt=prompt, sampling=sampling)

    def translate(self, event: Event) -> list[Event]:
        """What the reader gets for an event that has no sequel."""
        if self._handed_over:
            return [self._of_second_part(event)]
        if isinstance(event, Finished):
            return [*self._last, event]
        if isinstance(event, Generated):
            if event.stats.prompt_tokens + event.stats.completion_tokens >= self._limit:
                self._last.append(event)
                return []
            self._tokens += event.token_ids
            self._shown += len(event.text)
            if event.call is not None:
                self._previewed += len(event.call.arguments)
        self._first = event.stats
        return [event]

    def _of_second_part(self, event: Event) -> Event:
        """The text of `Finished` is already that of both parts."""
        stats = self._both(event.stats)
        if isinstance(event, Finished):
            return replace(event, stats=stats, token_ids=(*self._tokens, *event.token_ids))
        if not isinstance(event, Generated):
            return replace(event, stats=stats)
        text = self._owed + event.text
        self._owed = ""
        return replace(event, stats=stats, text=text, call=event.call and self._unsent(event.call))

    def _unsent(self, piece: CallPiece) -> CallPiece:
        repeated = min(self._previewed, len(piece.arguments))
        self._previewed -= repeated
        return CallPiece(piece.name, piece.arguments[repeated:])

    def _both(self, second: Stats) -> Stats:
        first = self._first
        prompt_tokens = len(self._sent.token_ids)
        return replace(
            second,
            prompt_tokens=prompt_tokens,
            cached_tokens=min(second.cached_tokens, prompt_tokens),
            completion_tokens=len(self._tokens) + second.completion_tokens,
            ttft_seconds=first.ttft_seconds or second.ttft_seconds,
            decode_seconds=first.decode_seconds + second.decode_seconds,
            passes=first.passes + second.passes,
            drafted=first.drafted + second.drafted,
            accepted=first.accepted + second.accepted,
            paged=first.paged or second.paged,
        )
