"""A paged KV file and a hot set of experts that release 354c39b wrote open whole.

The KV file holds one turn with the model of `chat_model.py`, in a pool of 512 tokens under the `scored` policy.
`paged.json` has that release's replies after it had restored the file into a pool of 1,024, which holds all of it.
"""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch

from laguna_core.model.experts.hot_set import HotSet
from tests.released.chat_model import build
from tests.support.engines import engine_for, request

FILES = Path(__file__).parent / "stores"
TURNS = json.loads((FILES / "paged.json").read_text())


def text(length, factor):
    return tuple(30 + (at * at * factor + 7 * at) % 350 for at in range(length))


@pytest.mark.parametrize("pool", [512, 1024])
@pytest.mark.parametrize("released", TURNS, ids=lambda each: each["turn"])
def test_a_paged_kv_file_goes_on_as_it_did(tmp_path, monkeypatch, released, pool):
    build(tmp_path)
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "kv"
    path.write_bytes(lzma.decompress((FILES / "paged.kv.safetensors.xz").read_bytes()))
    engine = engine_for("./model", kv_pool=pool, kv_bits=8, max_context=2048)
    context = engine.open_context()

    restored = engine.restore_context(context, path)
    assert restored.tokens == 609
    assert restored.ids[:600] == text(600, 3)

    prompt = restored.ids + text(5, 5) if released["turn"] == "next" else text(600, 3)
    reply = engine.generate(request(prompt, 4, context, temperature=1.0, logprobs=0))
    assert reply.stats.cached_tokens == released["cached"]
    same = 4 if pool == 1024 else 1  # past the pool, only the prompt's last rows see every key
    assert list(reply.token_ids[:same]) == released["tokens"][:same]
    assert [each.logprob for each in reply.logprobs[:same]] == pytest.approx(released["logprobs"][:same], abs=2e-3)


def test_a_hot_set_is_found_and_has_every_count(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "laguna" / "experts"
    folder.mkdir(parents=True)
    shutil.copy(FILES / "f7543c60901b817e.safetensors", folder)
    counts = torch.arange(24).view(3, 8) * 7 % 11
    assert HotSet("released 0/1", 3, 8).earlier.tolist() == counts.tolist()
