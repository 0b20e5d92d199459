"""A speed estimate for one sequence on a GPU: the bytes that a pass must read, over the rates that were measured."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

from laguna_core.checkpoint.shapes import DrafterShape, LayerShape, ModelShape
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.plan.experts import ExpertPlan
from laguna_core.plan.levels import LEVELS, Scale
from laguna_core.plan.plan import Plan, layout_of
from laguna_kernels.formats import PLAIN

PUBLISHED_TOKENS_PER_PASS = 3.8  # with up to seven drafts
LAYER_FIXED_MS = 1.2 / 40  # what no bandwidth removes: 1.2 ms for XS's 40 layers, with consumer tiles on an H200
CYCLE_EXPERT_SPREAD = 39 / 8  # a cycle's 8 rows touch about 39 of XS's experts in a layer, where one row touches 8
SHORT_CONTEXT = 1024
LOAD_SPREAD = 1.02  # a log-normal load with this deviation has the Gini coefficient reported for XS, 0.53


@dataclass(frozen=True)
class Rates:
    """In bytes a second."""

    memory: float  # the card's own
    link: float = math.inf  # from pinned memory to the card
    cpu: float = 0.0  # of experts that the CPU's threads compute; 0 if they compute none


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
    shape: ModelShape, drafter: DrafterShape | None, plan: Plan, rates: Rates, context: int = SHORT_CONTEXT
) -> Estimate:
    """Missed experts are counted, but not KV that is read from RAM, and not reading from disk."""
    layout = layout_of(plan, shape, drafter)
    scale = Scale(plan.level, layout.dtype.itemsize)
    context = min(context, plan.max_context)
    kv_bytes = _attention_bytes(layout, context) + _window_bytes(scale, shape, context)

    missed = 0.0
    miss_ms = 0.0
    if experts := plan.experts:
        pages = pages_for(context) + layout.window_pages(context)
        missed = miss_rate(plan.experts_on_gpu(pages))
        miss_ms = 1000 * missed * experts.per_token * experts.row_bytes / _miss_bytes_per_second(experts, rates)

    step_bytes = _weight_bytes(scale, shape, spread=1) + kv_bytes
    step_ms = _pass_ms(step_bytes, len(shape.layers), rates) + miss_ms

    cycle_bytes = _weight_bytes(scale, shape, CYCLE_EXPERT_SPREAD) + kv_bytes
    cycle_layers = len(shape.layers)
    if layout.drafter is not None:
        cycle_bytes += Scale(LEVELS[plan.drafter_weights], scale.element).drafter(layout.drafter)
        cycle_bytes += scale.head(shape)  # the target's, read a second time
        cycle_bytes += _window_bytes(scale, layout.drafter.body, context)
        cycle_layers += len(layout.drafter.body.layers)
    cycle_ms = _pass_ms(cycle_bytes, cycle_layers, rates) + CYCLE_EXPERT_SPREAD * miss_ms

    return Estimate(
        context=context,
        step_bytes=step_bytes,
        step_ms=step_ms,
        plain_tok_s=1000 / step_ms,
        cycle_bytes=cycle_bytes,
        cycle_ms=cycle_ms,
        speculative_tok_s=1000 * PUBLISHED_TOKENS_PER_PASS / cycle_ms if layout.drafter else None,
        miss_rate=missed,
    )


def miss_rate(resident: float) -> float:
    """When this share of the experts, the most used ones, is on the device. Keeping the recent ones may do better."""
    if resident >= 1:
        return 0.0
    normal = NormalDist()
    return 1 - normal.cdf(normal.inv_cdf(resident) + LOAD_SPREAD)


def _miss_bytes_per_second(experts: ExpertPlan, rates: Rates) -> float:
    """The CPU and the link work side by side, and the link takes only pinned experts if the CPU can take the rest."""
    if not rates.cpu:
        return rates.link
    together = rates.cpu + rates.link
    unpinned = experts.on_host - experts.pinned
    if not unpinned:
        return together
    return min(together, rates.cpu * experts.on_host / unpinned)


def _pass_ms(size: int, layers: int, rates: Rates) -> float:
    return 1000 * size / rates.memory + layers * LAYER_FIXED_MS


def _weight_bytes(scale: Scale, shape: ModelShape, spread: float) -> int:
    """Everything but the embedding and the experts that no row is routed to."""
    touched = replace(shape, layers=tuple(_touched(layer, spread) for layer in shape.layers))
    embedding = 0 if scale.level.host_embedding else scale.embedding(shape)
    return scale.target(touched) - embedding - _router_bytes(scale, touched) + _router_bytes(scale, shape)


def _touched(layer: LayerShape, spread: float) -> LayerShape:
    experts = layer.experts
    if experts is None:
        return layer
    count = min(round(spread * experts.per_token), experts.count)
    return replace(layer, experts=replace(experts, count=count))


def _router_bytes(scale: Scale, shape: ModelShape) -> int:
    return sum(scale.matrix(layer.experts.count, shape.hidden, PLAIN) for layer in shape.layers if layer.experts)


def _attention_bytes(layout: Layout, context: int) -> int:
    """Of the full-attention layers, on the card."""
    pages = pages_for(context)
    if not layout.overflows(context):
        return pages * layout.page.size
    return min(pages_for(layout.attended), layout.pool_pages) * layout.page.size + pages * layout.sketch_bytes


def _window_bytes(scale: Scale, shape: ModelShape, context: int) -> int:
    positions = sum(min(layer.window, context) for layer in shape.layers if layer.window)
    return positions * 2 * shape.kv_heads * shape.head_dim * scale.element
