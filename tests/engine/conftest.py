import pytest

from tests.support.tiny import tiny_drafter, tiny_laguna


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_laguna(folder, quantised=False)
    return folder


@pytest.fixture(scope="session")
def drafter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    tiny_drafter(folder, tiny)
    return folder
