"""The two ends of a cycle. They read and write pinned host memory, so a cycle needs no copy and no waiting host."""

import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels import layout
from laguna_kernels.layout import CycleBuffers
from laguna_kernels.triton_ops.launch import COUNT, FIELDS, START, Launcher, await_inputs

BLOCK, CHAINED, MESSAGE = map(tl.constexpr, (layout.BLOCK, layout.CHAINED, layout.MESSAGE))


@triton.jit(do_not_specialize=["width", "mask_token"])
def _begin(
    messages: tl.tensor, turns: tl.tensor, carry: tl.tensor, control: tl.tensor, tokens: tl.tensor, masked: tl.tensor,
    width: int, mask_token: int, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    sequence, field, row = tl.program_id(0), tl.arange(0, FIELDS), tl.arange(0, BLOCK)
    message = messages + (sequence * 2 + tl.load(turns + sequence)) * MESSAGE
    fields, tape = tl.load(message + field, volatile=True), tl.load(message + FIELDS + row, volatile=True)
    chained = tl.sum(tl.where(field == CHAINED, fields, 0))
    skip = tl.load(carry + sequence * 2) * chained
    block = tl.sum(tl.where(row[:, None] + skip == row[None, :], tape[None, :], 0), 1)
    block = tl.where(row + 1 == chained, tl.load(carry + sequence * 2 + 1), block)
    tl.store(control + sequence * FIELDS + field, tl.where(field == START, fields + skip, fields))
    tl.store(tokens + sequence * width + row, block, row < width)
    tl.store(masked + sequence * width + row, tl.where(row == 0, block, mask_token), row < width)


@triton.jit(do_not_specialize=["width"])
def _end(
    messages: tl.tensor, turns: tl.tensor, carry: tl.tensor, control: tl.tensor, tokens: tl.tensor, samples: tl.tensor,
    width: int, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    sequence, row = tl.program_id(0), tl.arange(0, BLOCK)
    turn, count = tl.load(turns + sequence), tl.load(control + sequence * FIELDS + COUNT)
    rows = sequence * width + row
    block, drawn = tl.load(tokens + rows, row < count, 0), tl.load(samples + rows, row < count, 0)
    last = tl.min(tl.where(tl.load(tokens + rows + 1, row + 1 < count, -2) == drawn, BLOCK, row))
    message = messages + (sequence * 2 + turn) * MESSAGE
    tl.store(message + COUNT, count)
    tl.store(message + FIELDS + row, block)
    tl.store(message + FIELDS + BLOCK + row, drawn)
    tl.store(carry + sequence * 2, last + 1)
    tl.store(carry + sequence * 2 + 1, tl.max(tl.where(row == last, drawn, 0)))
    tl.store(turns + sequence, 1 - turn)


class ChainOps(Launcher):
    def begin_cycle(self, buffers: CycleBuffers, carry: Tensor, mask_token: int) -> None:
        self.launch(
            _begin, (len(buffers.turns),), buffers.messages, buffers.turns, carry, buffers.rows.control, buffers.tokens,
            buffers.masked, buffers.rows.width, mask_token, num_warps=1, overlap=False,
        )  # fmt: skip

    def end_cycle(self, buffers: CycleBuffers, carry: Tensor) -> None:
        self.launch(
            _end, (len(buffers.turns),), buffers.messages, buffers.turns, carry, buffers.rows.control, buffers.tokens,
            buffers.samples, buffers.rows.width, num_warps=1,
        )  # fmt: skip
