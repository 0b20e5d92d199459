"""A sequence's tokens as text, its counters, and the decision that it has ended."""

import time
from collections import abc
from concurrent.futures import Future
from dataclasses import replace

from laguna_core.engine.guide import Compiled
from laguna_core.engine.loops import LoopWatch
from laguna_core.engine.request import Request
from laguna_core.engine.rules import AnswerScores, Rules
from laguna_core.engine.sequence import Sequence
from laguna_core.events import Event, Finished, FinishReason, Generated, Stats
from laguna_core.runner.batch import Misses, Prefill, Score
from laguna_core.text.codec import Codec
from laguna_core.text.reply import ReplyParser
from laguna_kernels.layout import PAGE

NOT_FINITE = (
    "The model's logits are not finite, so there is no reply to give. The checkpoint may be damaged: "
    "run `laguna doctor`, or try --dtype float32."
)


class Output:
    def __init__(self, sequence: Sequence, request: Request, codec: Codec) -> None:
        prompt, sampling = request.prompt, request.sampling
        self.sequence = sequence
        self.reason: FinishReason | None = None
        self.error: str | None = None
        self._parser = ReplyParser(
            codec,
            prompt.token_ids,
            sampling,
            prompt.tools if request.tools is None else request.tools,
            prompt.reply_tokens,
        )
        self.rules = Rules(sequence, codec, self._parser.began_in_reasoning) if sampling.steered else None
        self._answer_scores = AnswerScores(codec)
        self._loops = LoopWatch() if sampling.stop_loops else None
        self._think_end = codec.think_end
        self._reported = sequence.prompt_length
        self._pieces: list[tuple[str, str]] = []
        self._prefill = Stats(prompt_tokens=sequence.prompt_length)
        self._passes = self._drafted = self._accepted = self._lookups = self._misses = 0
        self._paged = False
        self._submitted_at, self._first_token_at, self._last_token_at = time.perf_counter(), 0.0, 0.0

    @property
    def decoded(self) -> bool:
        return self._passes > 0

    def take(self, position: int, sample: int) -> int:
        """Gives the token at `position`: the sample, unless the token is known or the reasoning's budget is spent."""
        sequence, parser = self.sequence, self._parser
        if position < len(sequence.tokens):
            return sequence.tokens[position]
        if sample < 0:
            self.end("error", NOT_FINITE)
            return sample
        drawn = sample
        budget, spent = sequence.sampling.think_budget, sequence.reply_tokens + position - sequence.prompt_length
        if budget is not None and spent >= budget and parser.in_reasoning and self._think_end is not None:
            sample = self._think_end
        if self.rules and (error := self.rules.push(position, sample, sample == drawn)):
            self.end("error", error)
            return sample
        sequence.tokens.append(sample)
        self._pieces.append(parser.push(sample))
        if self.rules and self.rules.logprobs and parser.took_prose:
            self._answer_scores.add(self.rules.logprobs[-1])
        self._last_token_at = time.perf_counter()
        self._first_token_at = self._first_token_at or self._last_token_at
        if parser.stopped or (self.rules and self.rules.guide and self.rules.guide.complete):
            self.end("stop")
        elif len(sequence.tokens) >= sequence.final_length:
            self.end("length")
        elif self._loops is not None and self._loops.push(sample):
            self.end("loop")
        return sample

    def follow(self, compiled: Future[Compiled]) -> None:
        """Takes its constraint's compiled grammar."""
        if self.rules and (error := self.rules.follow(compiled)):
            self.end("error", error)

    def note(self, scores: abc.Sequence[Score], chunk: Prefill | None = None) -> None:
        """Takes the log-probabilities of the rows that `take` is about to get."""
        if self.rules:
            self.rules.note(scores, chunk)

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        """The first reason stands."""
        if self.reason is None:
            self.reason, self.error = reason, error

    def count_chunk(self, cached: int, tokens: int, seconds: float) -> None:
        so_far = self._prefill
        self._prefill = replace(
            so_far,
            cached_tokens=cached,
            prefilled_tokens=so_far.prefilled_tokens + tokens,
            prefill_seconds=so_far.prefill_seconds + seconds,
        )

    def count_pass(self, drafted: int, accepted: int, experts: Misses) -> None:
        self._lookups += experts.lookups
        self._misses += experts.misses
        self._passes += 1
        self._drafted += drafted
        self._accepted += accepted

    def stats(self) -> Stats:
        context, prefill = self.sequence.context, self._prefill
        self._paged |= prefill.prefilled_tokens > 0 and context.dropped > 0
        return Stats(
            prompt_tokens=prefill.prompt_tokens,
            cached_tokens=prefill.cached_tokens,
            prefilled_tokens=prefill.prefilled_tokens,
            completion_tokens=len(self.sequence.tokens) - prefill.prompt_tokens,
            prefill_seconds=prefill.prefill_seconds,
            decode_seconds=self._last_token_at - self._first_token_at,
            ttft_seconds=self._first_token_at and self._first_token_at - self._submitted_at,
            passes=self._passes,
            drafted=self._drafted,
            accepted=self._accepted,
            context_tokens=context.length,
            resident_tokens=context.length - context.dropped * PAGE,
            host_tokens=context.on_host * PAGE,
            paged=self._paged,
            expert_lookups=self._lookups,
            expert_misses=self._misses,
        )

    def report(self) -> list[Event]:
        """What has happened since the last report."""
        sequence, parser, stats = self.sequence, self._parser, self.stats()
        if self.reason is not None:
            self._pieces.append(parser.flush())
        logprobs = tuple(self.rules.logprobs[self._reported - sequence.prompt_length :]) if self.rules else ()
        tokens, self._reported = tuple(sequence.tokens[self._reported :]), len(sequence.tokens)
        text, reasoning = ("".join(piece[part] for piece in self._pieces) for part in (0, 1))
        self._pieces.clear()
        answer_logprobs = self._answer_scores.show(text)
        events: list[Event] = []
        if tokens or text or reasoning:
            events.append(
                Generated(
                    sequence.number, tokens, text, reasoning, stats, parser.call_piece(), logprobs, answer_logprobs
                )
            )
        if self.reason is not None:
            events.append(self._finished(self.reason, stats))
        return events

    def _finished(self, reason: FinishReason, stats: Stats) -> Finished:
        sequence, parser, rules = self.sequence, self._parser, self.rules
        parsed, unmet = rules.verdict(parser) if rules and reason == "stop" else (None, None)
        if reason == "stop":
            reason = "error" if unmet else "tool_calls" if parser.tool_calls else reason
        return Finished(
            sequence.number, tuple(sequence.tokens[sequence.prompt_length :]), parser.text, parser.reasoning,
            parser.tool_calls, reason, stats, self.error or unmet, parsed,
            tuple(rules.logprobs if rules else ()), tuple(rules.prompt_logprobs if rules else ()),
            tuple(self._answer_scores.shown),
        )  # fmt: skip
