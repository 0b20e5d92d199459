import pytest

from tests.support.tiny import FULL, SLIDING, tiny_drafter, tiny_laguna

LAYERS = {
    "num_hidden_layers": 3,
    "num_attention_heads_per_layer": [6, 8, 6],
    "layer_types": [FULL, SLIDING, FULL],
    "mlp_layer_types": ["dense", "sparse", "dense"],
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_laguna(folder, quantised=False, **LAYERS)
    return folder


@pytest.fixture(scope="session")
def drafter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    tiny_drafter(folder, tiny)
    return folder
