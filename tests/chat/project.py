"""A small project with a bug and some secrets, and a chat in it whose model and user are both scripted."""

import json

from laguna_cli.chat.choices import Overrides
from laguna_cli.chat.display import Display
from laguna_cli.chat.editor import Entry
from laguna_cli.chat.repl import handle
from laguna_cli.chat.session import Session
from laguna_cli.chat.store import ChatFile
from laguna_cli.chat.transcript import Transcript
from tests.support.scripted import Say, ScriptedEngine, scripted_setup

SECRET = "hunter2"
KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + SECRET * 10 + "\n"
BUGGY = "def mean(values):\n    return sum(values) / (len(values) - 1)\n"
FIXED = "def mean(values):\n    return sum(values) / len(values)\n"
FILES = {
    "src/calc.py": BUGGY,
    "check.py": "from src.calc import mean\n\nassert mean([2, 4]) == 3\nprint('1 passed')\n",
    ".gitignore": "build/\n*.log\n",
    ".git/config": SECRET,
    ".env": SECRET,
    ".aws/config": SECRET,
    "build/out.txt": SECRET,
    "build/clone/.git/HEAD": SECRET,
    "build/clone/a.txt": SECRET,
    "run.log": SECRET,
    "tls.pem": SECRET,
    "deploy": KEY,
    "../outside/notes.txt": SECRET,
    "../project-old/notes.txt": SECRET,
}
LINKS = {
    "out": "../outside",
    "out.txt": "../outside/notes.txt",
    "dangling": "../outside/new.txt",
    "settings": ".env",
    "meta": ".git",
    "loop": "loop",
}


def make_project(parent):
    root = parent / "project"
    root.mkdir()
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    return root


def contents(folder):
    """Every file and folder below, without following links."""
    return {path: path.is_file() and not path.is_symlink() and path.read_bytes() for path in folder.rglob("*")}


class Chat:
    """`answers` are what the user types at each question, or functions that give it."""

    def __init__(self, log, max_context=None):
        self.engine = ScriptedEngine(scripted_setup(max_context), [], log)
        self.display = Display(self.engine.setup)
        self.display.ask = self._answer
        self.session = Session(self.engine, Transcript("xs"), Overrides(), ChatFile("work"), self.display.warn)
        self.answers = []
        self.questions = []
        self.enter("/tools on")

    def enter(self, line, *replies, answers=()):
        self.engine.script = list(replies)
        self.answers = list(answers)
        handle(Entry(line, is_command=line.startswith(("/", "!")), typed=line), self.session, self.display)
        assert self.answers == [], "fewer questions were asked"

    def calls(self, *calls, answers=(), message="go"):
        """One turn with a reply for each call. Gives the results, as they were saved."""
        self.enter(message, *(Say(calls=each) for each in calls), Say("Done."), answers=answers)
        return [call.result for call in self.saved.turns[-1].calls]

    @property
    def saved(self):
        return ChatFile("work").read()

    @property
    def prompts(self):
        return [json.loads(line)["prompt"] for line in self.engine.log.read_text().splitlines()]

    def _answer(self, question):
        self.questions.append(question)
        answer = self.answers.pop(0)
        return answer() if callable(answer) else answer
