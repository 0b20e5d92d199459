"""`laguna bench --misses`, on a tiny checkpoint whose experts do not all stay on the device."""

import json
from dataclasses import replace
from unittest.mock import Mock

from laguna_core.bench import random_keys
from laguna_core.load import prepare, prepare_synthetic
from tests.bench.test_command import bench
from tests.support.engines import with_expert_cache
from tests.support.tiny import tiny_laguna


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
