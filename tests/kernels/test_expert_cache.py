"""The kernels of the expert cache against their torch twins, through the cache itself and the CPU's real workers."""

import random
from dataclasses import replace

import pytest
import torch

from laguna_core.errors import MachineError
from laguna_core.model.experts import cache as module
from laguna_core.model.experts import trial
from laguna_core.model.experts.cache import ExpertCache
from laguna_core.model.experts.host_rows import HostRows
from laguna_core.plan.experts import ExpertPlan
from laguna_core.platform import pinned
from laguna_kernels.cpu import workers
from laguna_kernels.formats import Grid
from laguna_kernels.layout import ON_CPU
from laguna_kernels.reference.exact import on_grid
from tests.kernels.test_products import mlps, routing_for
from tests.support.backends import DEVICE, DTYPE, ON_GPU, randn

COUNT, CHOICES, LAYERS = (24, 4, 8) if ON_GPU else (6, 2, 4)
SIZE = 512 if ON_GPU else 128  # an expert's two sides
RUN_LAYERS = range(2 if ON_GPU else 1)


@pytest.fixture(autouse=True)
def small_and_repeatable(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "STREAM_FROM", 5)
    monkeypatch.setattr(HostRows, "next_is_ready", False)  # or the twins could differ in their host rows
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def layers_for(ops):
    """For each back end, its layers of routed experts and its shared expert."""
    widths = (4, 8) if ON_GPU else (4,)
    routed = [
        mlps(ops, COUNT, hidden=SIZE, width=SIZE, bits=widths[at % len(widths)], group=128) for at in range(LAYERS)
    ]
    shared = mlps(ops, hidden=SIZE, width=SIZE)
    return [([pair[side].with_grids() for pair in routed], shared[side]) for side in range(len(ops))]


def cached(ops, layers, threads, unpinned):
    sizes = tuple(sum(tensor[0].nbytes for tensor in each.tensors) for each in layers)
    arena = (COUNT - 1) * sum(sizes)
    plan = ExpertPlan(COUNT, CHOICES, sizes, sum(sizes), arena, COUNT - unpinned, unpinned // 2, -(-unpinned // 2))
    cache = ExpertCache(ops, plan, None, SIZE, 256, threads)
    for number, each in enumerate(layers):
        cache.load(number, 0, each)
    cache.start()
    cache.share()
    return cache


def rows_for(count):
    coarse_enough_for_both = on_grid(randn(count, SIZE), Grid(128, 14, 17))
    return coarse_enough_for_both.to(DTYPE)


def check_steps(sides, steps, threads, unpinned):
    """Gives how many experts the CPU computed. A step is KV pages, rows, whether it prefills, and a CPU cost."""
    caches = [cached(ops, layers, threads, unpinned) for ops, layers, _ in sides]
    on_cpu = 0
    for pages, rows, prefill, cpu_cost in steps:
        x = rows_for(rows)
        routing = routing_for(rows, COUNT, CHOICES)
        for cache, (ops, layers, shared) in zip(caches, sides, strict=True):
            cache.make_room(pages)
            cache.arena[: pages * cache.plan.page_bytes] = 255
            cache.memory.traffic.cpu_cost.fill_(cpu_cost if threads else 0)
            if prefill:
                with cache.prefilling(rows, last=True):
                    actual = [cache.multiply(layer, x, routing, shared, True) for layer in RUN_LAYERS]
            else:
                actual = []
                for layer in RUN_LAYERS:
                    cache.memory.traffic.link_cost.fill_(0.5)  # a GPU would measure it
                    actual.append(cache.multiply(layer, x, routing, shared, False))
            for layer, out in zip(RUN_LAYERS, actual, strict=True):
                expected = ops.experts(x, routing, layers[layer], shared, prefill)
                assert torch.equal(out.bfloat16(), expected.bfloat16()), (layer, pages, rows, prefill)
            cache.publish_counts()
        twin, kernels = caches
        assert torch.equal(twin.places, kernels.places)
        assert torch.equal(twin.uses, kernels.uses)
        assert torch.equal(twin.sources == ON_CPU, kernels.sources == ON_CPU)
        torch.testing.assert_close(twin.scores, kernels.scores)
        twin.scores.copy_(kernels.scores)  # a fused multiply and add may differ in its last bit
        on_cpu += int((kernels.sources == ON_CPU).sum())
    assert twin.read_counts() == pytest.approx(kernels.read_counts(), rel=1e-4)
    assert twin.read_counts()[1] > 0
    return on_cpu


@pytest.mark.parametrize(
    ("threads", "unpinned", "registered"),
    [
        pytest.param(0, 0, True, marks=pytest.mark.gpu),
        (2, 0, True),
        (0, COUNT, True),
        (3, COUNT - 2, True),
        pytest.param(2, 0, False, marks=pytest.mark.gpu),
    ],
)
def test_fetches_are_the_twins_and_no_bit_changes(ops, exact_ops, monkeypatch, threads, unpinned, registered):
    if not registered:
        monkeypatch.setattr(pinned, "_reaches_registered", lambda device: False)
        pinned.release_idle()
    steps = [(0, 1, False, 0.13), (2, 4, False, 0.31), (2, 3, True, 0.2), (1, 5, True, 0.2), (2, 1, False, 1.7)]
    chance = random.Random(0)
    for _ in range(30 * ON_GPU):
        rows = chance.choice((1, 1, 8, 30))
        steps.append((chance.randrange(COUNT - 12), rows, chance.random() < 0.3, chance.uniform(0.02, 1)))
    sides = [(each, *layers) for each, layers in zip(ops, layers_for(ops), strict=True)]
    on_cpu = check_steps(sides, steps, threads, unpinned)
    assert (on_cpu > 0) == (threads > 0)


@pytest.mark.parametrize("prefill", [False, True])
def test_dead_workers_are_an_error_and_not_a_hang(exact_ops, monkeypatch, prefill):
    [(layers, shared)] = layers_for([exact_ops])
    cache = cached(exact_ops, layers, threads=1, unpinned=COUNT)
    cache.make_room(2)
    cache.memory.traffic.cpu_cost.fill_(0.01)
    cache.memory.traffic.link_cost.fill_(1.0)
    with cache.prefilling(4, last=False):
        routing = routing_for(4, COUNT, CHOICES)
        routing.experts.copy_(cache.places[0].argsort()[:CHOICES, None])  # the absent ones first
        cache.places.tolist()  # waits for the device
        cache.read_counts()
        cache.workers.stop()
        cache.memory.traffic.patience.fill_(50)
        out = cache.multiply(0, rows_for(4), routing, shared, prefill).cpu()
    assert prefill or out.isnan().any()
    with pytest.raises(MachineError, match="gave up"):
        cache.read_counts()


@pytest.mark.parametrize("differs", [False, True])
def test_a_cpu_that_rounds_otherwise_is_left_out(exact_ops, monkeypatch, differs):
    if differs:
        describe = workers._matrix
        coarser = lambda weight: replace(weight, grid=weight.grid._replace(bits=weight.grid.bits - 1))  # noqa: E731
        monkeypatch.setattr(workers, "_matrix", lambda weight: describe(coarser(weight)))
    if not ON_GPU:
        monkeypatch.setattr(trial, "TRIAL_ROWS", 4)
    [(layers, shared)] = layers_for([exact_ops])
    cache = cached(exact_ops, layers, threads=2, unpinned=0)
    trial.share_if_equal(cache, dict.fromkeys(range(LAYERS), shared))
    assert cache.computes != differs
    assert (cache.memory.traffic.cpu_cost.to(DEVICE).item() == 0) == differs


def test_a_mailbox_that_fails_its_trial_leaves_the_link(exact_ops, monkeypatch):
    monkeypatch.setattr(trial, "TRIAL_ROWS", 4)
    [(layers, shared)] = layers_for([exact_ops])
    cache = cached(exact_ops, layers, threads=2, unpinned=0)
    cache.workers.stop()
    cache.memory.traffic.patience.fill_(50)
    trial.share_if_equal(cache, dict.fromkeys(range(LAYERS), shared))
    assert "do not reach" in cache.problem
    assert not cache.computes
    assert cache.read_counts()[1] == 0
