"""A rank whose rank 0 is gone removes their folder, whatever its other threads do meanwhile."""

import os
import subprocess
import sys
from multiprocessing import Pipe

import pytest

from tests.support.paths import PYTHONPATH

RANK = """
import os, sys, time, types
from pathlib import Path
from laguna_core.parallel import entry

def follow(*_):
    os.read(0, 1)
    raise EOFError

def rmdir(path, real=os.rmdir, calls=[], **options):
    calls.append(path)
    {meanwhile}
    real(path, **options)

sys.modules["laguna_core.parallel.follower"] = types.SimpleNamespace(follow=follow)
os.rmdir, entry.LINGER_SECONDS = rmdir, {linger}
entry.main()
"""


def orphan(folder, meanwhile, linger):
    """`meanwhile` runs when the folder has been emptied and is about to go."""
    folder.mkdir()
    ours, theirs = Pipe()
    with ours, theirs:
        code = RANK.format(meanwhile=meanwhile, linger=linger)
        return subprocess.run(
            [sys.executable, "-c", code, "1", str(theirs.fileno()), folder],
            input=b"",
            capture_output=True,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": PYTHONPATH},
            timeout=60,
        )


@pytest.mark.parametrize(
    ("meanwhile", "linger"),
    [
        pytest.param("len(calls) < 3 and Path(path, '2.error').touch()", 30, id="another rank writes"),
        pytest.param("time.sleep(0.3)", 0, id="the main thread is done first"),
    ],
)
def test_the_folder_goes(tmp_path, meanwhile, linger):
    assert not orphan(tmp_path / "ranks", meanwhile, linger).stderr
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_go_does_not_keep_the_rank_alive(tmp_path):
    ended = orphan(tmp_path / "ranks", "raise PermissionError", 30)
    assert ended.returncode > 0
    assert not ended.stderr
    assert (tmp_path / "ranks").exists()
