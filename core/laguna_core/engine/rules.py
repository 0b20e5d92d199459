"""What one request asks of its draws beyond temperature: a grammar, a bias, penalties and log-probabilities."""

import json
from collections import abc
from typing import Any

from laguna_core.engine.choices import only
from laguna_core.engine.guide import Guide, Matcher
from laguna_core.engine.penalties import Penalties
from laguna_core.engine.sequence import Sequence
from laguna_core.events import Logprob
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

    def follow(self, matcher: Matcher) -> str | None:
        """Takes the compiled grammar. Gives the error, if it cannot be used."""
        self.guide = guide = Guide(matcher, self._codec, self._vocab, self._reasoning)
        if isinstance(self._sequence.proposer, ForcedDrafts):
            self._sequence.proposer.guide = guide
        if guide.error is not None:
            return self._given_up()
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
            return self._given_up()
        self._penalties.count(token)
        if self._scores:
            score = self._scores[position - self._ruled.start]
            self.logprobs.append(Logprob(token, score.drawn if drawn else score.also, score.top))
        return None

    def verdict(self, parser: ReplyParser) -> tuple[Any, str | None]:
        """For a reply that has stopped: its value, or why it does not meet its constraint."""
        constraint = self._sequence.sampling.constraint
        if constraint is None or self.guide is None or constraint.answer == "free":
            return None, None
        if not self.guide.satisfied or parser.cut:
            return None, "A stop string ended the reply before its constraint was met. Remove the stop strings."
        if parser.tool_calls:
            return None, None
        if constraint.answer == "calls":
            return None, "The tool call spells the call format's own tags in a value, so it cannot be read. Ask again."
        if constraint.answer == "text":
            return parser.text, None
        try:
            value = json.loads(parser.text)
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            return None, f"The answer is JSON that Python cannot hold ({error}). Bound its numbers and its depth."
        return value, None

    def _given_up(self) -> str:
        assert self.guide is not None
        return f"The constraint cannot be enforced: {self.guide.error}. Simplify it."
