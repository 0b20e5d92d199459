"""A file is replaced whole or not at all."""

import os

import pytest

from laguna_core.atomic import replacing


@pytest.fixture
def path(tmp_path):
    (tmp_path / "notes [1].txt").write_bytes(b"old")
    return tmp_path / "notes [1].txt"


def test_the_old_contents_stay_until_the_block_ends(path):
    with replacing(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert os.listdir(path.parent) == [path.name]


def test_an_error_leaves_the_old_file_and_no_draft(path):
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(("private", "mode"), [(False, 0o751), (True, 0o600)])
def test_a_link_stays_and_its_target_keeps_its_mode_unless_private(path, private, mode):
    path.chmod(0o751)
    link = path.with_name("link")
    link.symlink_to(path)
    with replacing(link, private=private) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == mode


def test_a_new_file_with_the_longest_name_gets_the_usual_mode(path):
    new = path.with_name("é" * 127)
    with replacing(new) as file:
        file.write(b"new")
    assert new.stat().st_mode == path.stat().st_mode


def test_the_draft_of_a_killed_writer_is_removed_and_a_live_one_is_not(path):
    path.with_name(f".{path.name}.0123456789ab.part").write_bytes(b"half")
    with replacing(path) as slow:
        slow.write(b"slow")
        slow.flush()
        with replacing(path) as quick:
            quick.write(b"quick")
    assert path.read_bytes() == b"slow"
    assert os.listdir(path.parent) == [path.name]
