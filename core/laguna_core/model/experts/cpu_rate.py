"""How fast this machine's CPU computes a model's experts, measured without the model or a GPU."""

import time
from functools import partial

import torch

from laguna_core.checkpoint.shapes import ModelShape
from laguna_core.model.experts.cache import placed
from laguna_core.plan.levels import Level
from laguna_kernels.cpu.workers import Workers
from laguna_kernels.formats import WeightFormat
from laguna_kernels.layout import OFFSET_UNIT, Mailbox, Mlp
from laguna_kernels.matrix import Matrix

POOL_BYTES = 384 << 20  # more than a processor's caches hold
REQUEST_BYTES = 24 << 20  # so that Python's part of a request is small
SECONDS = 0.3


def link_only_formats(shape: ModelShape, level: Level) -> set[WeightFormat]:
    """The formats of this model's experts whose sums cannot be made exact, and which the CPU therefore leaves alone."""
    formats = (each for layer in _formats(shape, level) for each in layer[:2])
    return {each for each in formats if each.grid(short=True) is None}


def cpu_rate(shape: ModelShape, level: Level, threads: int) -> float:
    """Bytes of experts a second, from RAM and for one row. 0 if the CPU can compute none of them."""
    from laguna_kernels.triton_ops import packing

    unusable = link_only_formats(shape, level)
    usable = [layer for layer in _formats(shape, level) if unusable.isdisjoint(layer[:2])]
    if not usable or not threads:
        return 0.0
    gate_format, down_format, width = usable[0]
    generator = torch.Generator().manual_seed(0)
    gate = Matrix(*gate_format.random((1, width, shape.hidden), 0.02, generator), gate_format)
    down = Matrix(*down_format.random((1, shape.hidden, width), 0.02, generator), down_format)
    gate_up = packing.pack(packing.interleave(gate, gate), torch.bfloat16)
    expert = Mlp(gate_up, packing.pack(down, torch.bfloat16)).with_grids()
    raw = expert.as_bytes()[0]
    each_request = -(-REQUEST_BYTES // len(raw))
    pool = raw.repeat(1 + POOL_BYTES // REQUEST_BYTES * each_request)
    homes = (torch.arange(len(raw), len(pool), len(raw)) // OFFSET_UNIT).view(-1, each_request, 1)

    mailbox = Mailbox.of(partial(torch.empty, dtype=torch.uint8), 1, each_request, shape.hidden)
    workers = Workers(mailbox, [placed(expert, pool)], 0, threads)
    x = torch.randn(1, shape.hidden, generator=generator).bfloat16()
    shares = torch.ones(each_request, 1)
    began = time.perf_counter()
    requests = 0
    while time.perf_counter() < began + SECONDS:
        workers.compute(0, x, homes[requests % len(homes)], shares)
        requests += 1
    seconds = time.perf_counter() - began
    workers.stop()
    return requests * each_request * len(raw) / seconds


def _formats(shape: ModelShape, level: Level) -> list[tuple[WeightFormat, WeightFormat, int]]:
    """For each layer that has experts: the formats of gate and down as they are loaded, and the width."""
    return [
        (
            level.expert(layer.experts.format_of("gate_proj"), shape.hidden),
            level.expert(layer.experts.format_of("down_proj"), layer.experts.width),
            layer.experts.width,
        )
        for layer in shape.layers
        if layer.experts
    ]
