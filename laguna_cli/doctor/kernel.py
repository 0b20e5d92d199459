"""Small Triton kernels that use what the real ones need: the compiler, the launcher and the tensor cores."""

import torch
import triton
import triton.language as tl

from laguna_core.platform.pinned import registered_bytes

SIDE = 32


@triton.jit
def square_product(left: tl.tensor, right: tl.tensor, out: tl.tensor, side: tl.constexpr) -> None:
    offsets = tl.arange(0, side)[:, None] * side + tl.arange(0, side)[None, :]
    tl.store(out + offsets, tl.dot(tl.load(left + offsets), tl.load(right + offsets)))


def multiplies_correctly(device: torch.device, dtype: torch.dtype) -> bool:
    """The inputs are small whole numbers, so the product is exact in any order of summing."""
    left, right = torch.randint(-4, 5, (2, SIDE, SIDE), generator=torch.Generator().manual_seed(0)).float()
    out = torch.zeros(SIDE, SIDE, device=device)
    square_product[(1,)](left.to(device, dtype), right.to(device, dtype), out, SIDE)
    return torch.equal(out.cpu(), left @ right)


@triton.jit
def read_twice(host: tl.tensor, distance: tl.tensor, out: tl.tensor, side: tl.constexpr) -> None:
    offsets = tl.arange(0, side)
    tl.store(out + offsets, tl.load(host + offsets))
    tl.store(out + side + offsets, tl.load(out + tl.load(distance) + offsets))


def reads_pinned_memory(device: torch.device) -> bool:
    """As an argument, like the embedding, and at a distance from device memory, like an expert."""
    values = torch.arange(1, 2 * SIDE + 1, dtype=torch.int32)
    passed, distant = (registered_bytes(half.nbytes, device).view(torch.int32).copy_(half) for half in values.chunk(2))
    out = torch.zeros_like(values, device=device)
    distance = torch.tensor([(distant.data_ptr() - out.data_ptr()) // values.itemsize], device=device)
    read_twice[(1,)](passed, distance, out, SIDE)
    return torch.equal(out.cpu(), values)
