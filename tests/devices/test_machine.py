"""Measuring what a plan may spend: VRAM beside a desktop, the cap on pinned memory, cores and disk."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import torch

from laguna_core.load import plan_only
from laguna_core.platform import device as devices
from laguna_core.platform import host, nvml
from laguna_core.platform.device import GIB, MIB
from laguna_core.platform.machine import measure
from laguna_core.platform.pin_cap import find_cap
from laguna_core.settings import Settings

CARD = torch.device("cuda", 0)
FREE = 23 * GIB + 480 * MIB  # the stand-in's, with the part of the CUDA context that it already holds

# A driver that pins no more than CAP_MIB, and then either refuses or crashes.
DRIVER = """
#include <stdlib.h>
static size_t total;
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int index) { return index; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    total += size;
    if (total >> 20 <= atol(getenv("CAP_MIB"))) return 0;
    if (getenv("CRASH")) _Exit(9);
    return 2;
}
"""


@pytest.fixture
def wsl(install, monkeypatch, tmp_path):
    """WSL2 with 64 GiB free and an emulated driver. Gives a function that sets the driver's cap."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER.encode(), check=True)
    install("cuda")
    monkeypatch.setattr(host, "is_wsl", lambda: True)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    run = subprocess.run

    def with_cap(mib, **more):
        env = {"LD_LIBRARY_PATH": str(tmp_path), "CAP_MIB": str(mib), **more}
        monkeypatch.setattr(subprocess, "run", lambda command, **options: run(command, env=env, **options))

    return with_cap


@pytest.mark.parametrize("more", [{}, {"CRASH": "1"}])
def test_under_wsl2_the_budget_is_well_under_the_cap_that_was_found(wsl, more):
    wsl(10 * 1024 + 50, **more)
    assert measure(CARD, Settings()).pinned == 8 * GIB


def test_the_cap_is_found_once_for_each_start_of_the_machine(wsl, tmp_path):
    wsl(1024)
    record = tmp_path / "cap.json"
    assert find_cap(0, 8 * GIB, record) == GIB
    wsl(4096)
    assert find_cap(0, 8 * GIB, record) == GIB
    record.write_text(record.read_text().replace('"boot": "', '"boot": "earlier'))
    assert find_cap(0, 8 * GIB, record) == 4 * GIB
    record.write_text("[")
    assert find_cap(0, 2 * GIB, record) == 2 * GIB


def test_a_driver_that_cannot_be_asked_gets_a_small_budget_and_pinned_overrides_both(wsl):
    wsl(10 * 1024)
    assert measure(torch.device("cuda", 1), Settings()).pinned == GIB * 4 // 5
    assert measure(CARD, Settings(pinned=20 * GIB)).pinned == 20 * GIB


def test_a_desktop_keeps_some_vram(install, monkeypatch):
    install("cuda")
    for is_wsl, displays, headroom in [(False, {"GPU-1"}, 0), (False, {"GPU-0"}, 384), (True, set(), 384)]:
        monkeypatch.setattr(host, "is_wsl", lambda is_wsl=is_wsl: is_wsl)
        monkeypatch.setattr(nvml, "cards_with_display", displays.copy)
        assert measure(CARD, Settings(pinned=GIB)).vram == FREE - headroom * MIB


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_the_flags_and_the_fullest_card_limit_a_run(install, monkeypatch, kind):
    install(kind)
    card = torch.device(kind, 0)
    limited = measure(card, Settings(vram=16 * GIB, ram=16 * GIB, pinned=GIB))
    assert (limited.vram, limited.host, limited.pinned) == (15 * GIB, 13 * GIB, GIB)
    assert measure(card, Settings(ram=512 * GIB)).host == 64 * GIB
    monkeypatch.setattr(devices, "free_on", lambda others, kind: [GIB])
    assert measure(card, Settings(tp=2)).vram == GIB + 480 * MIB


@pytest.mark.parametrize(
    ("cpus", "quota", "cores"),
    [(range(8), "max 100000", 4), ((0, 4, 5), "max 100000", 2), (range(8), "250000 100000", 2)],
)
def test_two_threads_of_a_core_count_once(monkeypatch, tmp_path, cpus, quota, cores):
    for cpu in range(8):
        topology = tmp_path / f"cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))
    assert host.physical_cores() == cores


def test_a_folder_that_is_held_in_ram_has_no_disk_space(monkeypatch, tmp_path):
    (tmp_path / "ram").mkdir()
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=f"{tmp_path}/ram", fstype="tmpfs"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert host.free_disk(tmp_path / "new" / "laguna") > 0
    assert host.free_disk(tmp_path / "ram" / "laguna") == 0


@pytest.mark.parametrize(("free", "fits"), [(30, False), (40, True)])
def test_the_experts_file_must_fit_beside_the_download(monkeypatch, tmp_path, free, fits):
    """XS is 23 GiB, and about 10 GiB of its experts need the disk."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(host, "available_ram", lambda: 13 * GIB)
    monkeypatch.setattr(host, "free_disk", lambda folder: free * GIB)
    _, plan = plan_only(Settings(vram=8 * GIB))
    assert plan.fits == fits
