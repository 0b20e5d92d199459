"""docs/cli.md says what the help text says."""

import sys

from laguna_cli.main import COMMANDS
from tests.support.terminal import ROOT


def test_the_reference_is_current(user):
    user.command = (sys.executable, str(ROOT / "docs" / "make_cli.py"))
    page = user.run().stdout
    assert all(f"Usage: laguna {command} " in page for command in COMMANDS)
    assert (ROOT / "docs" / "cli.md").read_text("utf-8") == page, "run `python docs/make_cli.py > docs/cli.md`"
