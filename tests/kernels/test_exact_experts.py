"""The CPU's workers and the Triton kernels give an expert the bits of their torch twin."""

import time
from functools import partial

import psutil
import pytest
import torch

from laguna_core.model.experts.cache import placed
from laguna_kernels.block_formats import NVFP4
from laguna_kernels.cpu import build
from laguna_kernels.cpu.workers import Workers
from laguna_kernels.formats import PLAIN, Grid, Integer
from laguna_kernels.layout import OFFSET_UNIT, Mailbox, Mlp, Routing
from laguna_kernels.matrix import Matrix
from laguna_kernels.reference.exact import exact_expert, exact_swiglu, on_grid
from tests.kernels.test_block_formats import drawn
from tests.kernels.test_products import matrix, routers
from tests.support.backends import DEVICE, DTYPE, ON_GPU, assert_near, rows_of

KINDS = ["4/128", "4/32", "8/128", "8/32", "Q4_K", "Q5_K", "Q6_K", "Q8_0"]
HIDDEN, WIDTH = (2048, 512) if ON_GPU else (256, 256)


def draw(kind, *shape):
    if "/" not in kind:
        return drawn(kind, *shape)[0]
    bits, group = map(int, kind.split("/"))
    return matrix(*shape, bits=bits, group=group)


def expert(kind, hidden=HIDDEN, width=WIDTH):
    return draw(kind, 1, width, hidden), draw(kind, 1, width, hidden), draw(kind, 1, hidden, width)


def hard_rows(count, hidden=HIDDEN):
    """Long tails, and in the first row sums that are as large as a grid allows."""
    x = torch.randn(count, hidden) * torch.randn(count, hidden).exp()
    x[0] = torch.where(torch.rand(hidden) < 0.9, 1.99, x[0].abs() / 999)
    return x.bfloat16()


def by_the_twin(matrices, x, shares):
    return exact_expert(x.cpu(), *(each.map(lambda tensor: tensor[0].cpu()) for each in matrices), shares.cpu())


def packed(ops, matrices):
    gate, up, down = matrices
    return Mlp(ops.pack_gated(gate, up), ops.pack(down)).with_grids()


def workers_for(experts, threads, path=None):
    """Workers that find the expert at the offset 1."""
    raw = experts.as_bytes()[0].cpu()
    memory = torch.cat([raw.new_zeros(OFFSET_UNIT), raw])
    mailbox = Mailbox.of(partial(torch.empty, dtype=torch.uint8), 16, 2, experts.down.outputs)
    return Workers(mailbox, [placed(experts, memory)], 0, threads, path), memory


@pytest.mark.parametrize("path", build.PATHS)
@pytest.mark.parametrize(("kind", "sizes"), [*((kind, ()) for kind in KINDS), ("4/64", (192, 64)), ("8/32", (96, 32))])
def test_the_workers_give_the_twins_bits(ops, kind, sizes, path):
    if path not in build.usable_paths():
        pytest.skip(f"this processor lacks {path}")
    matrices = expert(kind, *sizes)
    x = on_grid(hard_rows(11, *sizes[:1]), matrices[0].format.grid(short=False)).bfloat16()
    shares = torch.rand(2, len(x))
    choice = torch.arange(len(x)) % 2
    homes = torch.stack([choice == 0, choice == 1]).long()
    expected = by_the_twin(matrices, x, (shares * homes).sum(0))
    for threads in (1, 3):
        workers, _memory = workers_for(packed(ops[1], matrices), threads, path)
        assert torch.equal(workers.compute(0, x, homes, shares)[choice, range(len(x))], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_give_the_twins_bits(exact_ops, kind):
    matrices = expert(kind)
    routed = packed(exact_ops, matrices)
    shared = packed(exact_ops, [each.map(lambda tensor: tensor[0]) for each in matrices])
    for rows in (1, 8, 16, 40) if ON_GPU else (3,):
        x = on_grid(hard_rows(rows), routed.gate_up.grid).to(DEVICE, DTYPE)
        routing = Routing(torch.zeros(1, rows, dtype=torch.int32, device=DEVICE), torch.rand(1, rows, device=DEVICE))
        actual = exact_ops.experts(x, routing, routed, shared, False)[0]
        assert torch.equal(actual.bfloat16().cpu(), by_the_twin(matrices, x, routing.weights[0]))


@pytest.mark.parametrize("kind", ["4/128", "8/128"])
def test_rows_that_are_multiplied_as_integers_give_the_twins_bits(exact_ops, kind):
    matrices = expert(kind)
    routed = packed(exact_ops, matrices)
    shared_matrices = [each.map(lambda tensor: tensor[0]) for each in expert("8/128")]
    shared = packed(exact_ops, shared_matrices)
    gate, up, down = (each.dense(torch.float32) for each in shared_matrices)
    (router,) = routers([exact_ops], HIDDEN, 1, 1)
    router.gains.fill_(1)
    for rows in (1, 3, 8, 16, 40) if ON_GPU else (6, 17):
        residual = hard_rows(rows).float().to(DEVICE)
        parts = torch.zeros_like(residual)[None]
        x, routing = exact_ops.route(residual, parts, router, rows_of(rows, (0, 0, rows, 0)), routed.gate_up.grid)
        expected = by_the_twin(matrices, x, routing.weights[0])
        expected_shared = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T

        x.zero_()  # only its digits may be read
        actual = exact_ops.experts(x, routing, routed, shared, False)
        assert torch.equal(actual[0].bfloat16().cpu(), expected)
        assert_near(actual[1], expected_shared, 0.012)


@pytest.mark.parametrize("grid", [Grid(128, 14), Grid(128, 14, 17), Grid(32, 14, 16)])
def test_the_norm_rounds_to_the_grid(exact_ops, grid):
    residual = hard_rows(3, 384).float().to(DEVICE)
    parts = torch.zeros_like(residual)[None]
    (router,) = routers([exact_ops], 384, 4, 2)
    rows = rows_of(3, (0, 0, 3, 0))
    plain, _ = exact_ops.route(residual, parts, router, rows)
    rounded, _ = exact_ops.route(residual, parts, router, rows, grid)
    assert torch.equal(rounded.float(), on_grid(plain, grid))
    assert not torch.equal(rounded.bfloat16(), plain.bfloat16())


@pytest.mark.parametrize("kind", KINDS)
def test_the_twin_is_near_plain_floats(kind):
    torch.manual_seed(0)
    matrices = expert(kind)
    gate, up, down = (each.dense(torch.float32)[0].cpu() for each in matrices)
    x = hard_rows(4).float()
    expected = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    assert_near(by_the_twin(matrices, on_grid(x, matrices[0].format.grid(short=False)), torch.ones(4)), expected, 0.005)


@pytest.mark.parametrize("kind", KINDS)
def test_a_grid_moves_its_inputs_less_than_bfloat16_does(kind):
    torch.manual_seed(0)
    x = torch.randn(64, 2048) * torch.randn(64, 2048).exp()
    rounded = x.bfloat16().float()
    grid = draw(kind, 32, 256).format.grid(short=False)
    assert (on_grid(x, grid) - rounded).norm() < 0.25 * (rounded - x).norm()


@pytest.mark.parametrize(("kind", "largest_code"), [("4/128", 8), ("8/128", 128), ("Q5_K", 159), ("Q6_K", 32)])
@pytest.mark.parametrize("short", [False, True])
def test_no_sum_on_a_grid_passes_24_bits(kind, largest_code, short):
    format = draw(kind, 32, 256).format
    grid = format.grid(short)
    x = torch.linspace(0.5, 2, 3000)[:, None].repeat(1, grid.size)
    x[:, 0] = 1.99
    x[:, 1:9] = 2.0 ** -torch.arange(6.0, 14)
    for run in on_grid(x, grid).mul(2**20).long():
        step = min(value & -value for value in run.tolist() if value)
        assert run[-min(format.group, grid.size) :].sum() * largest_code <= step * 2**24


def test_swiglu_is_accurate_from_end_to_end():
    gate = torch.linspace(-79, 100, 100_001)
    expected = torch.nn.functional.silu(gate.double())
    torch.testing.assert_close(exact_swiglu(gate, torch.ones(())).double(), expected, rtol=5e-6, atol=0)


@pytest.mark.parametrize("format", [PLAIN, NVFP4])
def test_formats_whose_sums_round_stay_on_the_gpu(ops, format):
    exact = Matrix(*Integer(4, 128).random((1, 256, 256), 1.0, torch.Generator()), Integer(4, 128))
    other = Matrix(*format.random((1, 256, 256), 1.0, torch.Generator()), format)
    assert packed(ops[1], (exact, exact, exact)).exact
    assert not packed(ops[1], (exact, exact, other)).exact


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(ops, bad):
    workers, _memory = workers_for(packed(ops[1], expert("4/128")), 2)
    x = hard_rows(2)
    x[1, 5] = bad
    out = workers.compute(0, x, torch.tensor([[1, 1], [0, 0]]), torch.ones(2, 2))[0]
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


def test_idle_workers_sleep(ops):
    process = psutil.Process()
    before = {thread.id for thread in process.threads()}
    workers, _memory = workers_for(packed(ops[1], expert("4/128")), 3)
    threads = [psutil.Process(thread.id) for thread in process.threads() if thread.id not in before]
    threads = [thread for thread in threads if thread.name() == "laguna-experts"]
    assert len(threads) == 3
    deadline = time.monotonic() + 20
    while any(thread.status() != psutil.STATUS_SLEEPING for thread in threads):
        assert time.monotonic() < deadline
    workers.stop()
    assert not any(thread.is_running() for thread in threads)


def test_a_compiler_that_fails_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(build.BuildError, match="false failed"):
        build.library.__wrapped__("portable")
