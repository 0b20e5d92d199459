"""Takes the user's name and home folder out of a report that is meant to be shared."""

import getpass
import os
import re
from contextlib import suppress
from dataclasses import replace

from laguna_cli.doctor.check import Findings

_ANY_HOME = re.compile(r"(/home/|/Users/|\\Users\\)[^/\\\s]+")  # another user's process may hold the card


def anonymise(findings: Findings) -> Findings:
    checks = [replace(each, detail=hide(each.detail), fix=each.fix and hide(each.fix)) for each in findings.checks]
    plan = findings.plan and findings.plan | {"model": hide(findings.plan["model"])}
    tested = findings.self_test and {name: hide(value) for name, value in findings.self_test.items()}
    return replace(findings, checks=checks, plan=plan, self_test=tested, verdict=hide(findings.verdict))


def hide(text: str) -> str:
    home = os.path.expanduser("~")
    for path in sorted({home, os.path.realpath(home)} - {os.sep}, key=len, reverse=True):
        text = re.sub(rf"{re.escape(path)}(?![\w-])", "~", text)
    with suppress(KeyError, OSError):  # a container's user may have no name
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "<user>", text)
    return _ANY_HOME.sub(r"\1<user>", text)
