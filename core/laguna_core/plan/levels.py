"""The format that each `--weights` level gives each matrix, and the bytes that result."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from laguna_core.checkpoint.shapes import DrafterShape, Experts, LayerShape, ModelShape
from laguna_core.errors import ModelError
from laguna_kernels.formats import GROUPS, PLAIN, WeightFormat, format_of, group_for
from laguna_kernels.layout import OUTPUT_MULTIPLE


@dataclass(frozen=True)
class Level:
    """Routers and norms are never quantised, nothing is made wider, and nothing becomes too narrow for the kernels."""

    dense_bits: int  # attention, dense MLPs, shared experts, the head and the drafter
    expert_bits: int
    host_embedding: bool

    def dense(self, inputs: int, stored: WeightFormat = PLAIN) -> WeightFormat:
        return _narrowed(stored, self.dense_bits, inputs)

    def expert(self, stored: WeightFormat, inputs: int) -> WeightFormat:
        return _narrowed(stored, self.expert_bits, inputs)


LEVELS = {
    "shipped": Level(dense_bits=16, expert_bits=16, host_embedding=False),
    "balanced": Level(dense_bits=8, expert_bits=16, host_embedding=True),
    "compact": Level(dense_bits=8, expert_bits=4, host_embedding=True),
}
_FLOAT32 = 4  # bytes; norms and biases are kept in it
_KERNEL_HEAD_DIMS = (32, 64, 128)  # 256 overflows a consumer card's shared memory


def _narrowed(stored: WeightFormat, bits: int, inputs: int) -> WeightFormat:
    group = stored.group if stored.group in GROUPS else group_for(inputs)
    narrow = format_of(bits, group)
    if narrow.bits < stored.bits and inputs % narrow.multiple == 0:
        return narrow
    return stored


class _Matrix(NamedTuple):
    name: str
    outputs: int
    inputs: int
    format: WeightFormat
    copies: int = 1


def _matrices(shape: ModelShape, level: Level, ranks: int = 1) -> Iterator[_Matrix]:
    """Those of the layers, fused as they are loaded."""
    for index, layer in enumerate(shape.layers):
        for name, outputs, inputs in _dense_sizes(shape, layer):
            yield _Matrix(f"layers.{index}.{name}", outputs, inputs, level.dense(inputs, layer.format_of(name)))
        if layer.experts:
            yield _Matrix(f"layers.{index}.mlp.gate", layer.experts.count * ranks, shape.hidden, PLAIN)
            yield from _expert_matrices(index, layer.experts, shape.hidden, level)


def _dense_sizes(shape: ModelShape, layer: LayerShape) -> Iterator[tuple[str, int, int]]:
    """Name, outputs and inputs. Neighbouring projections of one format are fused, under the first one's name."""
    keys = shape.kv_heads * shape.head_dim
    queries = layer.heads * shape.head_dim
    outputs = {"self_attn.k_proj": keys, "self_attn.v_proj": keys, "self_attn.q_proj": queries}
    if shape.gated:
        outputs["self_attn.g_proj"] = layer.heads
    for _, run in groupby(outputs, layer.format_of):
        fused = list(run)
        yield fused[0], sum(outputs[name] for name in fused), shape.hidden
    yield "self_attn.o_proj", shape.hidden, queries

    mlp = "mlp.shared_expert" if layer.experts else "mlp"
    width = layer.experts.shared_width if layer.experts else layer.mlp_width
    yield f"{mlp}.gate_proj", 2 * width, shape.hidden
    yield f"{mlp}.down_proj", shape.hidden, width


def _expert_matrices(index: int, experts: Experts, hidden: int, level: Level) -> Iterator[_Matrix]:
    """Gate and up as one, and down."""
    for name, outputs, inputs in (("gate_proj", 2 * experts.width, hidden), ("down_proj", hidden, experts.width)):
        format = level.expert(experts.format_of(name), inputs)
        yield _Matrix(f"layers.{index}.mlp.experts.0.{name}", outputs, inputs, format, copies=experts.count)


@lru_cache
def requantises(shape: ModelShape, level: Level) -> bool:
    """Whether the level changes any of the target's weights."""
    if level.dense(shape.hidden, shape.head_format) != shape.head_format:
        return True
    return list(_matrices(shape, level)) != list(_matrices(shape, LEVELS["shipped"]))


def rounded_share(shape: ModelShape, level: Level) -> float:
    """Of the layers' multiplications for one token, those that `--prefill-bits 8` makes in integers."""
    per_token = next((layer.experts.per_token for layer in shape.layers if layer.experts), 1)
    total = 0
    rounded = 0
    for matrix in _matrices(shape, level):
        products = matrix.outputs * matrix.inputs * min(matrix.copies, per_token)
        total += products
        if matrix.format.input_group(matrix.inputs):
            rounded += products
    return rounded / total


def check_packable(shape: ModelShape, drafter: DrafterShape | None) -> None:
    """Refuses a weight that the GPU kernels cannot take. No level changes that, and nor does --tp."""
    _check_packable("model", shape)
    if drafter is not None:
        _check_packable("drafter", drafter.body)


def _check_packable(owner: str, shape: ModelShape) -> None:
    if shape.head_dim not in _KERNEL_HEAD_DIMS:
        raise ModelError(
            f"The {owner}'s head_dim is {shape.head_dim}, and the GPU kernels need 32, 64 or 128. "
            "Run it with --dtype float32 or --device cpu, which are far slower."
        )
    for matrix in _matrices(shape, LEVELS["shipped"]):
        if matrix.inputs % matrix.format.multiple:
            raise ModelError(
                f"The {owner}'s weight {matrix.name} has {matrix.inputs:,} inputs, and the GPU kernels need a multiple "
                f"of {matrix.format.multiple} for {matrix.format} weights. Run it with --dtype float32 or "
                "--device cpu, which take any size but are far slower."
            )


@dataclass(frozen=True)
class Scale:
    """Counts the bytes that weights take on the device."""

    level: Level
    element: int  # bytes of an unquantised value
    ranks: int = 1  # the shapes are one rank's share, and its routers score the experts of all

    def matrix(self, outputs: int, inputs: int, format: WeightFormat | None = None) -> int:
        padded = outputs + -outputs % OUTPUT_MULTIPLE
        return (format or self.level.dense(inputs)).size(padded * inputs, self.element)

    def embedding(self, shape: ModelShape) -> int:
        return shape.vocab * shape.hidden * self.element

    def target(self, shape: ModelShape) -> int:
        embedding = 0 if self.level.host_embedding else self.embedding(shape)
        return embedding + self._stack(shape) + self.head(shape)

    def head(self, shape: ModelShape) -> int:
        return self.matrix(shape.vocab, shape.hidden, self.level.dense(shape.hidden, shape.head_format))

    def experts(self, shape: ModelShape) -> tuple[int, ...]:
        """One routed expert of each layer that has some."""
        return tuple(
            sum(self._one(matrix) for matrix in _expert_matrices(index, layer.experts, shape.hidden, self.level))
            for index, layer in enumerate(shape.layers)
            if layer.experts
        )

    def drafter(self, shape: DrafterShape) -> int:
        hidden = shape.body.hidden
        taps = len(shape.taps)
        tap_norms = (taps + 1) * hidden * _FLOAT32
        return self._stack(shape.body) + self.matrix(hidden, taps * hidden) + tap_norms

    def _stack(self, shape: ModelShape) -> int:
        norms = shape.hidden + 2 * (shape.hidden + shape.head_dim) * len(shape.layers)
        biases = sum(layer.experts.count * self.ranks for layer in shape.layers if layer.experts)
        matrices = sum(matrix.copies * self._one(matrix) for matrix in _matrices(shape, self.level, self.ranks))
        return (norms + biases) * _FLOAT32 + matrices

    def _one(self, matrix: _Matrix) -> int:
        return self.matrix(matrix.outputs, matrix.inputs, matrix.format)
