"""The trial at start-up of whether the CPU really gives this card's bits."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from laguna_core.model.experts.cache import ExpertCache, placed
from laguna_kernels.layout import Mlp, Routing
from laguna_kernels.reference.exact import on_grid

TRIAL_ROWS = 16
EXTREME_BYTES = (0x00, 0x80, 0xFF)  # every format's largest codes are made of one of these


def share_if_equal(cache: ExpertCache, shared: Mapping[int, Mlp]) -> None:
    """Gives the CPU its share of the misses, or sets `cache.problem`. `shared` is each layer's shared expert."""
    if cache.computes:
        kinds = {(each.gate_up.format, each.down.format): layer for layer, each in cache.weights.items() if each.exact}
        if not all(_agree(cache, layer, shared[layer]) for layer in kinds.values()):
            cache.problem = cache.problem or "its results differ from this GPU's"
    cache.share()


def _agree(cache: ExpertCache, layer: int, shared: Mlp) -> bool:
    """Runs the same few experts once from the device, and once through the mailbox as a cycle's misses go."""
    ops = cache.ops
    routed = cache.weights[layer]
    table = cache.tables[layer]
    on_device = _trial_experts(cache, layer)
    on_host = on_device.cpu()
    choices = len(on_device)
    x = _trial_rows(routed).to(ops.device, ops.dtype)
    chosen = torch.arange(choices, dtype=torch.int32, device=ops.device)[:, None].repeat(1, TRIAL_ROWS)
    routing = Routing(chosen, torch.full_like(chosen, 0.3, dtype=torch.float32))

    def offsets(experts: Tensor) -> Tensor:
        each = torch.zeros_like(table.offsets)
        each[:choices] = each.new_tensor([cache.memory.offset_of(expert) for expert in experts]) - table.span[0]
        return each

    traffic = cache.memory.traffic
    traffic = traffic._replace(
        absent=torch.ones_like(traffic.absent),
        cpu_cost=torch.ones_like(traffic.cpu_cost),
        spill=torch.zeros_like(traffic.spill),
        counts=torch.zeros_like(traffic.counts),
    )
    absent = replace(
        table,
        offsets=offsets(on_host),
        homes=offsets(on_host),
        sources=offsets(on_device),
        places=torch.full_like(table.places, -1),
        pinned=torch.zeros_like(table.pinned),
        scores=torch.zeros_like(table.scores),
        uses=torch.zeros_like(table.uses),
        memory=replace(cache.memory, traffic=traffic),
    )
    by_gpu = ops.experts(x, routing, routed, shared, False, absent)
    ops.fetch_experts(x, routing, absent, False, True)
    by_cpu = ops.experts(x, routing, routed, shared, False, absent)
    equal = torch.equal(by_gpu.bfloat16(), by_cpu.bfloat16())
    if cache.timed_out:  # a late worker must end while the experts that it reads are still here
        cache.drop_workers("its answers do not reach this GPU")
    return equal


def _trial_experts(cache: ExpertCache, layer: int) -> Tensor:
    """uint8 [choices, bytes]: copies of one of the model's experts, the last few with the largest codes throughout."""
    routed = cache.weights[layer]
    experts = routed.as_bytes().repeat(cache.plan.per_token, 1)
    for expert, byte in zip(experts[1:], EXTREME_BYTES, strict=False):
        extreme = placed(routed, expert)
        extreme.gate_up.data.view(torch.uint8).fill_(byte)
        extreme.down.data.view(torch.uint8).fill_(byte)
    return experts


def _trial_rows(routed: Mlp) -> Tensor:
    """Rows with long tails, and rows whose sums are as large as their grid allows while their last bits still count."""
    assert routed.gate_up.grid is not None
    noise = torch.randn(2, TRIAL_ROWS, routed.gate_up.inputs, generator=torch.Generator().manual_seed(0))
    x = noise[0] * noise[1].exp()
    x[::2] = torch.where(noise[1, ::2] < 1.3, 1.99, noise[0, ::2].abs() / 999)
    x[::4] *= -1
    return on_grid(x, routed.gate_up.grid)
