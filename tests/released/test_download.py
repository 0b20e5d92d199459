"""`download/` is the listing and the branch that the first release wrote for `laguna pull` of SmolLM2-135M."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from laguna_core.checkpoint.download import fetch_metadata, fetch_weights, identity, is_cached, locate

REPO, COMMIT = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"


@pytest.mark.parametrize("model", ["smol-135m", REPO, f"{REPO}@{COMMIT}"])
def test_its_cache_is_found_whole_and_used_offline(tmp_path, monkeypatch, model):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    storage = shutil.copytree(Path(__file__).with_name("download"), tmp_path / f"models--{REPO.replace('/', '--')}")
    listing, snapshot = storage / "laguna" / f"{COMMIT}.json", storage / "snapshots" / COMMIT
    written, location = listing.read_bytes(), locate(model)
    snapshot.mkdir(parents=True)
    for name in json.loads(written)["files"]:
        (snapshot / name).write_text("{}")  # nothing but the listing says that these are all
    assert fetch_metadata(location) == snapshot and not is_cached(location)
    (snapshot / "model.safetensors").touch()
    assert is_cached(location) and fetch_weights(location, pytest.fail) == snapshot
    assert identity(location, snapshot) == f"{REPO}@{COMMIT}" and listing.read_bytes() == written
    (snapshot / "special_tokens_map.json").unlink()
    assert not is_cached(location)
