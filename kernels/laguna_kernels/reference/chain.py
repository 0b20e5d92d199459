"""The two ends of a cycle in plain torch."""

import torch
from torch import Tensor

from laguna_kernels.layout import BLOCK, CHAINED, COUNT, FIELDS, START, Board


class ChainOps:
    def begin_cycle(self, board: Board, carry: Tensor, mask_token: int) -> None:
        width = board.rows.width
        for sequence, turn in enumerate(board.turns.tolist()):
            note = board.notes[sequence, turn].tolist()
            block = note[FIELDS : FIELDS + BLOCK]
            if note[CHAINED]:
                skip, anchor = carry[sequence].tolist()
                note[START] += skip
                block = [anchor, *block[skip + 1 :], *[0] * BLOCK]
            board.rows.control[sequence] = torch.tensor(note[:FIELDS])
            board.tokens.view(-1, width)[sequence] = torch.tensor(block[:width])
            board.masked.view(-1, width)[sequence] = torch.tensor([block[0], *[mask_token] * (width - 1)])

    def end_cycle(self, board: Board, carry: Tensor) -> None:
        for sequence, (turn, control) in enumerate(zip(board.turns.tolist(), board.rows.control.tolist(), strict=True)):
            count, note, first = control[COUNT], board.notes[sequence, turn], sequence * board.rows.width
            tokens, samples = (values[first : first + count].tolist() for values in (board.tokens, board.samples))
            padding = [0] * (BLOCK - count)
            note[COUNT], note[FIELDS:] = count, torch.tensor([*tokens, *padding, *samples, *padding])
            last = next((row for row in range(count - 1) if samples[row] != tokens[row + 1]), max(count - 1, 0))
            carry[sequence] = torch.tensor([last + 1, max([0, *samples[last : last + 1]])])
        board.turns.bitwise_xor_(1)
