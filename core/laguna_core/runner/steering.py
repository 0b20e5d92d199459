"""Sampling under the host's rules, and log-probabilities.

A steered cycle is launched in two parts. The first drafts, shows the host the drafts, and verifies them. While it
verifies, the host works out a rule for each row. The second part then takes logits, applies the rules and samples.
It is a few launches that hide behind the verify pass, so it needs no graph, and its rules can have any size.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from laguna_core.model.forward import Target
from laguna_core.platform.device import Timeline
from laguna_core.platform.pinned import host_bytes
from laguna_core.runner.batch import Rule, Score, Steer
from laguna_core.runner.buffers import Buffers
from laguna_core.runner.cycle import Cycle, Message, Scores
from laguna_core.settings import MAX_CONCURRENCY
from laguna_kernels.layout import FORBIDDEN, Rows

ROWS_AT_ONCE = 32  # of logits; with their temporaries they fit the least workspace
Work = Callable[[], object]


def _no_scores() -> list[Score]:
    return []


class Sampler:
    """A cycle must be drawn before the next one begins, since they share the buffers for hidden states."""

    def __init__(self, target: Target, carry: Tensor, timeline: Timeline) -> None:
        self._target = target
        self._ops = target.stack.ops
        self._carry = carry
        self.timeline = timeline
        self._shown: dict[Buffers, Buffers] = {}  # where the cycles of each size show their drafts
        self._hidden: dict[int, Tensor] = {}  # by rows; graphs keep no result in their own memory
        self._no_carry = carry.new_zeros(MAX_CONCURRENCY, 2)
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8).to(self._ops.device)

    def pieces(self, buffers: Buffers, draft: Work, verify: Callable[[], Tensor]) -> dict[str, Work]:
        """The first part, as two pieces of work that can be kept as graphs. Launches nothing."""
        ops = self._ops
        rows = buffers.device.rows
        if buffers not in self._shown:
            self._shown[buffers] = Buffers(len(rows.control), rows.width, ops.device)
        if rows.total not in self._hidden:
            width = self._target.stack.shape.hidden
            self._hidden[rows.total] = torch.empty(rows.total, width, dtype=ops.dtype, device=ops.device)
        shown = self._shown[buffers]
        showing = replace(buffers.device, messages=shown.device.messages, turns=shown.device.turns)

        def draft_and_show() -> None:
            draft()
            ops.end_cycle(showing, self._no_carry)

        return {"draft": draft_and_show, "verify": lambda: self._hidden[rows.total].copy_(verify())}

    def begin(self, cycle: Cycle, run: Callable[[str, Work], None], pieces: dict[str, Work]) -> None:
        """Launches the first part."""
        shown = self._shown[cycle.buffers]
        turn = shown.write(())
        run("draft", pieces["draft"])
        cycle.shown = Message(shown, turn, self.timeline.mark())
        run("verify", pieces["verify"])

    def draw(self, cycle: Cycle, steers: Sequence[Steer]) -> None:
        """Launches the second part."""
        buffers = cycle.buffers.device
        hidden = self._hidden[buffers.rows.total]
        width = buffers.rows.width
        blocks_at_once = max(ROWS_AT_ONCE // width, 1)
        for first in range(0, len(steers), blocks_at_once):
            some = steers[first : first + blocks_at_once]
            control = buffers.rows.control[first : first + len(some)]
            rows = slice(first * width, (first + len(some)) * width)
            cycle.scores += self.sample(hidden[rows], Rows(control, width), some, buffers.samples[rows])
        self._ops.end_cycle(buffers, self._carry)
        cycle.end(self.timeline.mark())

    def chunk(self, hidden: Tensor, last: Rows, steer: Steer, out: Tensor) -> Scores:
        """Scores the tokens that follow a chunk's rows, and then the token that its `last` row draws."""
        parts: list[Scores] = []
        for first in range(0, len(steer.following), ROWS_AT_ONCE):
            tokens = self._upload(np.array(steer.following[first : first + ROWS_AT_ONCE], np.int32))
            logits = self._target.logits(hidden[first : first + len(tokens)])
            table = _ScoreTable(logits, tokens, steer.prompt_top, also=0)
            parts.append(partial(table.read, 0, len(tokens), steer.prompt_top))
        parts += self.sample(hidden[-1:], last, (steer,), out)
        wait = self.timeline.mark()

        def scores() -> list[Score]:
            if steer.following or steer.top is not None:
                wait()
            return [score for part in parts for score in part()]

        return scores

    def sample(self, hidden: Tensor, rows: Rows, steers: Sequence[Steer], out: Tensor) -> list[Scores]:
        """Draws each row's token. Log-probabilities are the model's own, before any rule or temperature."""
        raw = self._target.logits(hidden)
        tops = [steer.top for steer in steers if steer.top is not None]
        rules: list[Rule] = []
        for steer in steers:
            rules += steer.rules
            rules += [Rule()] * (rows.width - len(steer.rules))
        self._ops.sample(self._apply(raw.clone() if tops else raw, rules), rows, out)
        if not tops:
            return [_no_scores] * len(steers)
        table = _ScoreTable(raw, out, max(tops), max(steer.also for steer in steers))
        return [
            _no_scores if steer.top is None else partial(table.read, index * rows.width, len(steer.rules), steer.top)
            for index, steer in enumerate(steers)
        ]

    def _apply(self, logits: Tensor, rules: Sequence[Rule]) -> Tensor:
        """Each logit depends on itself and its row's rule alone, so no bit depends on the other rows."""
        vocab = logits.shape[1]
        if any(rule.seen for rule in rules):
            penalties = self._upload(np.array([[rule.repetition] for rule in rules], np.float32))
            unseen = self._clear([rule.seen for rule in rules], 0, vocab)
            factors = penalties.expand_as(logits).masked_fill(unseen, 1)
            torch.where(logits > 0, logits / factors, logits * factors, out=logits)
        if any(rule.tokens for rule in rules):
            tokens = [np.frombuffer(rule.tokens, np.int32) + row * vocab for row, rule in enumerate(rules)]
            places = self._upload(np.concatenate(tokens, dtype=np.int64))
            added = self._upload(np.frombuffer(b"".join(rule.added for rule in rules), np.float32))
            logits.put_(places, logits.take(places) + added)
        if any(rule.allowed for rule in rules):
            logits.masked_fill_(self._clear([rule.allowed for rule in rules], 0xFF, vocab), FORBIDDEN)
        return logits

    def _clear(self, masks: Sequence[bytes], absent: int, vocab: int) -> Tensor:
        """bool [rows, vocab]: the bits that are not set. An empty mask is all bytes of `absent`."""
        filler = bytes([absent]) * max(map(len, masks))
        packed = np.frombuffer(b"".join(mask or filler for mask in masks), np.uint8).reshape(len(masks), -1, 1)
        return (self._upload(packed) & self._bits).flatten(1)[:, :vocab] == 0

    def _upload(self, values: np.ndarray) -> Tensor:
        """Through pinned memory, or the copy would wait for the verify pass."""
        dtype = getattr(torch, values.dtype.name)
        staged = host_bytes(values.nbytes, self._ops.device).view(dtype).view(values.shape)
        staged.numpy()[...] = values
        return staged.to(self._ops.device, non_blocking=True)


class _ScoreTable:
    """Log-probabilities on their way to the host: for each row, of its token, of `also`, and of the `top` likeliest."""

    def __init__(self, logits: Tensor, tokens: Tensor, top: int, also: int) -> None:
        logprobs = logits.log_softmax(1)
        drawn = tokens.long().clamp(min=0)[:, None]
        best = logits.topk(top).indices if top else drawn[:, :0]
        ids = torch.cat([drawn, torch.full_like(drawn, also), best], 1)
        self._ids = ids.to("cpu", non_blocking=True)
        self._values = logprobs.gather(1, ids).to("cpu", non_blocking=True)

    def read(self, first: int, count: int, top: int) -> list[Score]:
        """The device must have got that far."""
        rows = slice(first, first + count)
        scores = []
        for ids, values in zip(self._ids[rows].tolist(), self._values[rows].tolist(), strict=True):
            best = sorted(zip(ids[2:], values[2:], strict=True), key=_likeliest_first)
            scores.append(Score(drawn=values[0], also=values[1], top=tuple(best[:top])))
        return scores


def _likeliest_first(pair: tuple[int, float]) -> tuple[float, int]:
    token, logprob = pair
    return -logprob, token
