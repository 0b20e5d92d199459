"""Runs the model on the device: a prefill chunk, or one draft, verify and sample cycle for several sequences."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from laguna_core.kv.storage import Storage
from laguna_core.model.forward import LayerHook, Target
from laguna_core.platform.graphs import Graphs
from laguna_core.runner.batch import Block, Mailbox, Verdict
from laguna_core.settings import MAX_CONCURRENCY
from laguna_core.speculate.dflash import DFlash
from laguna_kernels.layout import COUNT, PAGE, START, Chunk, CycleBuffers, Rows


@dataclass(frozen=True)
class Ticket:
    """A cycle that has been launched."""

    mailbox: Mailbox
    turn: int
    sequences: int
    done: torch.Event | None


class Runner:
    def __init__(self, target: Target, dflash: DFlash | None, storage: Storage, graphs: Graphs | None) -> None:
        self.target = target
        self.dflash = dflash
        self.storage = storage
        self.graphs = graphs
        self.ops = storage.ops
        self._stream = None if self.ops.device.type == "cpu" else torch.accelerator.current_stream(self.ops.device)
        self._mailboxes: dict[tuple[int, int], Mailbox] = {}
        self._recent: dict[tuple[int, int], deque[torch.Event | None]] = {}
        self._carry = torch.zeros(MAX_CONCURRENCY, 2, dtype=torch.int32, device=self.ops.device)
        self._last_chunk: torch.Event | None = None

    def padded(self, size: int) -> int:
        """Graphs exist for powers of two, in sequences and in width."""
        return size if self.graphs is None else 1 << (size - 1).bit_length()

    def cycle(self, blocks: Sequence[Block], drafting: bool) -> list[Verdict]:
        return self.finish(self.start(blocks, drafting))

    def start(self, blocks: Sequence[Block], drafting: bool, feeding: bool = True, probing: bool = False) -> Ticket:
        """Launches a cycle. It writes the blocks' KV, and with `feeding` the drafter's.

        With `probing` only the full-attention layers' queries are wanted: it ends at the last such layer.
        """
        key = (self.padded(len(blocks)), self.padded(max(block.count for block in blocks)))
        if key not in self._mailboxes:
            self._mailboxes[key] = Mailbox(*key, self.ops.device)
        mailbox = self._mailboxes[key]
        recent = self._recent.setdefault(key, deque([None, None], maxlen=2))
        _await(recent[0])  # the cycle that last used this note
        turn = mailbox.write(blocks)
        work = partial(self.run_cycle, mailbox.board, drafting, feeding, probing)
        if self.graphs is None:
            work()
        else:
            self.graphs.run((key, drafting, feeding, probing), work)
        recent.append(self._now())
        return Ticket(mailbox, turn, len(blocks), recent[1])

    def finish(self, ticket: Ticket) -> list[Verdict]:
        """The one host sync of a decode step. Nothing is committed."""
        _await(ticket.done)
        return ticket.mailbox.read(ticket.turn, ticket.sequences)

    def run_cycle(self, board: CycleBuffers, drafting: bool, feeding: bool = True, probing: bool = False) -> None:
        ops, rows = self.ops, board.rows
        ops.begin_cycle(board, self._carry, self.dflash.shape.mask_token if self.dflash else 0)
        if drafting:
            assert self.dflash is not None
            ops.propose(
                self.dflash.logits(self.target, board.masked, rows, self.storage.drafter_rings), rows, board.tokens
            )
        if probing:
            caches = self.storage.caches[: self.storage.layout.full_layers[-1] + 1]
            self.target.stack.forward(self.target.embed(board.tokens), rows, caches)
        else:
            ops.sample(self.target.logits(self._forward(board.tokens, rows, feeding)), rows, board.samples)
        ops.end_cycle(board, self._carry)

    def prefill(self, block: Block, on_queries: LayerHook | None = None) -> tuple[Tensor, Tensor]:
        """Launches a chunk and commits nothing. Gives its hidden states and the token after it, on the device.

        It waits only for the chunk before this one, so the host prepares the next while this one runs.
        """
        context, integers = block.context, self.storage.integers
        assert context.slot is not None
        control = integers(memoryview(block.control()).cast("i").tolist())[None]
        rows, sample = Rows(control, block.count, Chunk(context.slot, context.length, context.shift)), integers([0])
        hidden = self._forward(integers(block.tokens), rows, True, on_queries)
        self.ops.sample(self.target.logits(hidden[-1:]), _last(rows, 1), sample)
        before, self._last_chunk = self._last_chunk, self._now()
        _await(before)
        return hidden, sample

    def wait(self) -> None:
        _await(self._now())

    def _now(self) -> torch.Event | None:
        """Passes when all that has been launched so far is done."""
        if self.ops.device.type == "cpu":
            return None
        event = torch.Event(self.ops.device)
        event.record(self._stream)
        return event

    def _forward(self, tokens: Tensor, rows: Rows, feeding: bool, on_queries: LayerHook | None = None) -> Tensor:
        residual, stack, rings = self.target.embed(tokens), self.target.stack, self.storage.drafter_rings
        if self.dflash is None or not feeding:
            return stack.forward(residual, rows, self.storage.caches, on_queries)
        # The drafter's rings keep only the end of a chunk.
        tapped = _last(rows, max(ring.records.shape[1] for ring in rings) * PAGE) if rows.prefill else rows
        taps, on_output = self.dflash.tap(tapped.total)
        hidden = stack.forward(residual, rows, self.storage.caches, on_queries, on_output)
        self.dflash.extend(taps, tapped, rings)
        return hidden


def _await(event: torch.Event | None) -> None:
    if event is not None:
        event.synchronize()


def _last(rows: Rows, count: int) -> Rows:
    """The last rows of a chunk."""
    assert rows.chunk is not None
    skipped = max(rows.width - count, 0)
    control = rows.control.clone()
    control[:, START] += skipped
    control[:, COUNT] -= skipped
    return Rows(control, rows.width - skipped, replace(rows.chunk, start=rows.chunk.start + skipped))
