"""The memory plan as a function."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laguna_core.checkpoint.pins import PINS
from laguna_core.errors import MachineError
from laguna_core.plan import setup
from laguna_core.plan.memory import GIB, MIB, Machine, layout_of, plan_memory
from laguna_core.platform.device import usable_ram, usable_vram
from laguna_core.settings import KV_POLICIES, WEIGHT_LEVELS, Settings
from tests.support.builds import pin_of

SEEDED = settings(max_examples=60, derandomize=True, deadline=None)
CARDS = st.none() | st.integers(1024, 30_000).map(lambda size: size * MIB) | st.integers(24, 141).map(GIB.__mul__)
MACHINES = st.builds(Machine, CARDS, st.integers(1, 24).map(GIB.__mul__) | st.integers(24, 512).map(GIB.__mul__))
FLAGS = st.builds(
    Settings,
    model=st.sampled_from(["xs", "xs", *PINS]),
    dtype=st.sampled_from(["auto", "auto", "float32"]),
    weights=st.sampled_from(["auto", *WEIGHT_LEVELS]),
    max_context=st.none() | st.integers(2, 8192) | st.integers(2, 262_144),
    kv_pool=st.none() | st.integers(512, 300_000),
    kv_bits=st.sampled_from([None, 8, 16]),
    kv_policy=st.sampled_from(KV_POLICIES),
    concurrency=st.sampled_from([1, 2, 32, 128]),
).filter(lambda flags: (flags.max_context or 0) <= PINS[flags.model].shape.max_positions)
RTX_3090 = Machine(usable_vram(24 * GIB), 32 * GIB)


def plan_for(machine, flags):
    pin = PINS[flags.model]
    return plan_memory(machine, pin.shape, pin.drafter_shape if flags.drafter == "auto" else None, flags)


def follow(advice, flags):
    pairs = re.findall(r"--([a-z-]+) (\w+)", advice)
    optional = {"kv-bits", "kv-pool", "max-context"}
    values = {name: (None if text == "auto" else int(text)) if name in optional else text for name, text in pairs}
    assert values
    return replace(flags, **{name.replace("-", "_"): value for name, value in values.items()})


@SEEDED
@given(MACHINES, FLAGS)
def test_a_plan_stays_in_budget_and_obeys_the_flags_or_names_some_that_fit(machine, flags):
    plan, pin = plan_for(machine, flags), PINS[flags.model]
    assert plan == plan_for(machine, flags)
    if not plan.fits:
        cause, _, advice = plan.problem.partition("It would fit with")
        assert re.search(r"needs [\d.]+ GiB of V?RAM and [\d.]+ GiB is available", cause)
        assert plan_for(machine, follow(advice, flags)).fits if advice else "smaller model" in cause
        return
    assert plan.vram_bytes <= (machine.vram or 0) and plan.host_bytes <= machine.host
    assert min([*plan.parts.values(), *plan.host_parts.values()]) >= 0
    assert flags.weights in ("auto", plan.weights) and flags.kv_bits in (None, plan.kv_bits)
    assert flags.max_context in (None, plan.max_context) and plan.kv_pool_tokens <= plan.max_context
    assert not flags.kv_pool or 0 <= plan.kv_pool_tokens - min(flags.kv_pool, plan.max_context) < 64
    layout = layout_of(plan, pin.shape, pin.drafter_shape)
    if experts := plan.experts:
        absent = experts.count - experts.capacity(plan.pages)
        assert experts.floor <= experts.count - absent and experts.host_rows_for(absent) <= experts.on_host
        assert experts.arena_bytes == sum(plan.parts[name] for name in ("experts", "rings", "pool"))
    assert plan.pages >= layout.sequence_pages and 1 <= plan.slots <= flags.concurrency
    assert plan.host_pages >= layout.max_pages * layout.pages_out


@SEEDED
@given(MACHINES, FLAGS)
def test_concurrency_changes_only_the_room_and_takes_a_third_of_the_free_ram_at_most(machine, flags):
    one, many = plan_for(machine, replace(flags, concurrency=1)), plan_for(machine, flags)
    room = {name: getattr(one, name) for name in ("slots", "pages", "host_pages", "experts", "parts", "host_parts")}
    assert replace(many, **room) == one
    if one.fits:
        least = one.host_bytes - one.host_parts["shared prefixes"] - one.host_parts["suspended rows"]
        assert many.host_bytes - many.host_parts["shared prefixes"] - least <= (machine.host - least) / 3


@pytest.mark.parametrize(
    ("model", "card", "ram", "exact"),
    [("xs", 8, 32, 32), ("xs", 12, 32, 64), ("xs", 16, 32, 128), ("xs", 24, 32, 256), ("xs", 24, 16, 256),
     ("s", 24, 96, 32)],
)  # fmt: skip
def test_what_each_card_gets(model, card, ram, exact):
    plan = plan_for(Machine(usable_vram(card * GIB), usable_ram(ram * GIB)), Settings(model=model))
    assert (plan.fits, plan.weights, plan.max_context) == (True, "balanced", 262_144)
    assert plan.kv_pool_tokens >= exact * 1024


def test_a_short_context_keeps_every_expert_on_24_gib_and_a_desktop_costs_a_few():
    free, desktop = (plan_for(replace(RTX_3090, vram=RTX_3090.vram - lost), Settings(model="xs")) for lost in (0, GIB))
    assert free.experts.capacity(16_384 // 64 + 63) == 256
    assert (desktop.weights, desktop.kv_pool_tokens) == ("balanced", 262_144) and desktop.experts.capacity(100) > 246


def test_a_batch_takes_only_what_it_can_use_of_a_large_card():
    assert plan_for(Machine(139 * GIB, 128 * GIB), Settings(model="xs", concurrency=32)).vram_bytes < 50 * GIB


def test_a_plan_names_a_level_only_if_it_changes_weights():
    shapes = pin_of("Q4_K_M").shape, PINS["xs"].shape
    named = [plan_memory(RTX_3090, shape, None, Settings()).summary().partition(", 8-bit KV")[0] for shape in shapes]
    assert named == ["weights as stored, embedding in RAM", "balanced weights"]


def test_a_gpu_gets_the_same_small_drafter_at_every_level():
    plans = [plan_for(Machine(80 * GIB, 128 * GIB), Settings(model="xs", weights=level)) for level in WEIGHT_LEVELS]
    assert [plan.parts["drafter"] // MIB for plan in plans] == [448] * 3
    assert plan_for(Machine(None, 512 * GIB), Settings(model="xs")).drafter_weights == "shipped"


@pytest.mark.parametrize(("level", "size"), [("shipped", 23_226), ("balanced", 21_150), ("compact", 17_700)])
def test_the_size_of_each_level(level, size):
    parts = plan_for(Machine(80 * GIB, 128 * GIB), Settings(model="xs", weights=level)).parts
    assert (parts["weights"] + parts["drafter"]) / MIB == pytest.approx(size, rel=0.005)


@pytest.mark.parametrize(
    ("model", "vram", "most"),
    [("xs", 23 * GIB, 48), ("xs", 79 * GIB, 48), ("xs", 139 * GIB, 48), ("smol-135m", None, 8)],
)
def test_many_sequences_leave_the_host_room(model, vram, most):
    plan = plan_for(Machine(vram, 128 * GIB), Settings(model=model, concurrency=32))
    assert plan.slots > 1 and plan.host_bytes - plan.host_parts["shared prefixes"] < most * GIB


def test_what_cannot_fit_is_refused_before_any_download(monkeypatch):
    monkeypatch.setattr(setup, "measure", lambda device, vram: replace(RTX_3090, host=4 * GIB))
    monkeypatch.setattr(setup, "fetch_metadata", lambda location: pytest.fail("a download began"))
    with pytest.raises(
        MachineError, match=r"xs does not fit.* of RAM and 4\.0 GiB is available.*would fit with --weights"
    ):
        setup.prepare(Settings(model="xs", device="cpu", weights="shipped"))
