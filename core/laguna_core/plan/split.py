"""Which part of a model each rank holds, as shapes. Imports no torch."""

from dataclasses import replace
from functools import lru_cache

from laguna_core.checkpoint.shapes import DrafterShape, LayerShape, ModelShape
from laguna_core.errors import UsageError
from laguna_core.settings import MAX_RANKS

LEAST_GROUP = 32  # a rank's part of an MLP is whole quantisation groups


def sizes_for(shape: ModelShape, drafter: DrafterShape | None) -> list[int]:
    """The numbers of ranks that can share the model and its drafter."""
    models = [shape] if drafter is None else [shape, drafter.body]
    several = [ranks for ranks in range(2, MAX_RANKS + 1) if all(_divides(model, ranks) for model in models)]
    return [1, *several]


def check_size(shape: ModelShape, drafter: DrafterShape | None, ranks: int) -> None:
    if ranks == 1:
        return
    sizes = sizes_for(shape, drafter)
    if ranks not in sizes:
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
    if shape is None:
        return None
    return replace(shape, body=model_share(shape.body, ranks))


def _layer_share(layer: LayerShape, ranks: int) -> LayerShape:
    experts = layer.experts
    if experts is not None:
        experts = replace(experts, count=experts.count // ranks, shared_width=experts.shared_width // ranks)
    return replace(layer, heads=layer.heads // ranks, mlp_width=layer.mlp_width // ranks, experts=experts)


def _divides(shape: ModelShape, ranks: int) -> bool:
    if shape.kv_heads % ranks:
        return False
    return all(_divides_layer(layer, shape.head_dim, ranks) for layer in shape.layers)


def _divides_layer(layer: LayerShape, head_dim: int, ranks: int) -> bool:
    if layer.experts and layer.experts.count % ranks:
        return False
    width = layer.experts.shared_width if layer.experts else layer.mlp_width
    if width % (ranks * LEAST_GROUP):
        return False
    split_inputs = {"o_proj": layer.heads * head_dim, "down_proj": width}
    for module, format in layer.formats:  # a quantised matrix is cut between its blocks
        inputs = split_inputs.get(module.rpartition(".")[2], 0)
        if inputs % (ranks * format.multiple):
            return False
    return True
