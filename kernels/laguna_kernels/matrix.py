"""Weight matrices as checkpoints store them, and conversion between their widths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """A weight [..., out, in], plain or in compressed-tensors' symmetric `pack-quantized` form.

    Quantised `data` is int32 [..., out, in * bits / 32]: offset-binary codes, the first in the lowest bits.
    `scales` is [..., out, in / group].
    """

    data: Tensor
    scales: Tensor | None = None
    bits: int = 16  # 16 stands for any unquantised type

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]

    @property
    def inputs(self) -> int:
        return self.data.shape[-1] * (1 if self.scales is None else 32 // self.bits)

    @property
    def group(self) -> int:
        return 0 if self.scales is None else self.inputs // self.scales.shape[-1]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """Applies a change of device or of the leading dimensions to data and scales alike."""
        return Matrix(change(self.data), None if self.scales is None else change(self.scales), self.bits)

    def codes(self) -> Tensor:
        """The offset-binary codes, uint8 [..., out, in]."""
        raw = self.data.contiguous().view(torch.uint8)
        return raw if self.bits == 8 else torch.stack((raw & 15, raw >> 4), -1).flatten(-2)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.data.to(dtype)
        values = self.codes().unflatten(-1, (-1, self.group)).float().sub_(1 << (self.bits - 1))
        return values.mul_(self.scales[..., None]).flatten(-2).to(dtype)


def group_for(inputs: int) -> int:
    """The largest group that divides a row, or 0 when none does."""
    return next((group for group in (128, 64, 32) if inputs % group == 0), 0)


def quantise(matrix: Matrix, bits: int) -> Matrix:
    """Rounds to the nearest code, with one bf16 scale per group."""
    values = matrix.dense(torch.float32).unflatten(-1, (-1, matrix.group or group_for(matrix.inputs)))
    top = (1 << (bits - 1)) - 1
    # A signed scale puts the largest weight on the spare negative code, so all 16 four-bit codes are used.
    peak = values.gather(-1, values.abs().argmax(-1, keepdim=True))
    scales = (peak / -(top + 1) if bits == 4 else peak.abs() / top).bfloat16()
    steps = torch.where(scales == 0, 1.0, scales.float())
    codes = (values / steps).round_().clamp_(-top - 1, top).add_(top + 1).to(torch.uint8).flatten(-2)
    if bits == 4:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return Matrix(codes.contiguous().view(torch.int32), scales.squeeze(-1), bits)


def concatenate(parts: Sequence[Matrix], dim: int = -2) -> Matrix:
    """Joins matrices of one width along their outputs or their experts."""
    scales = [part.scales for part in parts if part.scales is not None]
    return Matrix(
        torch.cat([part.data for part in parts], dim), torch.cat(scales, dim) if scales else None, parts[0].bits
    )
