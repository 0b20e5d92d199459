"""Stand-ins for `torch.cuda` and `torch.xpu` that record their calls and have the real names and signatures."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
from torch.torch_version import TorchVersion

from laguna_core.platform import intel, nvml, xpu
from laguna_core.platform.vendor import VENDORS

GIB = 1 << 30
REAL = {"cuda": torch.cuda, "xpu": torch.xpu}


@pytest.fixture(autouse=True)
def bus(monkeypatch, tmp_path):
    """An empty PCI bus, no NVIDIA driver and a private environment. Gives a function that plugs a device in."""
    monkeypatch.setattr(intel, "_BUS", tmp_path / "bus")
    monkeypatch.setattr(nvml, "driver", lambda: None)
    monkeypatch.setattr(
        os, "environ", {name: os.environ[name] for name in os.environ.keys() - {vendor.visible for vendor in VENDORS}}
    )

    def plug(address="0000:03:00.0", vendor="0x8086", kind="0x030000", driver="xe"):
        (folder := tmp_path / "bus" / address).mkdir(parents=True)
        for name, value in {"vendor": vendor, "class": kind, "device": "0xe20b"}.items():
            (folder / name).write_text(f"{value}\n")
        if driver:
            (folder / "driver").symlink_to(f"../../drivers/{driver}")

    return plug


@pytest.fixture
def install(monkeypatch):
    """Gives a function that makes torch a build for one kind of GPU, with so many cards, and gives that module."""
    modules = {kind: create_autospec(module) for kind, module in REAL.items()}

    def install(kind, count=2):
        for name, module in modules.items():
            module.device_count.return_value = count * (name == kind)
            module.is_available.return_value = module.is_initialized.return_value = name == kind and count > 0
            monkeypatch.setattr(torch, name, module)
            monkeypatch.setattr(torch.version, name, "13.0" if name == kind else None, raising=False)
        module = modules[kind]
        module.get_device_name.return_value = "Card"
        module.mem_get_info.return_value = (23 * GIB, 24 * GIB)
        module.graph_pool_handle.return_value = (0, 1)
        module.current_stream.return_value = create_autospec(REAL[kind].Stream, instance=True)
        module.stream.return_value = module.device.return_value = nullcontext()
        cores = "gpu_subslice_count" if kind == "xpu" else "multi_processor_count"
        module.get_device_properties.return_value = SimpleNamespace(**{cores: 32}, uuid="0")
        modules["cuda"].get_device_capability.return_value = (8, 6)
        monkeypatch.setattr(torch, "__version__", TorchVersion(f"2.13.0+{kind}"))
        monkeypatch.setattr(xpu, "pin_exactly", lambda: module.mock_calls.append("pin"))
        monkeypatch.setattr("laguna_core.platform.host.available_ram", lambda: 64 * GIB)
        return module

    return install
