"""The load-time weight layout that feeds the tensor cores.

Data is [outputs / 32, inputs / unit, 32, words], so that a program reads one unbroken run of memory. A quantised
word is 16 bits and holds inputs k, k + words, ... of its unit: each bit field of a tile is then a whole operand, and
unpacking moves no value between threads. Scales are [outputs / 32, inputs / group, 32].
"""

import torch
from torch import Tensor
from torch.nn import functional

from laguna_kernels.layout import Weight
from laguna_kernels.matrix import Matrix, group_for

STRIP = 32
OUTPUT_MULTIPLE = 128  # the widest tile, so that weight loads need no mask


def _strips(tensor: Tensor, words: int) -> Tensor:
    if padding := -tensor.shape[-2] % OUTPUT_MULTIPLE:
        tensor = functional.pad(tensor, (0, 0, 0, padding))
    return tensor.unflatten(-1, (-1, words)).unflatten(-3, (-1, STRIP)).transpose(-2, -3).contiguous()


def pack(matrix: Matrix, dtype: torch.dtype) -> Weight:
    fields = 16 // matrix.bits
    unit = min(group_for(matrix.inputs), 64 if matrix.scales is None else group_for(matrix.group) * fields)
    words = unit // fields
    if words < 16:
        raise ValueError(f"{matrix.bits}-bit rows of {matrix.inputs} inputs are too narrow for the GPU kernels")
    if matrix.scales is None:
        return Weight(_strips(matrix.data.to(dtype), words), None, 16, 0, matrix.outputs, matrix.inputs)
    codes = matrix.codes().unflatten(-1, (-1, fields, words)).unbind(-2)
    if matrix.bits == 8:
        low, high = codes[0] ^ 128, codes[1] ^ 128  # to two's complement
    else:
        low, high = codes[0] | codes[1] << 4, codes[2] | codes[3] << 4
    data = torch.stack((low, high), -1).flatten(-3).view(torch.int16)
    scales = matrix.scales if matrix.scales.dtype == torch.bfloat16 else matrix.scales.float()
    return Weight(
        _strips(data, words), _strips(scales, 1).squeeze(-1), matrix.bits, matrix.group, matrix.outputs, matrix.inputs
    )


def interleave(gate: Matrix, up: Matrix) -> Matrix:
    """Alternates eight gate rows with eight up rows: the matrix instruction gives rows r and r + 8 to one thread."""

    def weave(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack((first.unflatten(-2, (-1, 8)), second.unflatten(-2, (-1, 8))), -3).flatten(-4, -2)

    scales = None if gate.scales is None or up.scales is None else weave(gate.scales, up.scales)
    return Matrix(weave(gate.data, up.data), scales, gate.bits)
