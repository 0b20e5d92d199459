"""What the host asks of a pass, and the notes that carry it to the device and the answer back."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from laguna_core.kv.context import Context
from laguna_core.settings import Sampling
from laguna_kernels.layout import BLOCK, COUNT, FIELDS, MESSAGE, CycleBuffers, Rows

_CONTROL = struct.Struct("<6iQ4fi12x")  # the columns of `Rows.control`
LEAST_TEMPERATURE = 1e-20  # lower ones would overflow float32, and pick the same token


@dataclass(frozen=True)
class Block:
    """One sequence's rows in a pass.

    A block that comes `after` one that is still running starts wherever that one's acceptance ends, which only the
    device knows. Its `tokens` then run on from the earlier anchor, and the device skips those that were passed.
    """

    context: Context
    sampling: Sampling
    tokens: Sequence[int]  # the anchor, then any drafts from the host
    drafts: int = 0  # how many DFlash may add instead
    cutoff: float = 0.0
    after: int = 0  # rows of the running block

    @property
    def count(self) -> int:
        return max(len(self.tokens) - self.after, 1) + self.drafts

    def control(self) -> bytes:
        context, sampling = self.context, self.sampling
        return _CONTROL.pack(
            context.slot, context.length, self.count, context.shift,
            self.drafts > 0, min(sampling.top_k, 2**31 - 1), (sampling.seed or 0) % 2**64,
            sampling.temperature and max(sampling.temperature, LEAST_TEMPERATURE),
            sampling.top_p, sampling.min_p, self.cutoff, self.after > 0,
        )  # fmt: skip


@dataclass(frozen=True)
class Verdict:
    tokens: list[int]  # the rows that were verified: the anchor and its drafts
    samples: list[int]  # the target's token after each


class Mailbox:
    """The host's side of a board. Every `write` must be followed by exactly one cycle."""

    def __init__(self, sequences: int, width: int, device: torch.device) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        notes = torch.zeros(sequences, 2, MESSAGE, dtype=torch.int32, pin_memory=device.type == "cuda")
        tokens, masked, samples = (zeros(sequences * width) for _ in range(3))
        self.board = CycleBuffers(
            Rows(zeros(sequences, FIELDS), width), tokens, masked, samples, notes, zeros(sequences)
        )
        self._notes = notes.numpy()
        self._turn = 1

    def write(self, blocks: Sequence[Block]) -> int:
        """Gives the turn to `read` once the cycle has run."""
        self._turn ^= 1
        notes = self._notes[:, self._turn]
        notes[:] = 0
        for note, block in zip(notes, blocks, strict=False):
            note[:FIELDS] = memoryview(block.control()).cast("i")
            note[FIELDS : FIELDS + len(block.tokens)] = block.tokens
        return self._turn

    def read(self, turn: int, sequences: int) -> list[Verdict]:
        notes = self._notes[:sequences, turn].tolist()
        return [Verdict(note[FIELDS:][: note[COUNT]], note[FIELDS + BLOCK :][: note[COUNT]]) for note in notes]
