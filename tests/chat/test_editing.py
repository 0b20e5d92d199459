"""Edits: what is shown is what is written, nobody's work is overwritten, and /undo takes them back."""

import os

import pytest

from laguna_cli.chat.tools import editing
from tests.chat.project import BUGGY, FIXED, contents
from tests.support.scripted import Say, call

READ = call("read_file", path="src/calc.py")
FIX = call("edit_file", path="src/calc.py", old_text="(len(values) - 1)", new_text="len(values)")
RENAME = call("edit_file", path="src/calc.py", old_text="mean", new_text="average")


@pytest.fixture
def calc(project):
    return project / "src" / "calc.py"


def test_an_edit_shows_its_diff_and_keeps_the_mode(chat, calc, capsys):
    calc.chmod(0o750)
    assert chat.calls(READ, FIX, answers=["y"])[1] == "The file was changed."
    assert calc.read_text() == FIXED
    assert calc.stat().st_mode & 0o777 == 0o750
    assert (
        "src/calc.py\n@@ -1,2 +1,2 @@\n def mean(values):\n"
        "-    return sum(values) / (len(values) - 1)\n+    return sum(values) / len(values)\n"
    ) in capsys.readouterr().err


@pytest.mark.parametrize("answer", ["", "n", "yy", "y n", "yes, but keep the name"])
def test_only_yes_approves(chat, calc, answer):
    result = chat.calls(READ, FIX, answers=[answer])[1]
    assert calc.read_text() == BUGGY
    assert result == "The user refused this call." + (f" They said: {answer}" if len(answer) > 1 else "")


@pytest.mark.parametrize("tool", ["edit_file", "write_file"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\r\nb\r\nc\r\n", b"a\r\nb\r\nnew\r\nc\r\n"),
        (b"a\r\nb\nc\r\n", b"a\r\nb\nnew\r\nc\r\n"),
        (b"\xef\xbb\xbfa\nb\nc\n", b"\xef\xbb\xbfa\nb\nnew\nc\n"),
        ("\ufeffa\r\nb\r\nc\r\n".encode("utf-16-le"), "\ufeffa\r\nb\r\nnew\r\nc\r\n".encode("utf-16-le")),
        ("\ufeffa\nb\nc\n".encode("utf-16-be"), "\ufeffa\nb\nnew\nc\n".encode("utf-16-be")),
    ],
    ids=["windows", "mixed", "mark", "utf-16-le", "utf-16-be"],
)
def test_the_encoding_and_line_ends_stay(chat, calc, capsys, tool, before, after):
    calc.write_bytes(before)
    arguments = (
        {"old_text": "a\nb\n", "new_text": "a\nb\nnew\n"} if tool == "edit_file" else {"content": "a\nb\nnew\nc\n"}
    )
    assert chat.calls(READ, call(tool, path="src/calc.py", **arguments), answers=["y"])[0] == "a\nb\nc\n"
    assert calc.read_bytes() == after
    assert [line[:4] for line in capsys.readouterr().err.splitlines() if line.startswith(("+", "-"))] == ["+new"]
    chat.enter("/undo", answers=["y"])
    assert calc.read_bytes() == before


def test_a_latin_1_file_keeps_its_bytes_and_takes_only_ascii(chat, calc):
    calc.write_bytes(b"# caf\xe9\nx = 1")
    _, accent, whole, plain = chat.calls(
        READ,
        call("edit_file", path="src/calc.py", old_text="1", new_text="'é'"),
        call("write_file", path="src/calc.py", content="# caf\ufffd\nx = 2"),
        call("edit_file", path="src/calc.py", old_text="1", new_text="2"),
        answers=["y"],
    )
    assert "only ASCII" in accent
    assert "only ASCII" in whole
    assert calc.read_bytes() == b"# caf\xe9\nx = 2"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("median", "x", "not in the file"),
        ("", "x", "not in the file"),
        ("values", "x", "more than once"),
        ("mean", "mean", "change nothing"),
        ("mean", "x" * 200, "cannot be edited"),
    ],
)
def test_a_failed_match_goes_back_to_the_model(chat, calc, monkeypatch, old, new, words):
    monkeypatch.setattr(editing, "MAX_EDITED_BYTES", 200)
    assert words in chat.calls(READ, call("edit_file", path="src/calc.py", old_text=old, new_text=new))[1]
    assert calc.read_text() == BUGGY


def test_a_read_only_file_is_not_replaced(chat, calc, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write any file
    assert "read-only" in chat.calls(READ, FIX)[1]


@pytest.mark.parametrize("written", [FIX, call("write_file", path="src/calc.py", content="x")], ids=["edit", "write"])
def test_a_file_that_the_model_has_not_seen_as_it_is_is_not_overwritten(chat, calc, written):
    assert "Read it first" in chat.calls(written)[0]
    chat.calls(READ)
    times = calc.stat()
    calc.write_text(BUGGY.replace("mean", "mine"))
    os.utime(calc, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "Read it first" in chat.calls(written)[0]
    chat.calls(READ)
    chat.enter("/undo")
    assert "Read it first" in chat.calls(written)[0]
    assert chat.calls(written, message="fix @src/calc.py", answers=["y"]) == ["The file was changed."]


def test_a_file_that_changes_during_the_question_is_not_overwritten(chat, calc, project):
    def save_then_approve(path):
        path.write_text("mine")
        return "y"

    answers = [lambda: save_then_approve(calc), lambda: save_then_approve(project / "new.py")]
    _, edited, created = chat.calls(READ, FIX, call("write_file", path="new.py", content="x"), answers=answers)
    assert "changed while the user was being asked" in edited
    assert "changed while the user was being asked" in created
    assert calc.read_text() == (project / "new.py").read_text() == "mine"
    assert chat.saved.changes == []


def test_a_folder_that_becomes_a_link_during_the_question_is_not_followed(chat, project):
    def swap_then_approve():
        (project / "src").rename(project.parent / "moved")
        (project / "src").symlink_to("../moved")
        return "y"

    assert "left alone" in chat.calls(READ, FIX, answers=[swap_then_approve])[1]
    assert (project.parent / "moved" / "calc.py").read_text() == BUGGY


def test_a_failed_write_leaves_the_file_whole(chat, project, monkeypatch):
    replace = os.replace

    def full_in_the_project(draft, path):
        if path.is_relative_to(project):
            raise OSError(28, "No space left on device")
        replace(draft, path)

    before = contents(project)
    monkeypatch.setattr(os, "replace", full_in_the_project)
    assert chat.calls(READ, FIX, answers=["y"])[1] == "Error: No space left on device."
    assert contents(project) == before
    assert chat.saved.changes == []


def test_a_diff_hides_nothing(chat, capsys):
    content = "ok\rbad\x1b[2K\u202e\u200b\u3164[red]\n-- x\nlast"
    chat.calls(call("write_file", path="new\n.py", content=content), answers=["n"])
    assert (
        "new⟨U+000A⟩.py (new file)\n@@ -0,0 +1,3 @@\n"
        "+ok⟨U+000D⟩bad⟨U+001B⟩[2K⟨U+202E⟩⟨U+200B⟩⟨U+3164⟩[red]\n+-- x\n+last\n\\ No newline at end of file\n"
    ) in capsys.readouterr().err


def test_undo_restores_a_turns_files_and_no_earlier_ones(chat, calc, project):
    chat.calls(READ, RENAME, answers=["y"])
    before = contents(project)
    new_files = [call("write_file", path=f"docs/api/{name}.md", content="x") for name in "ab"]
    again = call("edit_file", path="src/calc.py", old_text="sum", new_text="total")
    chat.calls(FIX, again, *new_files, answers=["y"] * 4)
    chat.enter("/undo", answers=["y"])
    assert chat.questions[-1] == "Restore 3 files? [y/N] "
    assert contents(project) == before
    assert len(chat.saved.turns) == len(chat.saved.changes) == 1


def test_undo_leaves_a_file_that_has_changed_since(chat, calc, project, capsys):
    chat.calls(READ, FIX, call("write_file", path="new.py", content="x"), answers=["y", "y"])
    calc.write_text("mine")
    chat.enter("/undo", answers=["y"])
    assert calc.read_text() == "mine"
    assert not (project / "new.py").exists()
    assert "src/calc.py has changed since the model edited it" in capsys.readouterr().err


def test_undo_leaves_a_file_that_something_else_changed_between_two_edits(chat, calc):
    chat.calls(READ, FIX, call("run_command", command="echo '# mine' >> src/calc.py"), READ, RENAME, answers=["y"] * 3)
    chat.enter("/undo")
    assert calc.read_text() == FIXED.replace("mean", "average") + "# mine\n"


def test_undo_leaves_a_file_that_changes_during_its_question(chat, calc):
    def save_then_approve():
        calc.write_text("mine")
        return "y"

    chat.calls(READ, FIX, answers=["y"])
    chat.enter("/undo", answers=[save_then_approve])
    assert calc.read_text() == "mine"


def test_ctrl_c_at_undos_question_keeps_the_turn(chat, calc):
    def interrupt():
        raise KeyboardInterrupt

    chat.calls(READ, FIX, answers=["y"])
    with pytest.raises(KeyboardInterrupt):
        chat.enter("/undo", answers=[interrupt])
    assert calc.read_text() == FIXED
    assert len(chat.saved.turns) == 1


def test_diff_joins_the_edits_and_keeps_those_of_an_undone_turn(chat, calc, capsys):
    chat.calls(READ, FIX, RENAME, answers=["y", "y"])
    chat.enter("/undo", answers=["n"])
    chat.enter("hello", Say("Hi."))
    chat.enter("/undo")  # this turn has the undone one's number, and no file to ask about
    calc.write_text("mine")
    capsys.readouterr()
    chat.enter("/diff")
    assert capsys.readouterr().err == (
        "src/calc.py\n@@ -1,2 +1,2 @@\n-def mean(values):\n-    return sum(values) / (len(values) - 1)\n"
        "+def average(values):\n+    return sum(values) / len(values)\nsrc/calc.py has changed again since then.\n\n"
    )
    chat.enter("/clear")
    chat.enter("/diff")
    assert "has edited no file" in capsys.readouterr().err


def test_a_file_that_was_put_back_by_hand_is_attached_again(chat, calc):
    chat.calls(FIX, message="fix @src/calc.py", answers=["y"])
    calc.write_text(BUGGY)
    assert chat.calls(FIX, message="again: @src/calc.py", answers=["y"]) == ["The file was changed."]
