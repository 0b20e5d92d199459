"""Fixtures for these tests."""

import pytest

from tests.support.terminal import user

__all__ = ["user"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    from tests.chat.project import make_project

    root = make_project(tmp_path)
    monkeypatch.chdir(root)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return root


@pytest.fixture
def chat(project, capsys):
    from tests.chat.project import Chat

    return Chat(project.parent / "requests.jsonl")
