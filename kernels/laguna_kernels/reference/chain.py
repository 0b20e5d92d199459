"""The two ends of a cycle in plain torch."""

import torch
from torch import Tensor

from laguna_kernels.layout import BLOCK, CHAINED, COUNT, FIELDS, START, CycleBuffers


class ChainOps:
    def begin_cycle(self, buffers: CycleBuffers, carry: Tensor, mask_token: int) -> None:
        width = buffers.rows.width
        for sequence, turn in enumerate(buffers.turns.tolist()):
            message = buffers.messages[sequence, turn].tolist()
            block = message[FIELDS : FIELDS + BLOCK]
            if message[CHAINED]:
                skip, anchor = carry[sequence].tolist()
                message[START] += skip
                block = [anchor, *block[skip + 1 :], *[0] * BLOCK]
            buffers.rows.control[sequence] = torch.tensor(message[:FIELDS])
            buffers.tokens.view(-1, width)[sequence] = torch.tensor(block[:width])
            buffers.masked.view(-1, width)[sequence] = torch.tensor([block[0], *[mask_token] * (width - 1)])

    def end_cycle(self, buffers: CycleBuffers, carry: Tensor) -> None:
        for sequence, (turn, control) in enumerate(
            zip(buffers.turns.tolist(), buffers.rows.control.tolist(), strict=True)
        ):
            count, message, first = control[COUNT], buffers.messages[sequence, turn], sequence * buffers.rows.width
            tokens, samples = (values[first : first + count].tolist() for values in (buffers.tokens, buffers.samples))
            padding = [0] * (BLOCK - count)
            message[COUNT], message[FIELDS:] = count, torch.tensor([*tokens, *padding, *samples, *padding])
            last = next((row for row in range(count - 1) if samples[row] != tokens[row + 1]), max(count - 1, 0))
            carry[sequence] = torch.tensor([last + 1, max([0, *samples[last : last + 1]])])
        buffers.turns.bitwise_xor_(1)
