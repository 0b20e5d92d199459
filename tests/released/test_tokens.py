"""Today's engine gives the tokens that the first release gave, and the logits that were recorded for its kernels."""

import json
from pathlib import Path

import pytest
import torch

from tests.released.workloads import ENGINES, cpu_engine, gpu_hashes, tokens_of, write_models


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


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "vram"), [*((name, None) for name in ENGINES), ("8-bit", 16 << 30)])
def test_the_recorded_logits(name, vram):
    """With `vram`, four experts in ten are on the host."""
    import triton

    if (torch.cuda.get_device_capability(), triton.__version__) != ((9, 0), "3.6.0"):
        pytest.skip("they were recorded on sm_90 with Triton 3.6.0")
    assert gpu_hashes(name, vram=vram) == json.loads(Path(__file__).with_name("logits-sm90.json").read_text())[name]
