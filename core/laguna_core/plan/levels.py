"""The format that each `--weights` level gives each matrix, and the bytes that result."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from laguna_core.checkpoint.shapes import DrafterShape, ModelShape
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


LEVELS = {"shipped": Level(16, 16, False), "balanced": Level(8, 16, True), "compact": Level(8, 4, True)}


def _narrowed(stored: WeightFormat, bits: int, inputs: int) -> WeightFormat:
    narrow = format_of(bits, stored.group if stored.group in GROUPS else group_for(inputs))
    return narrow if narrow.bits < stored.bits and inputs % narrow.multiple == 0 else stored


class _Matrix(NamedTuple):
    name: str
    outputs: int
    inputs: int
    format: WeightFormat
    copies: int = 1


def _matrices(shape: ModelShape, level: Level, ranks: int = 1) -> Iterator[_Matrix]:
    """Those of the layers, fused as they are loaded."""
    hidden = shape.hidden
    for index, layer in enumerate(shape.layers):
        keys, queries = shape.kv_heads * shape.head_dim, layer.heads * shape.head_dim
        sizes = {"k": keys, "v": keys, "q": queries} | ({"g": layer.heads} if shape.gated else {})
        sizes = {f"self_attn.{name}_proj": size for name, size in sizes.items()}
        runs = [list(run) for _, run in groupby(sizes, layer.format_of)]
        mlp, width = ("mlp.shared_expert", layer.experts.shared_width) if layer.experts else ("mlp", layer.mlp_width)
        for name, outputs, inputs in (
            *((run[0], sum(sizes[name] for name in run), hidden) for run in runs),
            ("self_attn.o_proj", hidden, queries),
            (f"{mlp}.gate_proj", 2 * width, hidden),
            (f"{mlp}.down_proj", hidden, width),
        ):
            yield _Matrix(f"layers.{index}.{name}", outputs, inputs, level.dense(inputs, layer.format_of(name)))
        if experts := layer.experts:
            yield _Matrix(f"layers.{index}.mlp.gate", experts.count * ranks, hidden, PLAIN)
            for name, outputs, inputs in (("gate", 2 * experts.width, hidden), ("down", hidden, experts.width)):
                format = level.expert(experts.format_of(f"{name}_proj"), inputs)
                yield _Matrix(f"layers.{index}.mlp.experts.0.{name}_proj", outputs, inputs, format, experts.count)


@lru_cache
def requantises(shape: ModelShape, level: Level) -> bool:
    """Whether the level changes any of the target's weights."""
    stored = list(_matrices(shape, LEVELS["shipped"]))
    return list(_matrices(shape, level)) != stored or level.dense(shape.hidden, shape.head_format) != shape.head_format


def rounded_share(shape: ModelShape, level: Level) -> float:
    """Of the layers' multiplications for one token, those that `--prefill-bits 8` makes in integers."""
    used = next((layer.experts.per_token for layer in shape.layers if layer.experts), 1)
    costs = [
        (m.outputs * m.inputs * min(m.copies, used), m.format.input_group(m.inputs)) for m in _matrices(shape, level)
    ]
    return sum(cost for cost, group in costs if group) / sum(cost for cost, _ in costs)


def check_packable(shape: ModelShape, drafter: DrafterShape | None) -> None:
    """Refuses a weight that the GPU kernels cannot take. No level changes that, and nor does --tp."""
    for owner, body in (("model", shape), ("drafter", drafter and drafter.body)):
        if body and body.head_dim not in (32, 64, 128):  # 256 overflows a consumer card's shared memory
            raise ModelError(
                f"The {owner}'s head_dim is {body.head_dim}, and the GPU kernels need 32, 64 or 128. "
                "Run it with --dtype float32 or --device cpu, which are far slower."
            )
        for name, _, inputs, format, _ in _matrices(body, LEVELS["shipped"]) if body else ():
            if inputs % format.multiple:
                raise ModelError(
                    f"The {owner}'s weight {name} has {inputs:,} inputs, and the GPU kernels need a multiple of "
                    f"{format.multiple} for {format} weights. Run it with --dtype float32 or --device cpu, which take "
                    "any size but are far slower."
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
        parts = [self.matrix(*m[1:4]) for m in _matrices(shape, self.level) if ".experts." in m.name]
        return tuple(gate_up + down for gate_up, down in zip(parts[::2], parts[1::2], strict=True))

    def drafter(self, shape: DrafterShape) -> int:
        hidden, taps = shape.body.hidden, len(shape.taps)
        return self._stack(shape.body) + self.matrix(hidden, taps * hidden) + (taps + 1) * hidden * 4

    def _stack(self, shape: ModelShape) -> int:
        norms = shape.hidden + 2 * (shape.hidden + shape.head_dim) * len(shape.layers)
        biases = sum(layer.experts.count * self.ranks for layer in shape.layers if layer.experts)
        matrices = _matrices(shape, self.level, self.ranks)
        return 4 * (norms + biases) + sum(m.copies * self.matrix(m.outputs, m.inputs, m.format) for m in matrices)
