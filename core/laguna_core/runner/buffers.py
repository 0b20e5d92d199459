"""How a cycle's integers reach the device and its tokens come back: through pinned memory, with no copy."""

import struct
from collections import deque
from collections.abc import Callable, Sequence

import torch

from laguna_core.platform.pinned import host_bytes
from laguna_core.runner.batch import Block, Verified
from laguna_kernels.layout import BLOCK, COUNT, FIELDS, MESSAGE, CycleBuffers, Rows

_CONTROL = struct.Struct("<6iQ4f2i8x")  # the columns of `Rows.control`
LEAST_TEMPERATURE = 1e-20  # lower ones would overflow float32, and pick the same token


def control_of(block: Block) -> memoryview:
    view = block.view
    sampling = block.sampling
    temperature = max(sampling.temperature, LEAST_TEMPERATURE) if sampling.temperature else 0.0
    packed = _CONTROL.pack(
        view.slot,
        view.length,
        block.count,
        view.shift,
        block.drafts > 0,
        min(sampling.top_k, 2**31 - 1),
        (sampling.seed or 0) % 2**64,
        temperature,
        sampling.top_p,
        sampling.min_p,
        block.cutoff,
        block.after > 0,
        view.pinned,
    )
    return memoryview(packed).cast("i")


class Buffers:
    """For cycles of one size. Every `write` must be followed by exactly one cycle."""

    def __init__(self, sequences: int, width: int, device: torch.device) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        messages = host_bytes(sequences * 2 * MESSAGE * 4, device).view(torch.int32).view(sequences, 2, MESSAGE)
        self.device = CycleBuffers(
            rows=Rows(zeros(sequences, FIELDS), width),
            tokens=zeros(sequences * width),
            masked=zeros(sequences * width),
            samples=zeros(sequences * width),
            messages=messages,
            turns=zeros(sequences),
        )
        self.waits: deque[Callable[[], object]] = deque(maxlen=2)  # for the last cycle that used each message
        self._messages = messages.numpy()
        self._turn = 1

    def write(self, blocks: Sequence[Block]) -> int:
        """Gives the turn to `read` once the cycle has run."""
        if len(self.waits) == 2:
            self.waits[0]()
        self._turn ^= 1
        messages = self._messages[:, self._turn]
        messages[:] = 0
        for message, block in zip(messages, blocks, strict=False):
            message[:FIELDS] = control_of(block)
            message[FIELDS : FIELDS + len(block.tokens)] = block.tokens
        return self._turn

    def read(self, turn: int, sequences: int) -> tuple[Verified, ...]:
        blocks = []
        for message in self._messages[:sequences, turn].tolist():
            count = message[COUNT]
            tokens = message[FIELDS : FIELDS + count]
            samples = message[FIELDS + BLOCK : FIELDS + BLOCK + count]
            blocks.append(Verified(tuple(tokens), tuple(samples)))
        return tuple(blocks)
