"""A small Triton kernel that uses what the real ones need: the compiler, the launcher and the tensor cores."""

import torch
import triton
import triton.language as tl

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
