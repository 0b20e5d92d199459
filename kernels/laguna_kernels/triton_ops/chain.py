"""The two ends of a cycle. They read and write pinned host memory, so a cycle needs no copy and no waiting host."""

import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels import layout
from laguna_kernels.layout import Board
from laguna_kernels.triton_ops.launch import COUNT, FIELDS, START, Launcher, await_inputs

BLOCK, CHAINED, NOTE = map(tl.constexpr, (layout.BLOCK, layout.CHAINED, layout.NOTE))


@triton.jit(do_not_specialize=["width", "mask_token"])
def _begin(
    notes: tl.tensor, turns: tl.tensor, carry: tl.tensor, control: tl.tensor, tokens: tl.tensor, masked: tl.tensor,
    width: int, mask_token: int, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    sequence, field, row = tl.program_id(0), tl.arange(0, FIELDS), tl.arange(0, BLOCK)
    note = notes + (sequence * 2 + tl.load(turns + sequence)) * NOTE
    fields, tape = tl.load(note + field, volatile=True), tl.load(note + FIELDS + row, volatile=True)
    chained = tl.sum(tl.where(field == CHAINED, fields, 0))
    skip = tl.load(carry + sequence * 2) * chained
    block = tl.sum(tl.where(row[:, None] + skip == row[None, :], tape[None, :], 0), 1)
    block = tl.where(row + 1 == chained, tl.load(carry + sequence * 2 + 1), block)
    tl.store(control + sequence * FIELDS + field, tl.where(field == START, fields + skip, fields))
    tl.store(tokens + sequence * width + row, block, row < width)
    tl.store(masked + sequence * width + row, tl.where(row == 0, block, mask_token), row < width)


@triton.jit(do_not_specialize=["width"])
def _end(
    notes: tl.tensor, turns: tl.tensor, carry: tl.tensor, control: tl.tensor, tokens: tl.tensor, samples: tl.tensor,
    width: int, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    sequence, row = tl.program_id(0), tl.arange(0, BLOCK)
    turn, count = tl.load(turns + sequence), tl.load(control + sequence * FIELDS + COUNT)
    rows = sequence * width + row
    block, drawn = tl.load(tokens + rows, row < count, 0), tl.load(samples + rows, row < count, 0)
    last = tl.min(tl.where(tl.load(tokens + rows + 1, row + 1 < count, -2) == drawn, BLOCK, row))
    note = notes + (sequence * 2 + turn) * NOTE
    tl.store(note + COUNT, count)
    tl.store(note + FIELDS + row, block)
    tl.store(note + FIELDS + BLOCK + row, drawn)
    tl.store(carry + sequence * 2, last + 1)
    tl.store(carry + sequence * 2 + 1, tl.max(tl.where(row == last, drawn, 0)))
    tl.store(turns + sequence, 1 - turn)


class ChainOps(Launcher):
    def begin_cycle(self, board: Board, carry: Tensor, mask_token: int) -> None:
        self.launch(
            _begin, (len(board.turns),), board.notes, board.turns, carry, board.rows.control, board.tokens,
            board.masked, board.rows.width, mask_token, num_warps=1, overlap=False,
        )  # fmt: skip

    def end_cycle(self, board: Board, carry: Tensor) -> None:
        self.launch(
            _end, (len(board.turns),), board.notes, board.turns, carry, board.rows.control, board.tokens,
            board.samples, board.rows.width, num_warps=1,
        )  # fmt: skip
