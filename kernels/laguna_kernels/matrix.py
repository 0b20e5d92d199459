"""Weight matrices as checkpoints store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from laguna_kernels.formats import PLAIN, Integer, WeightFormat


@dataclass(frozen=True)
class Matrix:
    """A weight [..., outputs, inputs]."""

    data: Tensor
    scales: Tensor | None = None
    format: WeightFormat = PLAIN

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]

    @property
    def inputs(self) -> int:
        return self.format.inputs(self.data)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """Applies a change of device or of the leading dimensions to data and scales alike."""
        return Matrix(change(self.data), None if self.scales is None else change(self.scales), self.format)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.format.dense(self.data, self.scales).to(dtype)

    def quantised(self, format: WeightFormat) -> "Matrix":
        if format == self.format:
            return self
        assert isinstance(format, Integer)
        return Matrix(*format.quantise(self.dense(torch.float32)), format)


def concatenate(parts: Sequence[Matrix], dim: int = -2) -> Matrix:
    """Joins matrices of one format along their outputs or their experts."""
    scales = [part.scales for part in parts if part.scales is not None]
    data = torch.cat([part.data for part in parts], dim)
    return Matrix(data, torch.cat(scales, dim) if scales else None, parts[0].format)
