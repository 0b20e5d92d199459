"""Constraints on an answer, as llguidance's grammars. Each is checked here, with no model.

A large grammar can take seconds to check. Setting a function's `gone` event, from another thread, stops that.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Event
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from laguna_core.errors import MachineError, UsageError
from laguna_core.settings import Constraint
from laguna_core.text.decodable import Schema, decodable
from laguna_core.text.patterns import lark_regex
from laguna_core.text.vocabulary import check_text

MAX_GRAMMAR = 1 << 20  # characters
MAX_COMPILE_SECONDS = 10
LIMITS = LLParserLimits(verbose_errors=False)
# With one layout, punctuation is forced and a reply cannot run on in white space.
_JSON_OPTIONS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# llguidance recurses through references without a limit, and a stack overflow ends the process. So a grammar with more
# brackets and lines than this is tried in another process, on less stack than any thread has here.
_SURELY_SHALLOW = 400
_TRIAL = """
import resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1792 << 10)
fault = ThreadPoolExecutor().submit(LLMatcher.validate_grammar, sys.stdin.buffer.read().decode()).result()
sys.stdout.buffer.write(fault.encode())
"""
_POLL_SECONDS = 0.05


class AbandonedError(UsageError):
    """Nobody waits for the grammar any more."""

    def __init__(self) -> None:
        super().__init__("The request was withdrawn while its grammar was checked.")


def json_schema(schema: Mapping[str, Any] | bool, gone: Event | None = None) -> Constraint:
    """JSON that is valid under the schema."""
    split = decodable(schema)
    grammar = f"start: {json_rule(split.schema, lenient=not split.whole)}"
    check(grammar, "schema", gone)
    return Constraint(grammar, "json", schema=None if split.whole else split.original)


def json_object() -> Constraint:
    return json_schema({"type": "object"})


def choices(options: Sequence[str], gone: Event | None = None) -> Constraint:
    """Exactly one of these texts."""
    if not isinstance(options, list | tuple) or not options or not all(isinstance(o, str) and o for o in options):
        raise UsageError(f"The choices must be a list of non-empty strings; got {options!r:.60}.")
    texts = tuple(dict.fromkeys(options))
    grammar = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}"
    check(grammar, "choices", gone)
    return Constraint(grammar, choices=texts)


def regex(pattern: str, gone: Event | None = None) -> Constraint:
    """Text that the pattern matches from end to end."""
    if not isinstance(pattern, str) or not pattern:
        raise UsageError(f"The regex must be a non-empty string; got {pattern!r:.60}.")
    check_text(pattern)
    grammar = f"start: {lark_regex(pattern)}"
    check(grammar, "regex", gone)
    return Constraint(grammar)


def lark(grammar: str, gone: Event | None = None) -> Constraint:
    """Text that a grammar in llguidance's dialect of Lark derives from its rule `start`."""
    if not isinstance(grammar, str) or grammar.lstrip().startswith("{"):
        raise UsageError(f"The grammar must be text in Lark's syntax; got {grammar!r:.60}.")
    check(grammar, "grammar", gone)
    return Constraint(grammar)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Schema, lenient: bool) -> str:
    """With `lenient`, llguidance skips what it cannot enforce, so the finished answer must be checked."""
    options = _JSON_OPTIONS | {"lenient": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def check(grammar: str, what: str, gone: Event | None) -> None:
    """Refuses a grammar that does not compile. Its control tokens are looked up later, when there is a model."""
    if len(grammar) > MAX_GRAMMAR:
        raise UsageError(f"The {what} has over {MAX_GRAMMAR:,} characters. Shorten it.")
    check_text(grammar)
    stop_if(gone)
    if cause := _fault(_Check(grammar, gone)):
        raise UsageError(f"The {what} cannot be enforced: {cause}. Remove or rewrite that part.")


def stop_if(gone: Event | None) -> None:
    if gone is not None and gone.is_set():
        raise AbandonedError


def first_cause(message: str) -> str:
    """llguidance's message, without the listing and the place in a grammar that the user did not write."""
    lines = [line.strip() for line in message.strip().splitlines()]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", lines[0] if lines else "")
    cause = cause.replace("NoExtensionBias", "the model has no token that can continue it")
    details = [line.removeprefix("error: ") for line in lines[1:] if line.startswith(("error: ", "while processing"))]
    return " ".join([cause[:300], *(line[:200] for line in details[:1])]).rstrip(".")


@dataclass(frozen=True)
class _Check:
    grammar: str
    gone: Event | None = field(compare=False)  # so that it is no part of the cache's key


@lru_cache(maxsize=128)
def _fault(job: _Check) -> str:
    if sum(map(job.grammar.count, "([{\n")) > _SURELY_SHALLOW:
        return _trial(job)
    return first_cause(LLMatcher.validate_grammar(job.grammar))


def _trial(job: _Check) -> str:
    with _start_trial(job.grammar) as process:
        try:
            output = _wait(process, job.gone)
        finally:
            process.kill()
    if output is None:
        return f"it takes over {MAX_COMPILE_SECONDS} s to compile"
    if process.returncode > 0:
        cause = output.strip().rpartition("\n")[2]
        raise MachineError(f"The process that checks a large grammar failed: {cause}. Reinstall llguidance.")
    if process.returncode < 0:
        return "its references or rules nest too deeply"
    return first_cause(output)


def _start_trial(grammar: str) -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(filter(None, sys.path))
    try:
        with tempfile.TemporaryFile() as source:
            source.write(grammar.encode())
            source.seek(0)
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _TRIAL],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": paths},
            )
    except OSError as error:
        raise MachineError(f"The process that checks a large grammar cannot start: {error}. Try again.") from error


def _wait(process: subprocess.Popen[bytes], gone: Event | None) -> str | None:
    """What it printed, or its errors if it failed. None if it takes too long."""
    deadline = time.monotonic() + MAX_COMPILE_SECONDS
    while time.monotonic() < deadline:
        stop_if(gone)
        with suppress(subprocess.TimeoutExpired):
            printed, errors = process.communicate(timeout=_POLL_SECONDS)
            return (errors if process.returncode else printed).decode(errors="replace")
    return None
