"""Every `console` block of the manual gives the output that it shows, where `...` stands for any text."""

import doctest
import re
import shlex
import subprocess

import pytest
from click.testing import CliRunner

from laguna_cli.main import main
from tests.manual.pages import DOCS, PAGES, fenced, name_of

pytestmark = pytest.mark.hub

EXAMPLES = [pytest.param(block, id=name_of(page)) for page in PAGES for block in fenced(page, "console")]


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def stdout_of(command):
    """laguna runs in this process, which has imported torch already."""
    program, *arguments = shlex.split(command)
    if program != "laguna":
        return subprocess.run(["bash", "-c", command], check=True, capture_output=True, text=True).stdout
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_gives_its_output(example):
    steps = re.split(r"^\$ ", example, flags=re.MULTILINE)[1:]
    assert steps
    for step in steps:
        command, _, shown = step.partition("\n")
        printed = stdout_of(command)
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), f"{command}\n{printed}"


def test_the_python_example_prints_a_reply(capsys):
    (program,) = fenced(DOCS / "reference" / "python.md", "python")
    exec(program, {})
    assert "prime" in capsys.readouterr().out
