"""Today's engine gives the tokens that the first release gave."""

import json
from pathlib import Path

import pytest

from tests.released.workloads import ENGINES, cpu_engine, tokens_of, write_models


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.mark.parametrize("name", ENGINES)
def test_the_recorded_tokens(models, name):
    recorded = json.loads(Path(__file__).with_name("tokens.json").read_text())
    assert tokens_of(cpu_engine(models, name), name) == recorded[name]
