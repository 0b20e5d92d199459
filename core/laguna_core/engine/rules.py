"""What one request asks of its draws beyond temperature: a grammar, a bias, penalties and log-probabilities."""

from collections import abc
from concurrent.futures import Future
from dataclasses import replace

from laguna_core.engine.choices import only
from laguna_core.engine.guide import Compiled, Guide
from laguna_core.engine.penalties import Penalties
from laguna_core.engine.sequence import Sequence
from laguna_core.events import Logprob
from laguna_core.runner.batch import Prefill, Rule, Score, Steer
from laguna_core.speculate.ngram import Proposer
from laguna_core.text.codec import Codec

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
        forced = self.guide.forced() if self.guide else []
        guessed = list(self._other.propose(tokens, count))
        if len(forced) >= LEAST_FORCED:
            self._last_run = len(tokens) + len(forced)
        they_agree = guessed[: len(forced)] == forced[: len(guessed)]
        if guessed and they_agree:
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
        self._reasoning = reasoning
        self._begun = sequence.tokens[sequence.prompt_length - sequence.reply_tokens :]
        self._penalties = Penalties(sequence.sampling, sequence.prompt, codec.vocab_size)
        for token in self._begun:
            self._penalties.count(token)
        self._ruled = range(0)  # the positions of the latest rules
        self._scores: abc.Sequence[Score] = ()

    def follow(self, compiled: Future[Compiled]) -> str | None:
        """Takes the compiled grammar. Gives the error, if it cannot be used."""
        if compiled.exception() is not None:  # even a panic in llguidance is this request's alone
            return _cannot_enforce(compiled.exception())
        self.guide = Guide(compiled.result(), self._codec, self._reasoning)
        if isinstance(self._sequence.proposer, ForcedDrafts):
            self._sequence.proposer.guide = self.guide
        if not all(map(self.guide.push, self._begun)):
            return "The reply so far does not fit the constraint, so it cannot be continued. Ask again."
        return None

    def steer(self, position: int, drafts: abc.Sequence[int]) -> Steer:
        """For a block whose first row draws the token at `position`. Tokens that are known are drawn again."""
        known = self._sequence.tokens[position : position + len(drafts) + 1]
        rules = [Rule(only([token], self._codec.vocab_size)) for token in known]
        if len(known) <= len(drafts):
            rules += self._rules_for_new_tokens(drafts[len(known) :])
        self._ruled = range(position, position + len(rules))
        return Steer(rules=tuple(rules), top=self._sequence.sampling.logprobs, also=self._codec.think_end or 0)

    def _rules_for_new_tokens(self, drafts: abc.Sequence[int]) -> list[Rule]:
        if self.guide is None:
            no_masks = [b""] * (len(drafts) + 1)
            return self._penalties.rules(drafts, no_masks)
        return self._penalties.rules(drafts, self.guide.masks(drafts))

    def steer_chunk(self, chunk: Prefill) -> Steer:
        sequence = self._sequence
        start = chunk.block.view.length
        end = start + chunk.block.count
        steer = self.steer(end, drafts=()) if chunk.last else Steer()
        alternatives = sequence.sampling.prompt_logprobs
        if alternatives is None:
            return steer
        del self.prompt_logprobs[start:]  # after a preemption, the prompt is read again
        scored_end = min(end + 1, sequence.prompt_length)
        following = tuple(sequence.tokens[start + 1 : scored_end])
        return replace(steer, following=following, prompt_top=alternatives)

    def note(self, scores: abc.Sequence[Score], chunk: Prefill | None = None) -> None:
        """Takes the scores that the latest rules asked for."""
        following = chunk.steer.following if chunk and chunk.steer else ()
        for token, score in zip(following, scores, strict=False):
            self.prompt_logprobs.append(Logprob(token, score.drawn, score.top))
        self._scores = scores[len(following) :]

    def push(self, position: int, token: int, drawn: bool) -> str | None:
        """Takes the reply's next token: the one drawn, or the end of the reasoning. Gives the error, if any."""
        if self.guide is not None:
            had_mask = position in self._ruled
            if not had_mask or not self.guide.push(token):
                return _cannot_enforce(self.guide.error)
        self._penalties.count(token)
        if self._scores:
            score = self._scores[position - self._ruled.start]
            logprob = score.drawn if drawn else score.also
            self.logprobs.append(Logprob(token, logprob, score.top))
        return None


def _cannot_enforce(cause: object) -> str:
    return f"The constraint cannot be enforced: {cause}. Simplify it."
