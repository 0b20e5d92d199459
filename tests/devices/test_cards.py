"""What each kind of GPU is given. The stand-ins refuse a call that torch's own module would."""

import os
import subprocess
import sys
from unittest.mock import Mock, create_autospec

import pytest
import torch
from torch import distributed as dist

from laguna_core.errors import MachineError
from laguna_core.platform import device as devices
from laguna_core.platform import group, pinned
from laguna_core.platform.device import GIB, MIB
from laguna_core.platform.graphs import Graphs
from laguna_kernels.triton_ops.tiles import Card

both = pytest.mark.parametrize("kind", ["cuda", "xpu"])


@both
def test_torch_is_held_to_what_the_card_of_vram_would_leave_it(install, kind):
    module = install(kind)
    devices.activate(torch.device(kind, 1), 16 * GIB)
    fraction, _ = module.set_per_process_memory_fraction.call_args.args
    assert fraction * 24 * GIB == pytest.approx(15 * GIB - 784 * MIB)


@both
def test_a_graph_is_captured_once_and_the_other_vendor_is_never_called(install, monkeypatch, kind):
    install(kind)
    monkeypatch.setattr(torch, "empty", Mock())
    card = torch.device(kind, 1)
    graphs = Graphs(kind)
    work = Mock()
    for _ in range(3):
        devices.SideStream(card).run(lambda: graphs.run("key", work))()
        devices.Timeline(card).mark()()
    assert work.call_count == len(graphs) == 1
    assert not (torch.xpu if kind == "cuda" else torch.cuda).mock_calls


@pytest.mark.parametrize(("kind", "card"), [("cuda", Card(86, 32)), ("xpu", Card(0, 32, intel=True))])
def test_the_kernels_are_told_the_card(install, kind, card):
    install(kind)
    assert devices.kernel_card(torch.device(kind, 0)) == card


@pytest.mark.parametrize(("kind", "variable"), [("cuda", "NCCL_SOCKET_IFNAME"), ("xpu", "CCL_KVS_IFACE")])
def test_ranks_meet_only_over_loopback(monkeypatch, tmp_path, kind, variable):
    monkeypatch.setattr(dist, "init_process_group", create_autospec(dist.init_process_group))
    group.between_cards(tmp_path / "meeting", 1, 2, torch.device(kind, 1))
    assert os.environ[variable] == "lo"


@pytest.mark.parametrize(("kind", "name"), [("cuda", "NCCL"), ("xpu", "XCCL")])
def test_missing_collectives_are_named(monkeypatch, kind, name):
    for each in ("NCCL", "XCCL"):
        monkeypatch.setattr(dist, f"is_{each.lower()}_available", lambda each=each: each != name)
    with pytest.raises(MachineError, match=f"--tp needs {name}"):
        group.check_available(True, kind)
    group.check_available(False, kind)


def test_an_intel_card_reads_memory_that_torch_pinned(monkeypatch):
    plain = torch.empty
    monkeypatch.setattr(torch, "empty", empty := Mock(side_effect=lambda size, dtype, **_: plain(size, dtype=dtype)))
    pinned.release_idle()
    buffers = pinned.PinnedBuffers(5 * MIB, torch.device("xpu", 0), ahead=0)
    address = buffers.take().fill_(7).data_ptr()
    again = buffers.take()
    assert (again.data_ptr(), len(again), again[-1]) == (address, 5 * MIB, 7)
    empty.assert_called_once_with(6 * MIB, dtype=torch.uint8, device="cpu", pin_memory=True)
    del again
    pinned.release_idle()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older ones always round up")
@pytest.mark.parametrize("own", ["", "max_split_size_mb:512"])
def test_exact_pinning_keeps_the_users_allocator_settings(own):
    code = "import torch; from laguna_core.platform.xpu import pin_exactly; pin_exactly(); pin_exactly(); "
    code += "print(torch._C._accelerator_getAllocatorSettings())"
    settings = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTORCH_ALLOC_CONF": own})
    assert settings.decode().strip().split(",") == [*filter(None, [own]), "pinned_max_cached_size_mb:2"]
