"""The kernels of the expert cache against their torch twins, through the cache itself."""

import random

import pytest
import torch

from laguna_core.model.experts import cache as module
from laguna_core.model.experts.cache import ExpertCache
from laguna_core.plan.experts import ExpertPlan
from laguna_core.platform import pinned
from tests.kernels.test_products import mlps, routing_for
from tests.support.backends import DEVICE, ON_GPU, randn

COUNT, LAYERS = (40, 4) if ON_GPU else (7, 2)


def cached(ops, layers, capacity):
    sizes = tuple(sum(t[0].nbytes for w in (each.gate_up, each.down) for t in (w.data, w.scales)) for each in layers)
    plan = ExpertPlan(COUNT, 1, sizes, sum(sizes), capacity * sum(sizes), COUNT)
    cache = ExpertCache(ops, plan, None)
    for number, each in enumerate(layers):
        cache.load(number, 0, each)
    cache.resize(capacity)
    return cache


@pytest.mark.parametrize("registered", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_fetches_are_the_twins_and_no_bit_changes(ops, monkeypatch, registered):
    monkeypatch.setattr(module, "STREAM_FROM", 5)
    monkeypatch.setattr(module, "_succeeded", lambda future: True)  # or the twins could differ in their host rows
    if not registered:
        monkeypatch.setattr(pinned, "_reaches_registered", lambda device: False)
        pinned.release_idle()
    twins = [mlps(ops, COUNT, hidden=128, width=128, bits=(4, 8)[layer % 2], group=128) for layer in range(LAYERS)]
    shared, chance = mlps(ops, hidden=128, width=128), random.Random(0)
    whole = [[pair[side] for pair in twins] for side in (0, 1)]
    caches = [cached(each, layers, COUNT - 1) for each, layers in zip(ops, whole, strict=True)]
    steps = [(0, 1, False), (3, 2, False), (2, 5, True), (1, 1, False)]
    steps += [
        (chance.randrange(COUNT - 3), chance.choice((1, 8, 30, 200)), chance.random() < 0.3) for _ in range(60 * ON_GPU)
    ]
    for pages, rows, prefill in steps:
        x, routing = randn(rows, 128), routing_for(rows, COUNT, 2)
        for side, cache in enumerate(caches):
            cache.make_room(pages)
            cache.arena[: pages * cache.plan.page_bytes] = 255
            with cache.prefilling(rows * prefill, last=True):
                actual = [cache.multiply(n, x, routing, shared[side], prefill) for n in range(LAYERS)]
            expected = [ops[side].experts(x, routing, each, shared[side], prefill) for each in whole[side]]
            assert all(map(torch.equal, actual, expected)), (side, pages, rows, prefill)
            cache.publish_counts()
        for name in ("places", "stamps", "uses"):
            assert getattr(caches[0], name).tolist() == getattr(caches[1], name).tolist()
    torch.zeros(1, device=DEVICE).item()
    assert caches[0].counts.tolist() == caches[1].counts.tolist() and caches[0].counts[1] > 0
