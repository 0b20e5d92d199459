"""The forward pass that Laguna, Llama and the DFlash drafter share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from laguna_core.checkpoint.shapes import Experts, ModelShape, Rope
from laguna_core.model.experts.cache import ExpertCache
from laguna_core.model.rope import attention_factor, frequencies
from laguna_core.platform.group import Group
from laguna_kernels.formats import Grid
from laguna_kernels.layout import Cache, Heads, Mlp, Queries, Router, Routing, Rows, Weight
from laguna_kernels.ops import Ops

LayerHook = Callable[[int, Tensor], object]
Attend = Callable[[Queries, Cache, Rows], Tensor]


@dataclass(frozen=True)
class Moe:
    shape: Experts
    router: Router
    routed: Mlp | None
    number: int  # among the layers that have experts


@dataclass(frozen=True)
class Layer:
    input_norm: Tensor
    projections: tuple[Weight, ...]  # keys, values, queries and gates: one weight, unless their formats differ
    heads: Heads
    rope: Rope
    output: Weight
    mlp_norm: Tensor  # its router's too
    mlp: Mlp  # the dense MLP, or the shared expert
    moe: Moe | None


class Stack:
    """Decoder layers and their final norm. In a `group`, the shape and the layers are this rank's share."""

    def __init__(self, ops: Ops, shape: ModelShape, layers: Sequence[Layer], norm: Tensor, group: Group | None) -> None:
        self.experts: ExpertCache | None = None  # for layers that have no `routed` of their own
        self.group = group
        self.ops = ops
        self.shape = shape
        self.layers = layers
        self.norm = norm
        self._frequencies = {layer.rope: frequencies(layer.rope).to(ops.device) for layer in layers}

    def angles(self, rows: Rows) -> dict[Rope, Tensor]:
        return {rope: self.ops.angles(table, attention_factor(rope), rows) for rope, table in self._frequencies.items()}

    def forward(
        self,
        residual: Tensor,
        rows: Rows,
        caches: Sequence[Cache],
        on_output: LayerHook | None = None,
        attend: Attend | None = None,
    ) -> Tensor:
        """Final-normed hidden states [rows, hidden]. Writes each layer's keys and values to its cache.

        `on_output` sees the residual after each layer. A prefill may give an `attend` in place of the op.
        """
        ops = self.ops
        eps = self.shape.norm_eps
        angles = self.angles(rows)
        x = ops.add_norm(residual, None, self.layers[0].input_norm, eps)
        next_norms = [*(layer.input_norm for layer in self.layers[1:]), self.norm]
        for index, (layer, cache, next_norm) in enumerate(zip(self.layers, caches, next_norms, strict=False)):
            x = ops.project(x, layer.projections, rows.prefill)
            queries = ops.store(x, layer.heads, angles[layer.rope], cache, rows)
            del x
            x = (attend or ops.attend)(queries, cache, rows)
            del queries  # a chunk's activations are large, and the experts need the room
            x = self._across_ranks(ops.linear(x, layer.output, rows.prefill))
            if layer.moe is None:
                x = ops.add_norm(residual, x, layer.mlp_norm, eps)
                x = ops.mlp(x, layer.mlp, rows.prefill)
            else:
                x, routing = ops.route(residual, x, layer.moe.router, rows, self._grid(layer.moe, rows))
                x = self._experts(layer.moe, layer.mlp, x, routing, rows)
            x = self._across_ranks(x)
            x = ops.add_norm(residual, x, next_norm, eps)
            if on_output is not None:
                on_output(index, residual)
        return x

    def _grid(self, moe: Moe, rows: Rows) -> Grid | None:
        """What a cycle's experts need their inputs to lie on, whether or not any is absent."""
        if rows.prefill:
            return None
        if moe.routed is not None:
            return moe.routed.gate_up.grid
        assert self.experts is not None
        return self.experts.weights[moe.number].gate_up.grid

    def _experts(self, moe: Moe, shared: Mlp, x: Tensor, routing: Routing, rows: Rows) -> Tensor:
        if self.group is not None:
            local = routing.experts - self.group.rank * moe.shape.count
            local.masked_fill_(local >= moe.shape.count, -1)  # another rank's, as are those below zero
            routing = replace(routing, experts=local.clamp_(min=-1), partial=True)
        if moe.routed is None:
            assert self.experts is not None
            return self.experts.multiply(moe.number, x, routing, shared, rows.prefill)
        return self.ops.experts(x, routing, moe.routed, shared, rows.prefill)

    def _across_ranks(self, parts: Tensor) -> Tensor:
        """Each rank's sum becomes one part, so that all ranks add the same terms in the same order."""
        if self.group is None:
            return parts
        if len(parts) == 1:
            return self.group.gather(parts[0])
        total = parts.new_zeros(parts.shape[1:], dtype=torch.float32)
        self.ops.add_norm(total, parts, self.norm, 1.0)  # torch's sum would depend on the number of rows
        return self.group.gather(total)


@dataclass(frozen=True)
class Target:
    embedding: Tensor
    stack: Stack
    head: Weight

    def embed(self, tokens: Tensor) -> Tensor:
        return self.stack.ops.embed(self.embedding, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary]."""
        parts = self.stack.ops.linear(hidden, self.head, prefill=False)
        return parts[0] if len(parts) == 1 else sum(parts[1:], parts[0])
