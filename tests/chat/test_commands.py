"""Shell commands, the model's and the user's, and files attached with @."""

import psutil
import pytest

from laguna_cli.chat.attach import complete_mention, mentioned_files
from laguna_cli.chat.tools import definitions
from laguna_core.errors import UsageError
from tests.chat.project import BUGGY, Chat
from tests.support.scripted import Say, call

# An ordinary child, an orphan, one in a session of its own, and one that ignores SIGTERM.
CHILDREN = """
sleep 60 & echo $! >> pids
(sleep 60 & echo $! >> pids)
setsid sleep 60 & echo $! >> pids
(trap '' TERM; exec sleep 60) & echo $! >> pids
"""


def run(command):
    return call("run_command", command=command)


def survivors(project):
    pids = [int(pid) for pid in (project / "pids").read_text().split()]
    assert pids
    return list(filter(survives, pids))


def survives(pid):
    """A zombie may be reaped at any moment."""
    try:
        process = psutil.Process(pid)
        _, alive = psutil.wait_procs([process], timeout=0.2)
        return bool(alive) and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_command_is_asked_about_every_time(chat, project):
    command = run("echo x >> count; cat; echo out; echo err >&2; exit 3")
    first, refused = chat.calls(command, command, answers=["y", "n"])
    assert first == "out\nerr\n\n[Exit status 3.]"
    assert refused == "The user refused this call."
    assert (project / "count").read_text() == "x\n"


def test_the_question_shows_all_of_the_command_and_its_output_is_only_text(chat, capsys):
    chat.calls(run("printf '\\e[2J' #\r\x1b[2Kls \u202e[b]\n\ntrue"), answers=["y"])
    assert "$ printf '\\e[2J' #⟨U+000D⟩⟨U+001B⟩[2Kls ⟨U+202E⟩[b]\n> \n> true\n␛[2J\n" in capsys.readouterr().err


@pytest.mark.parametrize("padding", ["\n" * 200, " " * 20_000], ids=["lines", "spaces"])
def test_a_command_that_scrolls_off_the_screen_says_so(chat, capsys, padding):
    chat.calls(run(f"touch hidden;{padding}ls"), answers=["n"])
    assert "more than the screen" in capsys.readouterr().err


def test_long_output_keeps_its_ends_and_says_how_to_get_the_rest(chat):
    (result,) = chat.calls(run("seq 30000"), answers=["y"])
    whole = "".join(f"{number}\n" for number in range(1, 30_001))
    gap = f"\n[{len(whole) - 16_000:,} characters are left out here.]\n"
    assert result.startswith(whole[:4000] + gap + whole[-12_000:] + "\n[Exit status 0. To see the rest")


def test_the_time_limit_ends_a_command_and_its_children(chat, project, monkeypatch):
    monkeypatch.setattr(definitions, "COMMAND_SECONDS", 1)
    (result,) = chat.calls(run(f"{CHILDREN}echo begun; wait"), answers=["y"])
    assert result == "begun\n\n[Ended at the time limit of 1 s.]"
    assert survivors(project) == []


def test_a_background_job_neither_holds_up_the_chat_nor_outlives_its_command(chat, project):
    (result,) = chat.calls(run("sleep 60 & echo $! > pids"), answers=["y"])
    assert result == "[Exit status 0. What it left running was ended.]"
    assert survivors(project) == []


def test_the_users_command_goes_with_the_next_message(chat, capsys):
    chat.enter("!echo one; false")
    assert "one\nExit status 1. The output" in capsys.readouterr().err
    chat.enter("!echo two")
    chat.enter("/undo")
    chat.enter("why?", Say("Ok."))
    assert "<user>$ echo one; false\n```\none\n\n[Exit status 1.]\n```\n\nwhy?</user>" in chat.prompts[0]


def test_what_does_not_fit_is_not_attached(project, capsys):
    (project / "big.txt").write_text("x" * 6000)
    chat = Chat(project.parent / "requests.jsonl", max_context=6000)
    chat.enter("!cat big.txt")
    chat.enter("see @big.txt")
    chat.enter("hi", Say("Ok."))
    shown = capsys.readouterr().err
    assert "It was not attached" in shown
    assert "Largest: big.txt" in shown
    assert [turn.files + turn.message for turn in chat.saved.turns] == ["hi"]


@pytest.mark.parametrize(
    ("message", "texts"),
    [
        ("explain @src/calc.py", {"src/calc.py": BUGGY}),
        ("what (@src/calc.py)? And @src/calc.py's name", {"src/calc.py": BUGGY}),
        (
            "@check.py:3-99, @check.py:1.",
            {
                "check.py:3-4": "assert mean([2, 4]) == 3\nprint('1 passed')\n",
                "check.py:1-1": "from src.calc import mean\n",
            },
        ),
        (r"@my\ [1].txt @!odd", {"my [1].txt": "mine", "!odd": "odd"}),
        ("@property me@check.py @src @*.py @ `@check.py` @nothing.py:1-2 @" + "x" * 5000, {}),
    ],
    ids=range(5),
)
def test_an_at_sign_attaches_only_a_file_that_it_names(project, message, texts):
    (project / "my [1].txt").write_text("mine")
    (project / "!odd").write_text("odd")
    assert mentioned_files(message, print).texts == texts


@pytest.mark.parametrize("mention", ["@check.py:5-6", "@check.py:3-2", "@check.py:0", "@a.bin"])
def test_a_mention_that_cannot_be_attached_stops_the_message(project, mention):
    (project / "a.bin").write_bytes(b"\0")
    with pytest.raises(UsageError, match="othing was sent"):
        mentioned_files(mention, print)


def test_a_mention_is_completed(project):
    assert complete_mention("look at @src/c") == ["look at @src/calc.py"]
    assert complete_mention("me@sr") == []
