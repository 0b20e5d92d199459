"""What each `--weights` level changes at load, and the bytes that result."""

from dataclasses import dataclass

from laguna_core.checkpoint.shapes import DrafterShape, Experts, ModelShape
from laguna_kernels.matrix import group_for


@dataclass(frozen=True)
class Level:
    """Routers and norms are never quantised, and nothing is made wider than it was stored."""

    dense_bits: int  # attention, dense MLPs, shared experts, the head and the drafter
    expert_bits: int
    host_embedding: bool

    def dense(self, inputs: int) -> int:
        return self.dense_bits if group_for(inputs) else 16

    def expert(self, stored: int, inputs: int) -> int:
        return min(stored, self.expert_bits) if group_for(inputs) >= 64 else stored


LEVELS = {"shipped": Level(16, 16, False), "balanced": Level(8, 16, True), "compact": Level(8, 4, True)}


@dataclass(frozen=True)
class Scale:
    """Counts the bytes that weights take on the device."""

    level: Level
    element: int  # bytes of an unquantised value
    ranks: int = 1  # the shapes are one rank's share, and its routers score the experts of all

    def matrix(self, outputs: int, inputs: int, bits: int | None = None, group: int = 0) -> int:
        bits = bits or self.level.dense(inputs)
        values = -(-outputs // 128) * 128 * inputs  # the kernels pad outputs to their widest tile
        return values * self.element if bits == 16 else values * bits // 8 + 2 * values // (group or group_for(inputs))

    def embedding(self, shape: ModelShape) -> int:
        return shape.vocab * shape.hidden * self.element

    def target(self, shape: ModelShape) -> int:
        embedding = 0 if self.level.host_embedding else self.embedding(shape)
        return embedding + self._stack(shape) + self.matrix(shape.vocab, shape.hidden)

    def drafter(self, shape: DrafterShape) -> int:
        hidden, taps = shape.body.hidden, len(shape.taps)
        return self._stack(shape.body) + self.matrix(hidden, taps * hidden) + (taps + 1) * hidden * 4

    def _stack(self, shape: ModelShape) -> int:
        hidden, total = shape.hidden, shape.hidden * 4
        for layer in shape.layers:
            fused = (layer.heads + 2 * shape.kv_heads) * shape.head_dim + layer.heads * shape.gated
            width = layer.experts.shared_width if layer.experts else layer.mlp_width
            total += self.matrix(fused, hidden) + self.matrix(hidden, layer.heads * shape.head_dim)
            total += self.matrix(2 * width, hidden) + self.matrix(hidden, width) + 2 * (hidden + shape.head_dim) * 4
            total += self._experts(layer.experts, hidden) if layer.experts else 0
        return total

    def _experts(self, experts: Experts, hidden: int) -> int:
        one = sum(
            self.matrix(outputs, inputs, self.level.expert(experts.bits, inputs), experts.group)
            for outputs, inputs in ((2 * experts.width, hidden), (hidden, experts.width))
        )
        scored = experts.count * self.ranks
        return experts.count * one + 4 * scored + self.matrix(scored, hidden, 16)
