"""Weight formats: how a matrix is read from a checkpoint, repacked, sized and multiplied.

A matrix is `data` and `scales`, both [..., outputs, columns], so it is cut and joined by rows whatever its format.
Configs are read without torch, so only the methods that need it import it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Tensors = tuple[Tensor, Tensor | None]
    Stored = dict[str, tuple[tuple[int, ...], str]]

GROUPS = (32, 64, 128)
EXACT_BITS = 24  # a float32 holds every integer of this many bits, and the tensor cores lose none of them
MOST_GRID_BITS = 14  # so that the CPU can hold an input in 16
SHORT_GRID = 32  # inputs
LEAST_EXPONENT = 40  # a grid takes its largest value's biased exponent to lie between these two
MOST_EXPONENT = 220


class Grid(NamedTuple):
    """Each run of `size` inputs is rounded to multiples of 2 ** -bits of the power of two above its largest.

    They are then small integers times one step. Their products with a weight's codes add up exactly, in any order, so
    the GPU and the CPU get the same sum.
    """

    size: int
    bits: int
    sum_bits: int = 0  # if set, the step is doubled until the run's magnitudes add up to less than 2 ** this


def exact_grid(size: int, depth: int, largest_code: int, short: bool) -> Grid:
    """The finest grid on which sums of `depth` products stay exact.

    A `short` one must be quick to find, so it allows for every input being as large as the largest.
    """
    sum_bits = EXACT_BITS - (largest_code - 1).bit_length()
    bits = sum_bits - (depth - 1).bit_length()
    if bits >= MOST_GRID_BITS:
        return Grid(size, MOST_GRID_BITS)
    return Grid(size, bits) if short else Grid(size, MOST_GRID_BITS, sum_bits)


def group_for(inputs: int) -> int:
    """The largest group that divides a row, or 0 when none does."""
    return max((group for group in GROUPS if inputs % group == 0), default=0)


@dataclass(frozen=True)
class WeightFormat(ABC):
    bits: int
    group: int  # inputs per scale; 0 without scales
    kernel: ClassVar[int]  # which branch of `triton_ops.product` multiplies it

    def __str__(self) -> str:
        return f"{self.bits}-bit"

    @property
    def multiple(self) -> int:
        """The GPU kernels take rows whose inputs are a multiple of this."""
        return max(32, 256 // self.bits)

    @abstractmethod
    def stored(self, outputs: int, inputs: int) -> Stored:
        """A module's tensors in a checkpoint, by the last part of their names: shape and safetensors type."""

    def read(self, *stored: Tensor) -> Tensors:
        """Data and scales from those tensors, in that order."""
        return stored[0], stored[1] if self.group else None

    def inputs(self, data: Tensor) -> int:
        return data.shape[-1]

    def input_group(self, inputs: int) -> int:
        """How many inputs share a scale when they are multiplied as 8-bit integers, or 0 when they cannot be."""
        return 0

    def grid(self, short: bool) -> Grid | None:
        """The grid that makes this format's sums exact, if there is one. A `short` one has SHORT_GRID inputs."""
        return None

    @abstractmethod
    def size(self, values: int, element: int) -> int:
        """Bytes on the device, where an unquantised value takes `element`."""

    @abstractmethod
    def dense(self, data: Tensor, scales: Tensor | None) -> Tensor:
        """The weights as floats. The torch back end multiplies these."""

    @abstractmethod
    def repack(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensors:
        """For the GPU kernels: data becomes [..., outputs, units, words], where a unit is one turn of their loop."""

    @abstractmethod
    def random(self, shape: tuple[int, ...], std: float, generator: torch.Generator) -> Tensors:
        """Weights [..., outputs, inputs] of mean 0, as `read` gives them."""


class Plain(WeightFormat):
    """Floats of any type. They run in the type of the activations."""

    kernel = 0

    def stored(self, outputs: int, inputs: int) -> Stored:
        return {"weight": ((outputs, inputs), "BF16")}

    def size(self, values: int, element: int) -> int:
        return values * element

    def dense(self, data: Tensor, scales: Tensor | None) -> Tensor:
        return data

    def repack(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensors:
        return data.to(dtype).unflatten(-1, (-1, min(group_for(data.shape[-1]), 64))), None

    def random(self, shape: tuple[int, ...], std: float, generator: torch.Generator) -> Tensors:
        import torch

        values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        return values.normal_(0.0, std, generator=generator), None


class Integer(WeightFormat):
    """compressed-tensors' symmetric `pack-quantized`: offset-binary codes in int32, the first in the lowest bits."""

    kernel = 1

    def stored(self, outputs: int, inputs: int) -> Stored:
        return {
            "weight_packed": ((outputs, inputs * self.bits // 32), "I32"),
            "weight_scale": ((outputs, inputs // self.group), "BF16"),
        }

    def inputs(self, data: Tensor) -> int:
        return data.shape[-1] * 32 // self.bits

    def input_group(self, inputs: int) -> int:
        return self.group if self._words(inputs) >= 32 else 0  # the depth of the integer matrix instruction

    def grid(self, short: bool) -> Grid:
        size = SHORT_GRID if short else self.group
        return exact_grid(size, size, 1 << (self.bits - 1), short)

    def _words(self, inputs: int) -> int:
        return min(group_for(inputs) * self.bits // 16, self.group)

    def size(self, values: int, element: int) -> int:
        return values * self.bits // 8 + 2 * values // self.group

    def dense(self, data: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        values = self.codes(data).unflatten(-1, (-1, self.group)).float().sub_(1 << (self.bits - 1))
        return values.mul_(scales[..., None]).flatten(-2)

    def repack(self, data: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensors:
        """A word is 16 bits and holds inputs k, k + words, ... of its unit. Each bit field of a tile is then a whole
        operand, and unpacking moves no value between threads."""
        import torch

        assert scales is not None
        codes = self.codes(data).unflatten(-1, (-1, 16 // self.bits, self._words(self.inputs(data)))).unbind(-2)
        if self.bits == 8:
            low, high = codes[0] ^ 128, codes[1] ^ 128  # to two's complement
        else:
            low, high = codes[0] | codes[1] << 4, codes[2] | codes[3] << 4
        data = torch.stack((low, high), -1).flatten(-2).view(torch.int16)
        return data, scales if scales.dtype == torch.bfloat16 else scales.float()

    def random(self, shape: tuple[int, ...], std: float, generator: torch.Generator) -> Tensors:
        import torch

        *rows, inputs = shape
        words = torch.empty(*rows, inputs * self.bits // 32, dtype=torch.int32, device=generator.device)
        words.random_(-(2**31), 2**31, generator=generator)
        half = 1 << (self.bits - 1)
        step = std / math.sqrt(sum(value * value for value in range(half)) / half)
        scales = words.new_empty((*rows, inputs // self.group), dtype=torch.float32)
        scales.uniform_(0.9 * step, 1.1 * step, generator=generator)
        # Code 0 has no positive twin, so it moves to the middle. A mean off zero would pile up in the residual.
        any_set = words | (words >> 1)
        any_set |= any_set >> 2
        if self.bits == 8:
            any_set |= any_set >> 4
        zeros = any_set.bitwise_not_().bitwise_and_(0x11111111 if self.bits == 4 else 0x01010101)
        return words.bitwise_or_(zeros.bitwise_left_shift_(self.bits - 1)), scales.bfloat16()

    def quantise(self, values: Tensor) -> Tensors:
        """Rounds float32 weights to the nearest code, with one bf16 scale per group."""
        import torch

        values, top = values.unflatten(-1, (-1, self.group)), (1 << (self.bits - 1)) - 1
        # A signed scale puts the largest weight on the spare negative code, so all 16 four-bit codes are used.
        peak = values.gather(-1, values.abs().argmax(-1, keepdim=True))
        scales = (peak / -(top + 1) if self.bits == 4 else peak.abs() / top).bfloat16()
        steps = torch.where(scales == 0, 1.0, scales.float())
        codes = (values / steps).round_().clamp_(-top - 1, top).add_(top + 1).to(torch.uint8).flatten(-2)
        if self.bits == 4:
            codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
        return codes.contiguous().view(torch.int32), scales.squeeze(-1)

    def codes(self, data: Tensor) -> Tensor:
        """uint8 [..., outputs, inputs]."""
        import torch

        raw = data.contiguous().view(torch.uint8)
        return raw if self.bits == 8 else torch.stack((raw & 15, raw >> 4), -1).flatten(-2)


PLAIN = Plain(16, 0)
FORMATS = (PLAIN, *(Integer(bits, group) for bits in (4, 8) for group in GROUPS))  # what a checkpoint may hold


def format_of(bits: int, group: int) -> WeightFormat:
    """Integers of that width, or plain weights where that is 16 or there is no group."""
    return Integer(bits, group) if bits < 16 and group else PLAIN
