"""The emulation of a smaller card really holds. It changes its process, so it gets its own."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from laguna_core.platform.device import activate
from laguna_core.platform.graphs import Graphs
from tests.serve.scripted import serving
from tests.support.emulate import limit_multiprocessors
from tests.support.paths import PYTHONPATH, ROOT
from tests.support.tiny import tiny_laguna

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra.cuda import smid  # noqa: E402


@triton.jit
def _note_multiprocessor(out):
    tl.store(out + tl.program_id(0), smid())


def multiprocessors_of_a_graph(limit):
    """In the order of a real start."""
    limit_multiprocessors(limit)
    activate(torch.device("cuda", 0), None, sharers=1)
    seen = torch.zeros(100_000, dtype=torch.int32, device="cuda")
    _note_multiprocessor[(1,)](seen)
    Graphs().run("note", lambda: _note_multiprocessor[(len(seen),)](seen))
    return len(seen.unique())


@pytest.mark.gpu
def test_a_graph_gets_only_so_many_multiprocessors():
    command = [sys.executable, "-m", "tests.devices.test_emulation"]
    env = os.environ | {"PYTHONPATH": PYTHONPATH}
    assert int(subprocess.check_output(command, cwd=ROOT, env=env)) == 16


def test_a_servers_engine_is_emulated_in_its_own_process(tmp_path):
    tiny_laguna(tmp_path / "model")
    launcher = ("tests.support.emulate", "--link-programs", "2")
    with serving(tmp_path, "-m", tmp_path / "model", "--device", "cpu", launcher=launcher) as server:
        (engine,) = psutil.Process(server.process.pid).children()
        assert tuple(engine.cmdline()[2:5]) == launcher


if __name__ == "__main__":
    print(multiprocessors_of_a_graph(16))
