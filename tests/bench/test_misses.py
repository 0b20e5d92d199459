"""`laguna bench --misses`, on a tiny checkpoint whose experts do not all stay on the device."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest

from laguna_core.bench import misses, random_keys
from laguna_core.load import load, prepare, prepare_synthetic
from laguna_core.settings import Sampling, Settings
from laguna_core.speculate.width import WidthControl
from tests.bench.test_command import bench
from tests.support.engines import recording_batches, with_expert_cache
from tests.support.tiny import tiny_drafter, tiny_laguna


def test_it_reports_the_misses_of_each_kind_of_reply(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny_laguna(tmp_path / "model", num_experts=16)
    monkeypatch.setattr("laguna_cli.bench.misses.prepare", lambda settings: with_expert_cache(prepare(settings), 4))
    result = bench(tmp_path / "model", "--misses", "--context", "32", "--tokens", "32", "--max-context", "128")
    assert result.exit_code == 0, result.output
    assert "acceptance is simulated" in result.stdout
    result = bench(
        tmp_path / "model", "--misses", "--context", "32", "--tokens", "32", "--max-context", "128", "--json"
    )
    (row,) = json.loads(result.stdout)["misses"]
    assert 0 < row["miss_rate"] < 1
    assert row["experts_on_gpu"] < 1
    assert row["equals_plain"]


def test_random_keys_stand_in_for_the_middle_of_a_long_prompt(tmp_path, monkeypatch):
    def small_card(settings):
        setup = with_expert_cache(prepare_synthetic(settings), 4)
        return setup.with_plan(replace(setup.plan, chunk=64))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny_laguna(tmp_path / "model", num_experts=16)
    monkeypatch.setattr("laguna_cli.bench.misses.prepare_synthetic", small_card)
    monkeypatch.setattr(random_keys, "_random_records", filled := Mock(wraps=random_keys._random_records))
    flags = ("--context", "200", "--tokens", "32", "--max-context", "256")
    result = bench(tmp_path / "model", "--misses", "--synthetic", "--skip-prefill", *flags)
    assert result.exit_code == 0, result.output
    assert filled.called


def test_it_is_refused_where_nothing_can_miss(small):
    result = bench(small, "--misses")
    assert result.exit_code == 2
    assert "--vram" in result.stderr


@pytest.fixture
def replies_beside_dflash(tmp_path, monkeypatch):
    """The drafted reply and the rejected one, each with its cycles. A draft costs an eighth of a step, as on a GPU."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(WidthControl, "_cost", lambda self, sequences, drafts: 1 + drafts / 8)
    tiny_laguna(tmp_path / "model", num_experts=16)
    tiny_drafter(tmp_path / "drafter", tmp_path / "model")
    settings = Settings(model=str(tmp_path / "model"), drafter=str(tmp_path / "drafter"), device="cpu", max_context=256)
    engine = load(with_expert_cache(prepare(settings), 4))
    engine.tune(overlap=True)
    batches = recording_batches(engine)
    replies = []
    timed = misses.timed

    def watched(*arguments, **named):
        batches.clear()
        result = timed(*arguments, **named)
        replies.append((result[0], [batch.decode for batch in batches if batch.decode]))
        return result

    monkeypatch.setattr(misses, "timed", watched)
    assert misses.measure_misses(engine, 96, 96, Sampling(), "uniform").experts_on_gpu < 1
    assert engine.tune().overlap
    return replies[-2:]


def test_beside_dflash_the_scripted_drafts_are_accepted_as_published(replies_beside_dflash):
    (drafted, cycles), _ = replies_beside_dflash
    assert drafted.stats.tokens_per_pass > 2.5  # three drafts a pass would give 2.8
    assert all(cycle.drafting for cycle in cycles if cycle.blocks[0].count > 1)


def test_beside_dflash_wrong_drafts_are_given_up_as_its_own_would_be(replies_beside_dflash):
    _, (_, cycles) = replies_beside_dflash
    assert 0 < sum(cycle.drafting for cycle in cycles) < len(cycles) / 8
