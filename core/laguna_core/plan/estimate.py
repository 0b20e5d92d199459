"""A speed estimate for one sequence on a GPU: the bytes that a pass must read, over the card's bandwidth."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

from laguna_core.checkpoint.shapes import DrafterShape, LayerShape, ModelShape
from laguna_core.kv.layout import pages_for
from laguna_core.plan.levels import LEVELS, Scale
from laguna_core.plan.plan import Plan, layout_of
from laguna_kernels.formats import PLAIN

PUBLISHED_TOKENS_PER_PASS = 3.8  # with up to seven drafts
LAYER_FIXED_MS = 1.2 / 40  # what no bandwidth removes: 1.2 ms for XS's 40 layers, with consumer tiles on an H200
CYCLE_EXPERT_SPREAD = 39 / 8  # a cycle's 8 rows touch about 39 of XS's experts in a layer, where one row touches 8
SHORT_CONTEXT = 1024
LOAD_SPREAD = 1.02  # a log-normal load with this deviation has the Gini coefficient reported for XS, 0.53


@dataclass(frozen=True)
class Estimate:
    context: int
    step_bytes: int
    step_ms: float
    plain_tok_s: float
    cycle_bytes: int  # DFlash's pass, if there is one, and the target's over 8 rows
    cycle_ms: float
    speculative_tok_s: float | None  # at the published acceptance, which only DFlash has
    miss_rate: float = 0.0  # of the experts that a pass needs


def estimate_speed(
    shape: ModelShape,
    drafter: DrafterShape | None,
    plan: Plan,
    bytes_per_second: float,
    context: int = SHORT_CONTEXT,
    link_bytes_per_second: float = math.inf,
) -> Estimate:
    """Attention reads at most the pool. Moving pages to and from the host is not counted, but experts are."""
    layout, context = layout_of(plan, shape, drafter), min(context, plan.max_context)
    scale = Scale(LEVELS[plan.weights], layout.dtype.itemsize)
    cache = pages_for(min(context, plan.kv_pool_tokens)) * layout.page.size + _window_bytes(scale, shape, context)
    step = _weight_bytes(scale, shape, 1) + cache
    cycle, layers = _weight_bytes(scale, shape, CYCLE_EXPERT_SPREAD) + cache, len(shape.layers)
    missed, fetch_ms = 0.0, 0.0
    if experts := plan.experts:
        missed = miss_rate(experts.capacity(pages_for(context) + layout.window_pages(context)) / experts.count)
        fetch_ms = 1000 * missed * experts.per_token * experts.row_bytes / link_bytes_per_second
    step_ms = 1000 * step / bytes_per_second + layers * LAYER_FIXED_MS + fetch_ms
    if drafter is not None:
        head = scale.head(shape)  # the target's, read a second time
        cycle += (
            Scale(LEVELS[plan.drafter_weights], scale.element).drafter(drafter)
            + head
            + _window_bytes(scale, drafter.body, context)
        )
        layers += len(drafter.body.layers)
    cycle_ms = 1000 * cycle / bytes_per_second + layers * LAYER_FIXED_MS + CYCLE_EXPERT_SPREAD * fetch_ms
    speculative = 1000 * PUBLISHED_TOKENS_PER_PASS / cycle_ms if drafter else None
    return Estimate(context, step, step_ms, 1000 / step_ms, cycle, cycle_ms, speculative, missed)


def miss_rate(resident: float) -> float:
    """When this share of the experts, the most used ones, is on the device. Keeping the recent ones may do better."""
    return 0.0 if resident >= 1 else 1 - NormalDist().cdf(NormalDist().inv_cdf(resident) + LOAD_SPREAD)


def _weight_bytes(scale: Scale, shape: ModelShape, spread: float) -> int:
    """Everything but the embedding and the experts that no row is routed to."""
    touched = replace(shape, layers=tuple(_touched(layer, spread) for layer in shape.layers))
    embedding = 0 if scale.level.host_embedding else scale.embedding(shape)
    return scale.target(touched) - embedding - _router_bytes(scale, touched) + _router_bytes(scale, shape)


def _touched(layer: LayerShape, spread: float) -> LayerShape:
    if (experts := layer.experts) is None:
        return layer
    return replace(layer, experts=replace(experts, count=min(round(spread * experts.per_token), experts.count)))


def _router_bytes(scale: Scale, shape: ModelShape) -> int:
    return sum(scale.matrix(layer.experts.count, shape.hidden, PLAIN) for layer in shape.layers if layer.experts)


def _window_bytes(scale: Scale, shape: ModelShape, context: int) -> int:
    positions = sum(min(layer.window, context) for layer in shape.layers if layer.window)
    return positions * 2 * shape.kv_heads * shape.head_dim * scale.element
