"""Runs the model on the device: a prefill chunk, or one draft, verify and sample cycle for several sequences."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from laguna_core.graphs import Graphs
from laguna_core.kv.context import Context
from laguna_core.kv.store import Store
from laguna_core.model.forward import LayerHook, Target
from laguna_core.settings import Sampling
from laguna_core.speculate.dflash import DFlash
from laguna_kernels.layout import COUNT, FIELDS, PAGE, START, Rows, Span

_CONTROL = struct.Struct("<6iQ4f16x")  # the columns of `Rows.control`
LEAST_TEMPERATURE = 1e-20  # lower ones would overflow float32, and pick the same token


@dataclass(frozen=True)
class Block:
    """One sequence's rows in a cycle."""

    context: Context
    sampling: Sampling
    tokens: Sequence[int]  # the anchor, then any drafts from the host
    drafts: int = 0  # how many DFlash may add instead
    cutoff: float = 0.0

    @property
    def count(self) -> int:
        return len(self.tokens) + self.drafts


@dataclass(frozen=True)
class Verdict:
    tokens: list[int]  # the rows that were verified: the anchor and its drafts
    samples: list[int]  # the target's token after each


class Board:
    """The integers that go to the device before a pass and come back after it, in one copy each way."""

    def __init__(self, sequences: int, width: int, device: torch.device) -> None:
        rows = sequences * width
        stride = -(-rows // 4) * 4  # each part starts on 16 bytes
        self.host = torch.zeros(sequences * FIELDS + 3 * stride, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.device = torch.zeros_like(self.host, device=device)
        self.array = self.host.numpy()
        self.starts = [sequences * FIELDS + part * stride for part in range(3)]
        self.rows = Rows(self.device[: sequences * FIELDS].view(sequences, FIELDS), width)
        self.tokens, self.masked, self.samples = (self.device[start : start + rows] for start in self.starts)

    def write(self, blocks: Sequence[Block], mask_token: int) -> None:
        array, width, (tokens, masked, _) = self.array, self.rows.width, self.starts
        array[:] = 0
        array[masked : masked + self.rows.total] = mask_token
        for index, block in enumerate(blocks):
            context, sampling, row = block.context, block.sampling, index * width
            _CONTROL.pack_into(
                array.data, index * _CONTROL.size, context.lane, context.length, block.count, context.shift,
                block.drafts > 0, min(sampling.top_k, 2**31 - 1), (sampling.seed or 0) % 2**64,
                sampling.temperature and max(sampling.temperature, LEAST_TEMPERATURE),
                sampling.top_p, sampling.min_p, block.cutoff,
            )  # fmt: skip
            array[tokens + row : tokens + row + len(block.tokens)] = block.tokens
            array[masked + row] = block.tokens[0]

    def read(self, sequences: int) -> list[Verdict]:
        values, width, (tokens, _, samples) = self.array.tolist(), self.rows.width, self.starts
        spans = [(index * width, index * width + values[index * FIELDS + COUNT]) for index in range(sequences)]
        return [Verdict(values[tokens + a : tokens + b], values[samples + a : samples + b]) for a, b in spans]


class Runner:
    def __init__(self, target: Target, dflash: DFlash | None, store: Store, graphs: Graphs | None) -> None:
        self.target = target
        self.dflash = dflash
        self.store = store
        self.graphs = graphs
        self.ops = store.ops
        self._stream = torch.cuda.current_stream(self.ops.device) if self.ops.device.type == "cuda" else None
        self._boards: dict[tuple[int, int], Board] = {}

    def padded(self, size: int) -> int:
        """Graphs exist for powers of two, in sequences and in width."""
        return size if self.graphs is None else 1 << (size - 1).bit_length()

    def cycle(self, blocks: Sequence[Block], drafting: bool) -> list[Verdict]:
        return self.finish(self.start(blocks, drafting), len(blocks))

    def start(self, blocks: Sequence[Block], drafting: bool, feeding: bool = True) -> Board:
        """Launches a cycle. It writes the blocks' keys and values, and with `feeding` the drafter's."""
        key = (self.padded(len(blocks)), self.padded(max(block.count for block in blocks)))
        if key not in self._boards:
            self._boards[key] = Board(*key, self.ops.device)
        board = self._boards[key]
        board.write(blocks, self.dflash.shape.mask_token if self.dflash else 0)
        if self.graphs is None:
            self.run_cycle(board, drafting, feeding)
        else:
            self.graphs.run((key, drafting, feeding), lambda: self.run_cycle(board, drafting, feeding))
        return board

    def finish(self, board: Board, sequences: int) -> list[Verdict]:
        """The one host sync of a decode step. Nothing is committed."""
        self.wait()
        return board.read(sequences)

    def run_cycle(self, board: Board, drafting: bool, feeding: bool = True) -> None:
        board.device.copy_(board.host, non_blocking=True)
        if drafting:
            assert self.dflash is not None
            logits = self.dflash.logits(self.target, board.masked, board.rows, self.store.drafter_rings)
            self.ops.propose(logits, board.rows, board.tokens)
            del logits
        hidden = self._forward(board.tokens, board.rows, feeding)
        self.ops.sample(self.target.logits(hidden), board.rows, board.samples)
        board.host.copy_(board.device, non_blocking=True)

    def prefill(self, block: Block, on_queries: LayerHook | None = None) -> tuple[Tensor, int]:
        """Writes a chunk's keys and values and commits nothing. Gives its hidden states and the token after it."""
        context, count = block.context, block.count
        assert context.lane is not None
        board = Board(1, count, self.ops.device)
        board.write([block], 0)
        board.device.copy_(board.host, non_blocking=True)
        rows = replace(board.rows, span=Span(context.lane, context.length, context.shift))
        hidden = self._forward(board.tokens, rows, True, on_queries)
        self.ops.sample(self.target.logits(hidden[-1:]), _last(rows, 1), board.samples)
        return hidden, int(board.samples[0])

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _forward(self, tokens: Tensor, rows: Rows, feeding: bool, on_queries: LayerHook | None = None) -> Tensor:
        residual, stack, rings = self.target.embed(tokens), self.target.stack, self.store.drafter_rings
        if self.dflash is None or not feeding:
            return stack.forward(residual, rows, self.store.caches, on_queries)
        # The drafter's rings keep only the end of a chunk.
        tapped = _last(rows, max(ring.records.shape[1] for ring in rings) * PAGE) if rows.bulk else rows
        taps, on_output = self.dflash.tap(tapped.total)
        hidden = stack.forward(residual, rows, self.store.caches, on_queries, on_output)
        self.dflash.extend(taps, tapped, rings)
        return hidden


def _last(rows: Rows, count: int) -> Rows:
    """The last rows of a chunk."""
    assert rows.span is not None
    skipped = max(rows.width - count, 0)
    control = rows.control.clone()
    control[:, START] += skipped
    control[:, COUNT] -= skipped
    return Rows(control, rows.width - skipped, replace(rows.span, start=rows.span.start + skipped))
