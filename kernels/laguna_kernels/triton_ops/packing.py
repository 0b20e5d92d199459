"""The load-time weight layout that feeds the tensor cores.

Data is [outputs / 32, units, 32, words], so that a program reads one unbroken run of memory. Scales are
[outputs / 32, inputs / group, 32].
"""

import torch
from torch import Tensor
from torch.nn import functional

from laguna_kernels.layout import OUTPUT_MULTIPLE, Weight
from laguna_kernels.matrix import Matrix

STRIP = 32


def _strips(tensor: Tensor) -> Tensor:
    if padding := -tensor.shape[-3] % OUTPUT_MULTIPLE:
        tensor = functional.pad(tensor, (0, 0, 0, 0, 0, padding))
    return tensor.unflatten(-3, (-1, STRIP)).transpose(-2, -3).contiguous()


def pack(matrix: Matrix, dtype: torch.dtype) -> Weight:
    assert matrix.inputs % matrix.format.multiple == 0, "the plan refuses such a weight"
    data, scales = matrix.format.repack(matrix.data, matrix.scales, dtype)
    scales = None if scales is None else _strips(scales[..., None]).squeeze(-1)
    return Weight(_strips(data), scales, matrix.format, matrix.outputs, matrix.inputs)


def interleave(gate: Matrix, up: Matrix) -> Matrix:
    """Alternates eight gate rows with eight up rows: the matrix instruction gives rows r and r + 8 to one thread."""

    def weave(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack((first.unflatten(-2, (-1, 8)), second.unflatten(-2, (-1, 8))), -3).flatten(-4, -2)

    scales = None if gate.scales is None or up.scales is None else weave(gate.scales, up.scales)
    return Matrix(weave(gate.data, up.data), scales, gate.format)
