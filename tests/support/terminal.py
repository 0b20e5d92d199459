"""Runs the executable as a user would: through pipes, or in a pseudo-terminal whose screen a test can read."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict

import pytest

from tests.support.paths import PYTHONPATH

LAGUNA = (sys.executable, "-m", "laguna_cli")
_PATIENCE_SECONDS = 120  # only a failing test waits this long
_TERMINAL_SETTINGS = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")


class User:
    """Someone with a data folder of their own."""

    def __init__(self, folder):
        self.folder = folder
        self.command = LAGUNA
        self._terminals = []
        self.cwd = folder
        self.chats = folder / "data" / "laguna" / "chats"
        self.env = {name: value for name, value in os.environ.items() if name not in _TERMINAL_SETTINGS}
        for name in ("TRITON_INTERPRET", "DISPLAY", "WAYLAND_DISPLAY"):  # the last two lead to a real clipboard
            self.env.pop(name, None)
        self.env |= {"XDG_DATA_HOME": str(folder / "data"), "TERM": "xterm-256color", "PYTHONUTF8": "1"}
        self.env |= {"PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1"}

    def script(self, *replies):
        """Put the scripted engine behind the executable."""
        (self.folder / "script.json").write_text(json.dumps([asdict(reply) for reply in replies]))
        self.command = (sys.executable, "-m", "tests.support.scripted", str(self.folder))
        return self

    def run(self, *arguments, stdin=b""):
        command = [*self.command, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, env=self.env, cwd=self.cwd, timeout=300)
        done.stdout = done.stdout.decode()
        done.stderr = done.stderr.decode()
        assert "Traceback" not in done.stderr, done.stderr
        return done

    @contextmanager
    def start(self, *arguments, stdin=subprocess.DEVNULL):
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*self.command, *arguments], env=self.env, cwd=self.cwd, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()  # or a test that fails would wait for it for ever

    def terminal(self, *arguments, rows=24, columns=80):
        self._terminals.append(Terminal([*self.command, *arguments], self.env, self.cwd, rows, columns))
        return self._terminals[-1]

    def requests(self):
        """What the scripted engine was asked."""
        log = self.folder / "requests.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def turns(self, name="*"):
        """The (message, answer) pairs of the one saved chat that matches."""
        (path,) = self.chats.glob(f"{name}.json")
        turns = json.loads(path.read_text())["turns"]
        return [(turn["message"], turn["reply"] and turn["reply"]["text"]) for turn in turns]

    def close(self):
        for terminal in self._terminals:
            terminal.child.close(force=True)


class Terminal:
    def __init__(self, command, env, folder, rows, columns):
        self._pexpect = pytest.importorskip("pexpect")
        pyte = pytest.importorskip("pyte")
        self.child = self._pexpect.spawn(
            command[0], command[1:], env=env, cwd=folder, dimensions=(rows, columns), encoding="utf-8"
        )
        self.child.delaybeforesend = None
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.screen.write_process_input = self.child.send  # answers "where is the cursor?"
        self._stream = pyte.Stream(self.screen)
        self.raw = ""
        self._prompts = 0
        self._questions = 0

    @property
    def lines(self):
        """Scrollback and screen."""
        rows = [*self.screen.history.top, *(self.screen.buffer[row] for row in range(self.screen.lines))]
        return ["".join(row[x].data for x in range(max(row, default=-1) + 1)).rstrip() for row in rows]

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    def until(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            assert self._read(), f"the screen shows:\n{self.text}"
            assert time.monotonic() < deadline, f"the screen shows:\n{self.text}"

    def expect(self, text):
        self.until(lambda: text in self.text)

    def send(self, keys):
        for start in range(0, len(keys), 1000):  # reading meanwhile, so that neither side blocks
            self.child.send(keys[start : start + 1000])
            self._read(0)

    def enter(self, keys):
        """Type at the prompt, press Enter, and wait for the next prompt."""
        self.submit(keys)
        self.next_prompt()

    def submit(self, keys):
        self.next_prompt()
        self._prompts = self._count_prompts()
        self.send(keys + "\r")

    def question(self):
        """Waits for an unanswered question, and gives the text since the last prompt."""
        self.until(lambda: self.text.endswith("[y/N]") and self.text.count("[y/N]") > self._questions)
        self._questions = self.text.count("[y/N]")
        return self.text.rpartition(">>> ")[2]

    def answer(self, keys):
        shown = self.question()
        self.send(keys + "\r")
        return shown

    def next_prompt(self):
        self.until(lambda: self._count_prompts() > self._prompts and self.text.rpartition("\n")[2] == ">>>")

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        self.child.setwinsize(rows, columns)

    def exit_status(self):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._read():
            assert time.monotonic() < deadline, f"still running; the screen shows:\n{self.text}"
        self.child.wait()
        assert "Traceback" not in self.raw, self.text
        return self.child.exitstatus

    def _count_prompts(self):
        return sum(line.startswith(">>>") for line in self.lines)

    def _read(self, timeout=0.1):
        try:
            data = self.child.read_nonblocking(65536, timeout)
        except self._pexpect.TIMEOUT:
            return True
        except self._pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True


def paste(text):
    """The keys that a terminal sends for a bracketed paste."""
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


@pytest.fixture
def user(tmp_path):
    someone = User(tmp_path)
    yield someone
    someone.close()
