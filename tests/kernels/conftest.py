import pytest
import torch

from tests.support.backends import twins


@pytest.fixture
def ops():
    pytest.importorskip("triton")
    torch.manual_seed(0)
    return twins()
