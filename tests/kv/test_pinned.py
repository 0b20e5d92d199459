"""Host memory for the archive."""

import pytest
import torch

from laguna_core.errors import MachineError
from laguna_core.platform import pinned
from tests.support.backends import ON_GPU

CARD = torch.device("cuda", 0)


def test_memory_is_used_again_only_once_every_view_of_it_is_gone(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(pinned, "_reaches_registered", lambda device: True)
        monkeypatch.setattr(pinned, "_register", lambda size, device: (bytearray(size), lambda: None))
    view = pinned.registered_bytes(70_000, CARD)[8:]
    address, other = view.data_ptr() - 8, pinned.registered_bytes(70_000, CARD)
    assert other.data_ptr() != address and len(other) == 70_000 and other.is_pinned() == ON_GPU
    del view
    assert pinned.registered_bytes(80_000, CARD).data_ptr() == address


@pytest.mark.parametrize("allocate", [pinned.host_bytes, pinned._register])
def test_a_refusal_names_the_fix(allocate):
    with pytest.raises(MachineError, match="lower --max-context"):
        allocate(1 << 60, torch.device("cpu"))
