"""Sampling under the host's rules, and log-probabilities.

A steered cycle is launched in two parts. The first drafts, shows the host the drafts, and verifies them. While it
verifies, the host works out a rule for each row. The second part then takes logits, applies the rules and samples.
It is a few launches that hide behind the verify pass, so it needs no graph, and its rules can have any size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from laguna_core.model.forward import Target
from laguna_core.platform.device import Timeline
from laguna_core.platform.pinned import host_bytes
from laguna_core.runner.batch import Rule, Score, Steer, Verified
from laguna_core.runner.buffers import Buffers
from laguna_core.settings import MAX_CONCURRENCY
from laguna_kernels.layout import FORBIDDEN, Rows

ROWS_AT_ONCE = 32  # of logits; with their temporaries they fit the least workspace
Scores = Callable[[], list[Score]]  # to be called once the device has got that far


@dataclass
class Halfway:
    """A steered cycle between its two parts."""

    buffers: Buffers
    turn: int
    drafted: Callable[[], tuple[Verified, ...]]
    verified: Callable[[], tuple[Verified, ...]] | None = None


class Steering:
    def __init__(self, target: Target, carry: Tensor) -> None:
        self._target = target
        self._ops = target.stack.ops
        self._carry = carry
        self._timeline = Timeline(self._ops.device)
        self._shown: dict[Buffers, Buffers] = {}
        self._hidden: dict[int, Tensor] = {}  # by rows; graphs keep no result in their own memory
        self._no_carry = carry.new_zeros(MAX_CONCURRENCY, 2)
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8).to(self._ops.device)
        self._halfway: Halfway | None = None

    def begin(
        self, buffers: Buffers, turn: int, sequences: int, run: Callable[[str, Callable[[], object]], object],
        draft: Callable[[], object], verify: Callable[[], Tensor],
    ) -> Callable[[], tuple[Verified, ...]]:  # fmt: skip
        """Launches the first part, as two pieces of work that `run` may keep as graphs."""
        assert self._halfway is None, "the cycle before has been drawn"
        ops, rows = self._ops, buffers.device.rows
        if buffers not in self._shown:
            self._shown[buffers] = Buffers(len(rows.control), rows.width, ops.device)
        if rows.total not in self._hidden:
            hidden = self._target.stack.shape.hidden
            self._hidden[rows.total] = torch.empty(rows.total, hidden, dtype=ops.dtype, device=ops.device)
        shown, shown_turn = self._shown[buffers], self._shown[buffers].write(())
        showing = replace(buffers.device, messages=shown.device.messages, turns=shown.device.turns)

        def draft_and_show() -> None:
            draft()
            ops.end_cycle(showing, self._no_carry)

        run("draft", draft_and_show)
        wait = self._timeline.mark()
        run("verify", lambda: self._hidden[rows.total].copy_(verify()))

        def drafted() -> tuple[Verified, ...]:
            wait()
            return shown.read(shown_turn, sequences)

        def verified() -> tuple[Verified, ...]:
            assert halfway.verified is not None, "the cycle has been drawn"
            return halfway.verified()

        self._halfway = halfway = Halfway(buffers, turn, drafted)
        return verified

    def drafted(self) -> list[tuple[int, ...]]:
        """Each block's anchor and drafts. It waits for the drafter, but not for the verify pass."""
        assert self._halfway is not None
        return [block.tokens for block in self._halfway.drafted()]

    def draw(self, steers: Sequence[Steer]) -> None:
        """Launches the second part."""
        assert self._halfway is not None
        halfway, self._halfway = self._halfway, None
        buffers, turn, cycle = halfway.buffers, halfway.turn, halfway.buffers.device
        hidden, width, scores = self._hidden[cycle.rows.total], cycle.rows.width, list[Scores]()
        for first in range(0, len(steers), step := max(ROWS_AT_ONCE // width, 1)):
            some = steers[first : first + step]
            rows = slice(first * width, (first + len(some)) * width)
            control = cycle.rows.control[first : first + len(some)]
            scores += self.sample(hidden[rows], Rows(control, width), some, cycle.samples[rows])
        self._ops.end_cycle(cycle, self._carry)
        buffers.waits.append(wait := self._timeline.mark())

        def verified() -> tuple[Verified, ...]:
            wait()
            blocks = zip(buffers.read(turn, len(scores)), scores, strict=True)
            return tuple(replace(block, scores=tuple(each())) for block, each in blocks)

        halfway.verified = verified

    def chunk(self, hidden: Tensor, last: Rows, steer: Steer, out: Tensor) -> Scores:
        """Scores the tokens that follow a chunk's rows, and then the token that its `last` row draws."""
        parts: list[Scores] = []
        for first in range(0, len(steer.following), ROWS_AT_ONCE):
            tokens = self._upload(np.array(steer.following[first : first + ROWS_AT_ONCE], np.int32))
            logits = self._target.logits(hidden[first : first + len(tokens)])
            parts.append(_score(logits, tokens, steer.prompt_top, 0))
        parts += self.sample(hidden[-1:], last, (steer,), out)
        wait = self._timeline.mark()

        def scores() -> list[Score]:
            if steer.following or steer.top is not None:
                wait()
            return [score for part in parts for score in part()]

        return scores

    def sample(self, hidden: Tensor, rows: Rows, steers: Sequence[Steer], out: Tensor) -> list[Scores]:
        """Draws each row's token. Log-probabilities are the model's own, before any rule or temperature."""
        raw = self._target.logits(hidden)
        tops = [steer.top for steer in steers if steer.top is not None]
        rules = [rule for steer in steers for rule in (*steer.rules, *[Rule()] * (rows.width - len(steer.rules)))]
        self._ops.sample(self._apply(raw.clone() if tops else raw, rules), rows, out)
        if not tops:
            return [list] * len(steers)
        scores = _score(raw, out, max(tops), max(steer.also for steer in steers))
        return [
            list if steer.top is None else partial(scores, index * rows.width, len(steer.rules), steer.top)
            for index, steer in enumerate(steers)
        ]

    def _apply(self, logits: Tensor, rules: Sequence[Rule]) -> Tensor:
        """Each logit depends on itself and its row's rule alone, so no bit depends on the other rows."""
        vocab = logits.shape[1]
        if any(rule.seen for rule in rules):
            penalties = self._upload(np.array([[rule.repetition] for rule in rules], np.float32))
            factors = penalties.expand_as(logits).masked_fill(self._clear([rule.seen for rule in rules], 0, vocab), 1)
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


def _score(logits: Tensor, tokens: Tensor, top: int, also: int) -> Callable[..., list[Score]]:
    """Gives a function from a first row, a count and a number of alternatives to those rows' scores."""
    logprobs = logits.log_softmax(1)
    drawn = tokens.long().clamp(min=0)[:, None]
    best = logits.topk(top).indices if top else drawn[:, :0]
    ids = torch.cat([drawn, torch.full_like(drawn, also), best], 1)
    ids, values = (each.to("cpu", non_blocking=True) for each in (ids, logprobs.gather(1, ids)))

    def scores(first: int = 0, count: int = len(ids), top: int = top) -> list[Score]:
        rows = zip(ids[first : first + count].tolist(), values[first : first + count].tolist(), strict=True)
        return [
            Score(row[0], row[1], tuple(sorted(zip(tokens[2:], row[2:], strict=True), key=_likeliest_first)[:top]))
            for tokens, row in rows
        ]

    return scores


def _likeliest_first(pair: tuple[int, float]) -> tuple[float, int]:
    return -pair[1], pair[0]
