"""A request, and its state while it runs."""

import secrets
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from laguna_core.engine.loops import LoopWatch
from laguna_core.events import Finished, FinishReason, Generated, Stats
from laguna_core.kv.context import Context
from laguna_core.settings import Sampling
from laguna_core.speculate.ngram import Proposer
from laguna_core.text.codec import Codec, Prompt
from laguna_core.text.reply import ReplyParser
from laguna_kernels.layout import PAGE


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling = Sampling()
    tools: Sequence[dict[str, Any]] | None = None  # None takes the prompt's
    context: Context | None = None  # from `Engine.open_context`; keeps the KV for the next request
    proposer: Proposer | None = None  # its drafts replace the drafter's


class Job:
    """`tokens` is the prompt and the reply so far. While decoding, the context holds all of them but the last."""

    def __init__(self, number: int, request: Request, codec: Codec, max_context: int) -> None:
        sampling = request.sampling
        self.number = number
        self.request = request
        self.sampling = sampling if sampling.seed is not None else replace(sampling, seed=secrets.randbits(64))
        self.context = request.context or Context()
        self.proposer = request.proposer
        self.tokens = list(request.prompt.token_ids)
        self.prompt_length = len(self.tokens)
        self.final_length = min(self.prompt_length + (sampling.max_tokens or max_context), max_context)
        self.reason: FinishReason | None = None
        self.paged = False
        self.share_at = 0  # where the prefill pauses to offer its prefix to other requests
        self.cached = self.prefilled = self.passes = self.drafted = self.accepted = 0
        self.admitted_at = self.first_token_at = self.last_token_at = self.prefill_seconds = 0.0
        tools = request.prompt.tools if request.tools is None else request.tools
        self._parser = ReplyParser(codec, request.prompt.token_ids, sampling, tools, request.prompt.reply_tokens)
        self._loops = LoopWatch() if sampling.stop_loops else None
        self._think_end = codec.think_end
        self._reported = self.prompt_length
        self._pieces: list[tuple[str, str]] = []
        self._replay: deque[int] = deque()  # tokens of the reply that must be computed again

    @property
    def generated(self) -> int:
        return len(self.tokens) + len(self._replay) - self.prompt_length

    def restart(self) -> None:
        """Goes back to the prompt. The reply so far is decoded again, bit for bit, and is not reported again."""
        self._replay.extendleft(reversed(self.tokens[self.prompt_length :]))
        del self.tokens[self.prompt_length :]

    def take(self, sample: int) -> int:
        """Adds the next token, which is the sample unless the reasoning has used up its budget."""
        if self._replay:
            self.tokens.append(self._replay.popleft())
            return self.tokens[-1]
        budget, parser = self.sampling.think_budget, self._parser
        spent = self.request.prompt.reply_tokens + self.generated
        if budget is not None and spent >= budget and parser.in_reasoning and self._think_end is not None:
            sample = self._think_end
        self.tokens.append(sample)
        self._pieces.append(parser.push(sample))
        self.last_token_at = time.perf_counter()
        self.first_token_at = self.first_token_at or self.last_token_at
        if parser.stopped:
            self.reason = "stop"
        elif len(self.tokens) >= self.final_length:
            self.reason = "length"
        elif self._loops is not None and self._loops.push(sample):
            self.reason = "loop"
        return sample

    def stats(self) -> Stats:
        context = self.context
        self.paged |= self.admitted_at > 0 and context.dropped > 0
        return Stats(
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached,
            prefilled_tokens=self.prefilled,
            completion_tokens=self.generated,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.last_token_at - self.first_token_at,
            ttft_seconds=self.first_token_at and self.first_token_at - self.admitted_at,
            passes=self.passes,
            drafted=self.drafted,
            accepted=self.accepted,
            context_tokens=context.length,
            resident_tokens=context.length - context.shift,
            host_tokens=context.archived * PAGE,
            paged=self.paged,
        )

    def report(self) -> list[Generated | Finished]:
        """What has happened since the last report."""
        parser, stats = self._parser, self.stats()
        if self.reason is not None:
            self._pieces.append(parser.flush())
        tokens, self._reported = tuple(self.tokens[self._reported :]), max(len(self.tokens), self._reported)
        text, reasoning = ("".join(piece[part] for piece in self._pieces) for part in (0, 1))
        self._pieces.clear()
        events: list[Generated | Finished] = []
        if tokens or text or reasoning:
            events.append(Generated(self.number, tokens, text, reasoning, stats))
        if self.reason is not None:
            reason: FinishReason = "tool_calls" if self.reason == "stop" and parser.tool_calls else self.reason
            reply = (*self.tokens[self.prompt_length :], *self._replay)
            events.append(Finished(self.number, reply, parser.text, parser.reasoning, parser.tool_calls, reason, stats))
        return events
