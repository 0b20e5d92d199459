"""What the model can list, search and read, and what it cannot."""

import os
import re

import pytest

from laguna_cli.chat.tools import reading
from tests.chat.project import BUGGY, SECRET, contents
from tests.support.scripted import call

OUT_OF_REACH = {
    "../outside/notes.txt": "outside the folder",
    "src/../../outside/notes.txt": "outside the folder",
    "../project-old/notes.txt": "outside the folder",
    "{parent}/outside/notes.txt": "outside the folder",
    "..": "outside the folder",
    "out/notes.txt": "outside the folder",
    "out/new/file.txt": "outside the folder",
    "out.txt": "outside the folder",
    "dangling": "outside the folder",
    "missing/../out/notes.txt": "outside the folder",
    "loop": "loop of links",
    "loop/../out/notes.txt": "loop of links|outside the folder",
    "~/notes.txt": "not a path in the folder",
    "a\0b": "not a path in the folder",
    ".git/config": r"in \.git",
    ".git/hooks/pre-commit": r"in \.git",
    ".GIT/config": r"in \.git",
    ".git./config": r"in \.git",
    "src/.git/config": r"in \.git",
    "meta/config": r"in \.git",
    ".env": "may hold keys",
    "settings": "may hold keys",
    "tls.pem": "may hold keys",
    ".aws/config": "is hidden",
    "run.log": "ignored by git",
    "build/out.txt": "ignored by git",
    "build/clone/a.txt": "ignored by git",
}


@pytest.mark.parametrize("path", OUT_OF_REACH, ids=repr)
def test_no_tool_reaches_it_and_the_user_is_not_even_asked(chat, project, path):
    given = path.format(parent=project.parent)
    before = contents(project) | contents(project.parent / "outside")
    results = chat.calls(
        call("read_file", path=given)
        + call("list_files", path=given)
        + call("search", pattern="h", path=given)
        + call("edit_file", path=given, old_text="h", new_text="x")
        + call("write_file", path=given, content="x")
    )
    assert [bool(re.match(f"Error: .*({OUT_OF_REACH[path]})", result)) for result in results] == [True] * 5
    assert SECRET not in chat.prompts[-1]
    assert contents(project) | contents(project.parent / "outside") == before


def test_a_git_folder_under_another_name_is_out_of_reach(chat, project):
    (project / ".git").rename(project / "history")
    (project / ".git").symlink_to("history")
    (result,) = chat.calls(call("write_file", path="history/hooks/pre-commit", content="x"))
    assert "in .git" in result


def test_a_name_that_the_drive_only_treats_as_equal_is_refused(chat, project, monkeypatch):
    """As on a Windows drive, where ENV~1 opens .env and is not in the listing."""
    (project / "ENV~1").write_text(SECRET)
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: [name for name in listdir(folder) if name != "ENV~1"])
    (result,) = chat.calls(call("read_file", path="ENV~1"))
    assert "spelled differently" in result


def test_a_listing_and_a_search_leave_out_what_is_private(chat):
    listed, secret, found, key = chat.calls(
        call("list_files"),
        call("search", pattern=SECRET),
        call("search", pattern=r"len\(", path="src"),
        call("read_file", path="deploy"),
    )
    assert listed == "check.py\ndeploy\nsrc/calc.py\n"
    assert secret.startswith("No matches.\n[Files not searched")
    assert found == "src/calc.py:2:    return sum(values) / (len(values) - 1)\n"
    assert "holds a private key" in key


def test_a_private_file_is_open_only_as_the_user_attached_it(chat, project):
    assert chat.calls(call("read_file", path=".env"), message="see @.env") == [SECRET]
    (project / ".env").write_text("a newer secret")
    (result,) = chat.calls(call("read_file", path=".env"))
    assert "only the user can attach it" in result


def test_each_call_is_one_line_and_a_link_inside_the_folder_works(chat, project, capsys):
    (project / "alias.py").symlink_to("src/calc.py")
    (project / "a\x1b[2J\nb").write_text("x")
    results = chat.calls(call("read_file", path="alias.py", start=2), call("read_file", path="a\x1b[2J\nb"))
    assert results == [BUGGY.partition("\n")[2], "x"]
    assert "\nread_file alias.py start=2\nread_file a⟨U+001B⟩[2J⟨U+000A⟩b\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("read_file", {"path": "long.txt"}), ("search", {"pattern": "^line", "path": "long.txt"})],
)
def test_following_the_advice_gives_all_of_a_long_result(chat, project, name, arguments):
    (project / "long.txt").write_text("".join(f"line {number} \f{'x' * 80}\n" for number in range(400)))
    pages = chat.calls(call(name, **arguments))
    while advice := re.search(r"\[Cut at 16,000 characters. .* start=(\d+).\]$", pages[-1]):
        pages += chat.calls(call(name, **arguments, start=advice[1]))
    assert len(pages) == 3
    assert re.findall(r"line (\d+)", "".join(pages)) == [str(number) for number in range(400)]


def test_one_huge_line_is_cut_and_can_be_searched(chat, project):
    (project / "min.js").write_text("x" * 50_000 + "needle" + "y" * 1000)
    read, found = chat.calls(call("read_file", path="min.js"), call("search", pattern="needle", path="min.js"))
    assert read.startswith("x" * 16_000 + "\n[Line 1 is cut")
    assert found == f"min.js:1:…{'x' * 150}needle{'y' * 144}…\n"


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (call("read_file", path="nothing.py"), "does not exist"),
        (call("read_file", path="src"), "not a regular file"),
        (call("read_file", path="pipe"), "not a regular file"),
        (call("read_file", path="a.bin"), "not text"),
        (call("read_file", path="x" * 300), "too long"),
        (call("read_file", path="check.py", start=9), "has only 4 lines"),
        (call("read_file", path="check.py", start=0), "arguments are wrong"),
        (call("read_file", path="check.py", start="two"), "Expected `int`"),
        (call("read_file"), "missing required field `path`"),
        (call("search", pattern="("), "not a valid regular expression"),
        (call("search", pattern="(a+)+b", path="slow.txt"), "Stopped after 0.1 s"),
        (call("delete_file", path="check.py"), "no such tool"),
    ],
    ids=range(12),
)
def test_a_bad_call_goes_back_to_the_model(chat, project, monkeypatch, written, words):
    monkeypatch.setattr(reading, "SEARCH_SECONDS", 0.1)
    os.mkfifo(project / "pipe")
    (project / "a.bin").write_bytes(b"\0\1")
    (project / "slow.txt").write_text("a" * 60)
    (result,) = chat.calls(written)
    assert words in result
    assert f"<tool_response>{result}</tool_response>" in chat.prompts[-1]
