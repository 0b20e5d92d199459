"""The simulated reuse has the figures that it claims, and reaches the pool."""

import pytest

from laguna_core.bench.reuse import NEW_TO_LAST, simulated_picks, simulated_reuse
from tests.support.engines import cold, engine_for, random_tokens, request


def test_picks_are_as_new_as_was_measured():
    picks = [set(row) for row in simulated_picks(200, 30_000, 1008).tolist()]
    assert {len(row) for row in picks} == {1008}
    for tokens, share in NEW_TO_LAST:
        earlier = set().union(*picks[199 - tokens : 199])
        assert len(picks[199] - earlier) / 1008 == pytest.approx(share, abs=0.005)
    assert 2 <= len(set().union(*picks[192:])) / 1008 < 2.3


def test_it_lowers_the_miss_rate_until_it_ends(small):
    engine = engine_for(small, kv_pool=1024)
    each = request(random_tokens(3000), 60)
    own = engine.generate(cold(each))
    with simulated_reuse(engine, 3000, 60):
        assert engine.generate(cold(each)).stats.kv_miss_rate < own.stats.kv_miss_rate / 2
    assert engine.generate(cold(each)).stats.kv_misses == own.stats.kv_misses
