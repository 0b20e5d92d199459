"""What a user can add to a message as they type: @path for a file, and !command for a command's output."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from laguna_cli.chat.display import Display
from laguna_cli.chat.files import MAX_INPUT_BYTES, Attachment, complete_path, read_files, split_lines
from laguna_cli.chat.session import Session
from laguna_cli.chat.signals import HeldSignals
from laguna_cli.chat.tools import shell
from laguna_cli.terminal import printable
from laguna_core.errors import UsageError

_MENTION = re.compile(r"(?<![^\s(])@((?:\\.|\S)+)")
_PATH_AND_RANGE = re.compile(r"(.+):(\d{1,9})(?:-(\d{1,9}))?")
_LAST_PUNCTUATION = re.compile(r"""(?:'s|[.,;:!?)"'])$""")
_LONGEST_PATH = 4096


def mentioned_files(typed: str, warn: Callable[[str], None]) -> Attachment:
    """The files and ranges that `typed` names. An @ that names no file is only text."""
    texts: dict[str, str] = {}
    for mention in _MENTION.findall(typed):
        word = re.sub(r"\\(.)", r"\1", mention[:_LONGEST_PATH])
        texts |= _mentioned(word, warn)
    return Attachment(texts)


def _mentioned(word: str, warn: Callable[[str], None]) -> dict[str, str]:
    """The punctuation of the sentence around it is taken off until a file is named."""
    while True:
        if _is_file(word):
            return _read(word, warn)
        ranged = _PATH_AND_RANGE.fullmatch(word)
        if ranged and _is_file(ranged[1]):
            ((name, text),) = _read(ranged[1], warn).items()
            return _lines_of(name, text, first=int(ranged[2]), last=int(ranged[3] or ranged[2]))
        word, removed = _LAST_PUNCTUATION.subn("", word)
        if not removed:
            return {}


def _is_file(word: str) -> bool:
    return os.path.isfile(os.path.expanduser(word))


def _read(word: str, warn: Callable[[str], None]) -> dict[str, str]:
    try:
        return read_files([os.path.abspath(os.path.expanduser(word))], warn).texts
    except UsageError:
        raise UsageError(f"@{word} is not a text file that can be attached, so nothing was sent.") from None


def _lines_of(name: str, text: str, first: int, last: int) -> dict[str, str]:
    lines = split_lines(text)
    last = min(last, len(lines))
    if not 1 <= first <= last:
        raise UsageError(f"{name} has lines 1 to {len(lines):,}, and that range has none of them. Nothing was sent.")
    return {f"{name}:{first}-{last}": "".join(lines[first - 1 : last])}


def complete_mention(typed: str) -> list[str]:
    """What `typed` may become if it ends in an @ and the start of a path."""
    mention = re.search(r"(?<![^\s(])@((?:\\.|\S)*)\Z", typed)
    if mention is None:
        return []
    return [typed[: mention.start(1)] + path for path in complete_path(mention[1])]


def run_and_attach(command: str, session: Session, display: Display) -> None:
    """The user typed it, so there is no question and no time limit."""
    if not command:
        raise UsageError('! takes a command, such as !git diff. """ around a message sends it as it is.')
    with HeldSignals() as signals, display.output() as show:
        outcome = shell.run(command, Path(), signals, show, keep=MAX_INPUT_BYTES, seconds=None)
    if signals.received:
        display.warn("Cancelled. Nothing was attached.")
        return
    if outcome.left_out:
        raise UsageError(f"The output is over {MAX_INPUT_BYTES >> 20} MiB and was not attached. Filter it with tail.")
    name = "$ " + printable(command).replace("\n", "␊")
    text = f"{outcome.output}\n[{outcome.ending}]".removeprefix("\n")
    tokens = session.attach(Attachment({name: text}), "It was not attached. Filter it with grep or tail, or /compact.")
    display.say(f"{outcome.ending} The output, {tokens:,} tokens, goes with your next message.", "dim")
