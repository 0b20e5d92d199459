"""What one request asks of its draws beyond temperature: a grammar, a bias, penalties and log-probabilities."""

import json
from collections import abc, deque
from concurrent.futures import Future
from typing import Any

from laguna_core.engine.choices import only
from laguna_core.engine.guide import Compiled, Guide
from laguna_core.engine.penalties import Penalties
from laguna_core.engine.sequence import Sequence
from laguna_core.events import Logprob, ToolCall
from laguna_core.runner.batch import Prefill, Rule, Score, Steer
from laguna_core.speculate.ngram import Proposer
from laguna_core.text.codec import Codec
from laguna_core.text.reply import ReplyParser

LEAST_FORCED = 3  # forced tokens that are worth more than DFlash's block
FORCING_FOR = 16  # positions after such a run in which another is expected


class ForcedDrafts:
    """Proposes the tokens that a grammar forces, which are sure to be accepted, and otherwise asks `other`."""

    def __init__(self, other: Proposer, beside_dflash: bool) -> None:
        self.guide: Guide | None = None
        self._other = other
        self._least = LEAST_FORCED if beside_dflash else 1
        self._last_run = -FORCING_FOR

    def expected(self, length: int) -> bool:
        """Whether it is worth waiting for the latest tokens before the next cycle is planned."""
        return length < self._last_run + FORCING_FOR

    def propose(self, tokens: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        forced, guessed = self.guide.forced() if self.guide else [], list(self._other.propose(tokens, count))
        if len(forced) >= LEAST_FORCED:
            self._last_run = len(tokens) + len(forced)
        if guessed and guessed[: len(forced)] == forced[: len(guessed)]:
            return guessed + forced[len(guessed) :]
        return forced if len(forced) >= self._least else ()


class AnswerScores:
    """The log-probabilities that spell the answer's text: none for reasoning, calls, a stop string or the end token."""

    def __init__(self, codec: Codec) -> None:
        self.shown: list[Logprob] = []
        self._token_bytes = codec.token_bytes
        self._held: deque[Logprob] = deque()  # their text may still turn out to be a stop string
        self._unscored = 0  # bytes of the text so far that `shown` does not cover

    def add(self, logprob: Logprob) -> None:
        self._held.append(logprob)

    def show(self, text: str) -> tuple[Logprob, ...]:
        """Takes the next piece of the answer, and gives the scores of the tokens that begin in it."""
        known = len(self.shown)
        self._unscored += len(text.encode())
        while self._held and self._unscored > 0:
            logprob = self._held.popleft()
            self._unscored -= len(self._token_bytes(logprob.token))
            self.shown.append(logprob)
        return tuple(self.shown[known:])


class Rules:
    def __init__(self, sequence: Sequence, codec: Codec, reasoning: bool) -> None:
        """`reasoning` is whether the reply is in its reasoning where it starts, before any `reply_tokens`."""
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.guide: Guide | None = None
        self._sequence = sequence
        self._codec = codec
        self._vocab = vocab = codec.vocab_size
        self._reasoning = reasoning
        self._begun = sequence.tokens[sequence.prompt_length - sequence.reply_tokens :]
        self._penalties = Penalties(sequence.sampling, sequence.prompt, vocab)
        for token in self._begun:
            self._penalties.count(token)
        self._ruled = range(0)  # the positions of the latest rules
        self._scores: abc.Sequence[Score] = ()

    def follow(self, compiled: Future[Compiled]) -> str | None:
        """Takes the compiled grammar. Gives the error, if it cannot be used."""
        if compiled.exception() is not None:  # even a panic in llguidance is this request's alone
            return _cannot_enforce(compiled.exception())
        self.guide = guide = Guide(compiled.result(), self._codec, self._reasoning)
        if isinstance(self._sequence.proposer, ForcedDrafts):
            self._sequence.proposer.guide = guide
        if not all(map(guide.push, self._begun)):
            return "The reply so far does not fit the constraint, so it cannot be continued. Ask again."
        return None

    def steer(self, position: int, drafts: abc.Sequence[int]) -> Steer:
        """For a block whose first row draws the token at `position`. Tokens that are known are drawn again."""
        known = self._sequence.tokens[position : position + len(drafts) + 1]
        rules = [Rule(only([token], self._vocab)) for token in known]
        if len(known) <= len(drafts):
            drafts = drafts[len(known) :]
            masks = self.guide.masks(drafts) if self.guide else [b""] * (len(drafts) + 1)
            rules += self._penalties.rules(drafts, masks)
        self._ruled = range(position, position + len(rules))
        return Steer(tuple(rules), self._sequence.sampling.logprobs, self._codec.think_end or 0)

    def steer_chunk(self, chunk: Prefill) -> Steer:
        sequence, start, top = self._sequence, chunk.block.view.length, self._sequence.sampling.prompt_logprobs
        end = start + chunk.block.count
        steer = self.steer(end, ()) if chunk.last else Steer()
        if top is None:
            return steer
        del self.prompt_logprobs[start:]  # after a preemption, the prompt is read again
        following = tuple(sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)])
        return Steer(steer.rules, steer.top, steer.also, following, top)

    def note(self, scores: abc.Sequence[Score], chunk: Prefill | None = None) -> None:
        """Takes the scores that the latest rules asked for."""
        following = chunk.steer.following if chunk and chunk.steer else ()
        pairs = zip(following, scores, strict=False)
        self.prompt_logprobs += [Logprob(token, score.drawn, score.top) for token, score in pairs]
        self._scores = scores[len(following) :]

    def push(self, position: int, token: int, drawn: bool) -> str | None:
        """Takes the reply's next token: the one drawn, or the end of the reasoning. Gives the error, if any."""
        if position not in self._ruled or (self.guide and not self.guide.push(token)):
            assert self.guide is not None
            return _cannot_enforce(self.guide.error)
        self._penalties.count(token)
        if self._scores:
            score = self._scores[position - self._ruled.start]
            self.logprobs.append(Logprob(token, score.drawn if drawn else score.also, score.top))
        return None

    def verdict(self, parser: ReplyParser) -> tuple[Any, str | None]:
        """For a reply that has stopped: its value, or why it does not meet its constraint."""
        constraint = self._sequence.sampling.constraint
        if constraint is None or self.guide is None:
            return None, None
        if constraint.answer != "free" and (parser.cut or not self.guide.satisfied):
            return None, "A stop string ended the reply before its constraint was met. Remove the stop strings."
        if parser.tool_calls or constraint.answer == "free":
            return None, _fault_of_calls(parser.tool_calls, dict(constraint.call_schemas))
        if constraint.answer == "calls":
            return None, "The tool call spells the call format's own tags in a value, so it cannot be read. Ask again."
        if constraint.answer == "text":
            return parser.text, None
        try:
            value = json.loads(parser.text)
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            return None, f"The answer is JSON that Python cannot hold ({error}). Bound its numbers and its depth."
        fault = _fault("The answer", value, constraint.schema)
        return (None, fault) if fault else (value, None)


def _cannot_enforce(cause: object) -> str:
    return f"The constraint cannot be enforced: {cause}. Simplify it."


def _fault_of_calls(calls: abc.Sequence[ToolCall], schemas: abc.Mapping[str, str]) -> str | None:
    for call in calls:
        fault = _fault(f"The call of {call.name!r:.60}", call.arguments, schemas.get(call.name))
        if fault:
            return fault
    return None


def _fault(what: str, value: object, schema: str | None) -> str | None:
    if schema is None:
        return None
    from laguna_core.text.validation import violation  # jsonschema is slow to import, and few requests need it

    cause = violation(schema, value)
    if cause is None:
        return None
    return (
        f"{what} does not fit its schema: {cause}. "
        "That rule can only be checked once the model has finished, so state it in the prompt and ask again."
    )
