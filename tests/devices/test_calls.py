"""What each kind of GPU is asked to do, call by call."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import ANY, Mock, call, create_autospec

import pytest
import torch
from torch import distributed as dist

from laguna_core import load
from laguna_core.errors import MachineError
from laguna_core.parallel.follower import join
from laguna_core.platform import device as devices
from laguna_core.platform import group, pinned
from laguna_core.platform.device import GIB, MIB
from laguna_core.platform.graphs import Graphs
from laguna_core.platform.machine import measure
from laguna_core.settings import Settings
from laguna_kernels.triton_ops.tiles import Card

both = pytest.mark.parametrize("kind", ["cuda", "xpu"])


@both
def test_streams(install, kind):
    module, card = install(kind), torch.device(kind, 1)
    devices.Timeline(card).mark()()
    devices.SideStream(card).run(lambda: module.mock_calls.append("work"))()
    main = module.current_stream.return_value
    assert main.mock_calls == [call.record_event(), call.record_event().synchronize()]
    assert [each for each in module.mock_calls if not str(each).startswith("call.current_stream().")] == [
        call.current_stream(card),
        call.Stream(card, priority=-1),
        call.current_stream(card),
        call.Stream().wait_stream(main),
        call.stream(module.Stream.return_value),
        "work",
        call.Stream().record_event(),
        call.Stream().record_event().wait(),
    ]


@both
def test_a_graph_is_captured_once_and_then_replayed_and_the_workspace_stays(install, monkeypatch, kind):
    class Block:
        def __init__(self, size, **_):
            module.mock_calls.append(f"take {size}")

        def __del__(self):
            module.mock_calls.append("free")

    module = install(kind)
    graphs = Graphs(kind)
    graphs.workspace = 5
    monkeypatch.setattr(torch, "empty", Block)
    for _ in range(2):
        graphs.run("key", lambda: module.mock_calls.append("work"))
    graph, options = (
        (call.XPUGraph(), {}) if kind == "xpu" else (call.CUDAGraph(), {"capture_error_mode": "thread_local"})
    )
    assert module.mock_calls == [
        call.graph_pool_handle(),
        call.Stream(),
        call.synchronize(),
        "take 5",
        call.empty_cache(),
        "free",
        graph,
        call.stream(module.Stream.return_value),
        graph.capture_begin((0, 1), **options),
        "work",
        graph.capture_end(),
        graph.replay(),
        graph.replay(),
    ]


@both
def test_idle_memory_is_given_back(install, monkeypatch, kind):
    module = install(kind)
    monkeypatch.setattr(torch.accelerator, "empty_host_cache", host := Mock(), raising=False)
    devices.release_cache()
    module.empty_cache.assert_called_once_with()
    host.assert_called_once_with()


@both
def test_other_cards_are_asked_from_another_process(install, monkeypatch, kind):
    install(kind)
    monkeypatch.setattr(subprocess, "run", run := Mock(return_value=Mock(returncode=0, stdout=f"{GIB}\n")))
    assert measure(torch.device(kind, 0), Settings(tp=2)).vram == GIB + 480 * MIB
    assert run.call_args.args[0][-1].endswith(f"(torch.{kind}.mem_get_info(index)[0] for index in range(1, 2)))")


@pytest.mark.parametrize(("kind", "card"), [("cuda", Card(86, 32)), ("xpu", Card(0, 32, intel=True))])
def test_the_kernels_are_told_the_card(install, monkeypatch, kind, card):
    monkeypatch.setattr("laguna_kernels.triton_ops.TritonOps", ops := Mock())
    install(kind)
    load._triton(torch.device(kind, 0))
    ops.assert_called_once_with(torch.device(kind, 0), torch.bfloat16, card)


@both
def test_ranks_meet_over_loopback_with_their_own_collectives(monkeypatch, tmp_path, kind):
    monkeypatch.setattr(dist, "init_process_group", start := create_autospec(dist.init_process_group))
    card = torch.device(kind, 1)
    join(SimpleNamespace(plan=SimpleNamespace(ranks=2), has_card_each=True, device_of=lambda rank: card), tmp_path, 1)
    common = {"store": ANY, "rank": 1, "world_size": 2, "timeout": group.TIMEOUT}
    if kind == "cuda":
        start.assert_called_once_with("nccl", **common, device_id=card)
        assert os.environ["NCCL_SOCKET_IFNAME"] == "lo" and "CCL_LOCAL_RANK" not in os.environ
    else:
        start.assert_called_once_with("xccl", **common)
        assert [os.environ[f"CCL_{name}"] for name in ("KVS_IFACE", "LOCAL_RANK", "LOCAL_SIZE")] == ["lo", "1", "2"]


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
