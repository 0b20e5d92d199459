"""Fixtures for these tests."""

import json
from dataclasses import replace

import pytest

from laguna_core.checkpoint.pins import PINS
from laguna_core.checkpoint.synthetic import write_checkpoint, write_drafter
from tests.support.terminal import user

__all__ = ["user"]


@pytest.fixture
def doctor(user):
    """Runs with no network and an empty cache, and holds every report to the contract."""
    user.env |= {"HF_HUB_CACHE": str(user.folder / "hub"), "HF_HUB_OFFLINE": "1"}

    def run(*arguments):
        done = user.run("doctor", "--json", *arguments)
        report = json.loads(done.stdout)
        checks = {check["name"]: check for check in report["checks"]}
        assert all(set(check) == {"name", "status", "detail", "fix"} for check in checks.values())
        assert all(check["fix"] for check in checks.values() if check["status"] in ("warn", "fail"))
        assert done.returncode == (3 if any(check["status"] == "fail" for check in checks.values()) else 0)
        run.report = report
        return checks, report["plan"]

    return run


@pytest.fixture
def model(tmp_path):
    """A small random Laguna that thinks by default, with its drafter in the folder beside it."""
    xs = PINS["xs"]
    full, sliding = (replace(layer, heads=2, mlp_width=128, experts=None) for layer in xs.shape.layers[:2])
    shape = replace(xs.shape, vocab=512, hidden=128, kv_heads=1, layers=(full, sliding))
    body = replace(shape, layers=(replace(xs.drafter_shape.body.layers[0], heads=2, mlp_width=128),) * 2)
    write_checkpoint(tmp_path / "model", shape, "cpu", shard_bytes=400_000)
    write_drafter(tmp_path / "drafter", replace(xs.drafter_shape, body=body, taps=(0, 1)), shape, "cpu")
    return tmp_path / "model"
