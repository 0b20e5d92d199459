"""The pinned shapes account for every published byte, and equal the published configs."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from laguna_core.checkpoint import download
from laguna_core.checkpoint.config import parse_model, read_drafter, read_model
from laguna_core.checkpoint.pins import PINS
from laguna_core.checkpoint.reader import open_model
from laguna_core.checkpoint.tensors import drafter_tensors, model_tensors, payload_bytes
from laguna_kernels.formats import PLAIN


def unquantised(shape):
    layers = [replace(x, experts=x.experts and replace(x.experts, format=PLAIN), formats=()) for x in shape.layers]
    return replace(shape, layers=tuple(layers))


@pytest.mark.parametrize(
    ("name", "count", "size"),
    [("xs", 60_545, 23_889_444_000), ("xs-bf16", 30_513, 66_885_234_176), ("s", 72_961, 71_898_444_992)],
)
def test_table_gives_the_published_bytes(name, count, size):
    table = model_tensors(PINS[name].shape)
    assert (len(table), payload_bytes(table), PINS[name].size) == (count, size, size)


@pytest.mark.parametrize(("name", "gigabytes"), [("xs-nvfp4", 21.6), ("s-nvfp4", 99.7)])
def test_nvfp4_tables_give_the_published_sizes(name, gigabytes):
    """With the other's choice for its shared experts, XS would take 21.7 GB and S 99.2."""
    size = payload_bytes(model_tensors(PINS[name].shape))
    assert (size, round(size / 1e9, 1)) == (PINS[name].size, gigabytes)


def test_drafter_tables_give_the_published_sizes():
    xs, s = (drafter_tensors(PINS[name].drafter_shape) for name in ("xs", "s"))
    assert (len(xs), round(payload_bytes(xs) / 1e6), round(payload_bytes(s) / 1e7)) == (58, 924, 223)


def test_pins_equal_the_published_configs(shared):
    xs = read_model(shared / "reference/xs-2.1-int4")
    assert payload_bytes(model_tensors(xs)) == 23_889_444_000
    assert xs == PINS["xs"].shape
    assert unquantised(xs) == PINS["xs-bf16"].shape == unquantised(PINS["xs-nvfp4"].shape)
    assert read_drafter(shared / "reference/xs-2.1-dflash", xs) == PINS["xs"].drafter_shape
    later = json.loads((shared / "reference/s-2.1/config.json").read_text())
    assert parse_model(later) == unquantised(PINS["s-nvfp4"].shape)
    later["max_position_embeddings"] = 262_144
    later["rope_parameters"]["full_attention"] |= {"factor": 32.0, "attention_factor": None}
    assert parse_model(later) == unquantised(PINS["s"].shape)


def test_s_is_planned_as_its_pinned_revision():
    shape = PINS["s"].shape
    yarn = shape.layers[0].rope.yarn
    assert (shape.max_positions, yarn.factor, round(yarn.attention_factor, 5)) == (262_144, 32, 1.34657)


@pytest.mark.parametrize("name", ["smol", "smol-135m"])
def test_smol_sizes_equal_their_tables(name):
    assert payload_bytes(model_tensors(PINS[name].shape)) == PINS[name].size


@pytest.mark.hub
def test_smol_opens_with_its_pinned_shape():
    folder = download.fetch_weights(download.locate("smol-135m"))
    checkpoint = open_model(folder, read_model(folder))
    assert checkpoint.shape == PINS["smol-135m"].shape
    assert checkpoint.tensor("lm_head.weight").equal(checkpoint.tensor("model.embed_tokens.weight"))


def test_planning_and_downloading_need_no_torch():
    modules = ", ".join(f"laguna_core.checkpoint.{name}" for name in ("config", "pins", "download", "hub", "tensors"))
    code = f"import sys; sys.path[:0] = {sys.path!r}; import {modules}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
