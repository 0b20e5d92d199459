"""The profile's accounting, with no GPU: its passes run on the torch back end, and no kernel is timed."""

import pytest

from laguna_core.bench import profile
from laguna_core.bench.speed import profile_context
from tests.support.engines import engine_for


@pytest.mark.parametrize("pool", [None, 512])
def test_every_op_of_a_pass_gets_its_line(small, monkeypatch, pool):
    monkeypatch.setattr(profile, "_timeline", lambda run, *before: [step() for step in (run, *before, run)][:0])
    engine = engine_for(small, kv_pool=pool)
    monkeypatch.setattr(type(engine.runner.ops), "launch", None, raising=False)
    profiles = profile_context(engine, 1024, profile.Ceilings(1e9, 1e12))
    lines = {line.op: line for line in next(iter(profiles.values()))}
    if pool:
        assert lines["page_mass"].bytes and lines["move_pages"].calls
    else:
        head = engine.runner.target.head
        assert len(profiles) == 3 and lines["store"].calls == 2 and lines["full attention"].bytes
        assert lines[f"linear {head.inputs} to {head.outputs}, 16-bit"].bytes >= head.data.nbytes
