"""The two back ends side by side: float32 in Triton's interpreter, or bf16 on a GPU."""

import torch

from laguna_core.platform.device import multiprocessors
from laguna_kernels import layout
from laguna_kernels.chunks import prefill_rows
from laguna_kernels.layout import Chunk, Rows
from laguna_kernels.reference import ReferenceOps

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
WINDOW = 512 if ON_GPU else 96
TOLERANCE = 1.2e-2 if ON_GPU else 2e-5


def twins():
    from laguna_kernels.triton_ops import TritonOps
    from laguna_kernels.triton_ops.tiles import Card

    major, minor = torch.cuda.get_device_capability() if ON_GPU else (0, 0)
    card = Card(10 * major + minor, multiprocessors(DEVICE) if ON_GPU else 0)
    return ReferenceOps(DEVICE, DTYPE), TritonOps(DEVICE, DTYPE, card)


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def rows_of(width, *sequences, prefill=False, room=None):
    """Each sequence is (slot, start, count, shift), and in a prefill any other fields of a `Chunk`."""
    if prefill:
        chunks = [Chunk(*each) for each in sequences]
        return prefill_rows(chunks, [WINDOW], lambda array: torch.tensor(array, device=DEVICE), room)
    control = torch.zeros(len(sequences), layout.FIELDS, dtype=torch.int32)
    control[:, :4] = torch.tensor(sequences)
    control[:, layout.PINNED] = 1
    return Rows(control.to(DEVICE), width)


def assert_near(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    assert error.max() < tolerance
