"""Today's engine gives the tokens that the first release gave."""

import json
from pathlib import Path

import pytest

from tests.released.workloads import ENGINES, cpu_engine, tokens_of, write_models


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.mark.parametrize(("name", "overlap"), [*((name, True) for name in ENGINES), ("8-bit", False)])
def test_the_recorded_tokens(models, name, overlap):
    recorded = json.loads(Path(__file__).with_name("tokens.json").read_text())
    engine = cpu_engine(models, name)
    engine.tune(overlap=overlap)
    assert tokens_of(engine, name) == recorded[name]
