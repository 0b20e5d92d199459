"""A cycle that starts where the device's own acceptance left the one before it."""

import torch

from laguna_core.kv.context import Context
from laguna_core.runner.batch import Block, Mailbox, Verdict
from laguna_core.settings import Sampling
from laguna_kernels.layout import COUNT, START
from tests.support.backends import DEVICE


def test_the_next_block_follows_the_accepted_drafts(ops):
    contexts = [Context([0] * length, lane=lane) for lane, length in enumerate((10, 20, 30))]
    tapes = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 9, 10, 11], [5]]
    for each in ops:
        mailbox, carry = Mailbox(4, 4, DEVICE), torch.zeros(4, 2, dtype=torch.int32, device=DEVICE)
        board = mailbox.board
        first = mailbox.write(
            [Block(context, Sampling(), tape[:4]) for context, tape in zip(contexts, tapes, strict=True)]
        )
        mailbox.write(
            [
                Block(context, Sampling(), tape, after=len(tape[:4]))
                for context, tape in zip(contexts, tapes, strict=True)
            ]
        )
        each.begin_cycle(board, carry, 12)
        board.samples.copy_(torch.tensor([6, 7, 8, 9, 6, 40, 8, 9, -1, 0, 0, 0, 0, 0, 0, 0]))
        each.end_cycle(board, carry)
        each.begin_cycle(board, carry, 12)

        assert board.rows.control[:, [START, COUNT]].tolist() == [[14, 3], [22, 3], [31, 1], [0, 0]]
        assert board.tokens.view(4, 4)[:3, :3].tolist() == [[9, 10, 11], [40, 8, 9], [0, 0, 0]]
        assert board.masked.view(4, 4)[1].tolist() == [40, 12, 12, 12]
        assert mailbox.read(first, 3)[1:] == [Verdict([5, 6, 7, 8], [6, 40, 8, 9]), Verdict([5], [-1])]
