"""Pinned memory within its limits. Without a GPU, the driver is a stand-in."""

import pynvml
import pytest
import torch

from laguna_core.errors import MachineError
from laguna_core.platform import nvml, pinned
from laguna_core.platform.device import MIB, uuid
from laguna_core.platform.pin_cap import find_cap
from laguna_core.platform.pinned import PinAllowance, PinRefused
from tests.support.backends import ON_GPU

CARD = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(pinned, "_reaches_registered", lambda device: True)
        monkeypatch.setattr(pinned, "_register", lambda size, device: (bytearray(size), lambda: None))
    pinned.release_idle()
    yield
    pinned.limit_pinning(None, loading=True)
    pinned.release_idle()


def test_memory_is_used_again_only_once_every_view_of_it_is_gone():
    view = pinned.registered_bytes(70_000, CARD)[8:]
    address = view.data_ptr() - 8
    other = pinned.registered_bytes(70_000, CARD)
    assert other.data_ptr() != address
    assert len(other) == 70_000
    assert other.is_pinned() == ON_GPU
    del view
    assert pinned.registered_bytes(80_000, CARD).data_ptr() == address


def test_a_spent_allowance_gives_pageable_memory_until_some_is_unpinned():
    allowance = PinAllowance(9 * MIB)
    taken = [allowance.take(3 * MIB, CARD) for _ in range(3)]
    assert [each.pinned for each in taken] == [True, True, False]
    assert [len(each.data) for each in taken] == [3 * MIB] * 3
    del taken
    assert not allowance.take(6 * MIB, CARD).pinned  # the idle blocks are still pinned
    pinned.release_idle()
    assert allowance.take(6 * MIB, CARD).pinned


def test_the_flag_limits_all_callers_together():
    pinned.limit_pinning(pinned.pinned_total() + 4 * MIB, loading=False)
    first = PinAllowance(None).take(4 * MIB, CARD)
    assert first.pinned
    assert not PinAllowance(64 * MIB).take(2 * MIB, CARD).pinned
    assert not pinned.loading_bytes(MIB, CARD).is_pinned()
    with pytest.raises(PinRefused, match="Raise --pinned"):
        pinned.registered_bytes(2 * MIB, CARD)


def test_a_driver_that_has_refused_is_not_asked_again(monkeypatch):
    asked = []

    def refuse(size, device):
        asked.append(size)
        raise PinRefused("no")

    monkeypatch.setattr(pinned, "_register", refuse)
    monkeypatch.setattr(pinned, "_allocate", refuse)
    before = pinned.pinned_total()
    buffers = pinned.PinnedBuffers(2 * MIB, CARD, ahead=0, allowance=PinAllowance(64 * MIB))
    assert [len(buffers.take()) for _ in range(3)] == [2 * MIB] * 3
    assert len(asked) == 1
    assert pinned.pinned_total() == before


def test_too_little_ram_names_the_fix():
    with pytest.raises(MachineError, match="lower --max-context"):
        PinAllowance(0).take(1 << 60, CARD)


@pytest.mark.gpu
def test_the_gpu_works_on_after_the_driver_refuses_a_pin():
    with pytest.raises(PinRefused):
        pinned._allocate(1 << 50, CARD)
    memory = pinned.registered_bytes(2 * MIB, CARD).fill_(1)
    assert memory.to(CARD).sum().item() == 2 * MIB


@pytest.mark.gpu
def test_the_real_driver_answers_the_probe_and_knows_torchs_card(tmp_path):
    assert find_cap(0, 300 * MIB, tmp_path / "cap.json") == 256 * MIB
    with nvml._cards() as cards:
        assert uuid(CARD) in map(pynvml.nvmlDeviceGetUUID, cards)
