"""Which part of a model each rank holds, as shapes. Imports no torch."""

from dataclasses import replace
from functools import lru_cache

from laguna_core.checkpoint.shapes import DrafterShape, LayerShape, ModelShape
from laguna_core.errors import UsageError
from laguna_core.settings import MAX_RANKS

LEAST_GROUP = 32  # a rank's part of an MLP is whole quantisation groups


def sizes_for(shape: ModelShape, drafter: DrafterShape | None) -> list[int]:
    """The numbers of ranks that can share the model and its drafter."""
    models = [shape, *([drafter.body] if drafter else [])]
    return [1, *(ranks for ranks in range(2, MAX_RANKS + 1) if all(_divides(model, ranks) for model in models))]


def check_size(shape: ModelShape, drafter: DrafterShape | None, ranks: int) -> None:
    if ranks > 1 and ranks not in (sizes := sizes_for(shape, drafter)):
        raise UsageError(
            f"--tp {ranks} does not divide this model: every rank takes an equal part of its {shape.kv_heads} KV "
            f"heads, its experts and its MLPs. Give --tp {' or '.join(map(str, sizes))}."
        )


@lru_cache
def model_share(shape: ModelShape, ranks: int) -> ModelShape:
    """One rank's heads, MLP columns and experts. The embedding, the head and the routers stay whole."""
    layers = tuple(_layer_share(layer, ranks) for layer in shape.layers)
    return replace(shape, kv_heads=shape.kv_heads // ranks, layers=layers)


def drafter_share(shape: DrafterShape | None, ranks: int) -> DrafterShape | None:
    return shape and replace(shape, body=model_share(shape.body, ranks))


def _layer_share(layer: LayerShape, ranks: int) -> LayerShape:
    experts = layer.experts and replace(
        layer.experts, count=layer.experts.count // ranks, shared_width=layer.experts.shared_width // ranks
    )
    return replace(layer, heads=layer.heads // ranks, mlp_width=layer.mlp_width // ranks, experts=experts)


def _divides(shape: ModelShape, ranks: int) -> bool:
    experts = [layer.experts for layer in shape.layers if layer.experts]
    widths = [*(layer.mlp_width for layer in shape.layers), *(each.shared_width for each in experts)]
    counts = [shape.kv_heads, *(each.count for each in experts)]
    for layer in shape.layers:  # a quantised matrix is cut between its blocks
        width = layer.experts.shared_width if layer.experts else layer.mlp_width
        inputs = {"o_proj": layer.heads * shape.head_dim, "down_proj": width}
        if any(inputs.get(name.split(".")[-1], 0) % (ranks * format.multiple) for name, format in layer.formats):
            return False
    return not any(count % ranks for count in counts) and not any(width % (ranks * LEAST_GROUP) for width in widths)
