"""Text for benchmarks, from the Python installation that every user has."""

import random
import re
import sysconfig
from pathlib import Path

from laguna_core.errors import MachineError
from laguna_core.setup import Setup


def code_tokens(setup: Setup, count: int, seed: int = 0) -> tuple[int, ...]:
    """Modules of the standard library; random tokens for a model with random weights."""
    chance = random.Random(seed)
    if setup.location is None:
        return tuple(chance.choices(range(setup.shape.vocab), k=count))
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not files:
        raise MachineError("This Python has no standard library source to use as a prompt. Use --synthetic.")
    chance.shuffle(files)
    tokens = list(setup.codec.prompt([{"role": "user", "content": "Write a Python library."}], think=False).token_ids)
    while len(tokens) < count:
        files.append(files.pop(0))
        tokens += setup.codec.encode(files[-1].read_text(encoding="utf-8", errors="replace"))
    return tuple(tokens[:count])


def prose() -> list[str]:
    """The paragraphs of Python's language reference, without its code and tables."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    plain = (" ".join(part.split()) for part in paragraphs if re.match(r"[A-Z][a-z ]", part) and part.endswith("."))
    return list(dict.fromkeys(part for part in plain if len(part) > 120))
