"""Constraints on an answer, as llguidance's grammars. Each is checked here, with no model."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from laguna_core.errors import MachineError, UsageError
from laguna_core.settings import AnswerKind, Constraint
from laguna_core.text.vocabulary import check_text

MAX_GRAMMAR = 1 << 20  # characters
MAX_COMPILE_SECONDS = 10
LIMITS = LLParserLimits(verbose_errors=False)
# With one layout, punctuation is forced and a reply cannot run on in white space. Nothing is approximated.
_JSON_OPTIONS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# llguidance recurses through references without a limit, and a stack overflow ends the process. So a grammar with more
# brackets and lines than this is first tried in another process, on less stack than any thread has here.
_SURELY_SHALLOW = 400
_TRIAL = """
import resource, sys, threading
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1792 << 10)
threading.Thread(target=LLMatcher.validate_grammar, args=(sys.stdin.buffer.read().decode(),)).start()
"""


def json_schema(schema: Mapping[str, Any] | bool) -> Constraint:
    """JSON that is valid under the schema."""
    return checked(f"start: {json_rule(schema)}", "json", "schema")


def json_object() -> Constraint:
    return json_schema({"type": "object"})


def choices(options: Sequence[str]) -> Constraint:
    """Exactly one of these texts."""
    if not isinstance(options, list | tuple) or not options or not all(isinstance(o, str) and o for o in options):
        raise UsageError(f"The choices must be a list of non-empty strings; got {options!r:.60}.")
    texts = tuple(dict.fromkeys(options))
    constraint = checked(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}", "text", "choices")
    return replace(constraint, choices=texts)


def regex(pattern: str) -> Constraint:
    """Text that the pattern matches from end to end."""
    return checked(f"start: {regex_rule(pattern)}", "text", "regex")


def lark(grammar: str) -> Constraint:
    """Text that a grammar in llguidance's dialect of Lark derives from its rule `start`."""
    if not isinstance(grammar, str) or grammar.lstrip().startswith("{"):
        raise UsageError(f"The grammar must be text in Lark's syntax; got {grammar!r:.60}.")
    return checked(grammar, "text", "grammar")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_rule(pattern: str) -> str:
    """Digits and word characters are ASCII, as in JavaScript and JSON Schema."""
    if not isinstance(pattern, str) or not pattern:
        raise UsageError(f"The regex must be a non-empty string; got {pattern!r:.60}.")
    check_text(pattern)
    return f"/{regex_to_lark(pattern, 'dw')}/"


def json_rule(schema: object) -> str:
    if not isinstance(schema, Mapping | bool):
        raise UsageError(f"A JSON Schema must be an object; got {schema!r:.60}.")
    whole = dict(schema) if isinstance(schema, Mapping) else {} if schema else {"allOf": [False]}
    try:
        return "%json " + json.dumps(whole | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The schema is not JSON that can be used: {error}. Correct it.") from None


def checked(grammar: str, answer: AnswerKind, what: str) -> Constraint:
    if len(grammar) > MAX_GRAMMAR:
        raise UsageError(f"The {what} has over {MAX_GRAMMAR:,} characters. Shorten it.")
    check_text(grammar)
    if cause := _fault(grammar):
        raise UsageError(f"The {what} cannot be enforced: {cause}. Remove or rewrite that part.")
    return Constraint(grammar, answer)


def first_cause(message: str) -> str:
    """llguidance's message, without the listing and the place in a grammar that the user did not write."""
    lines = [line.strip() for line in message.strip().splitlines()]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", lines[0] if lines else "")
    cause = re.sub(r"are not supported\. Enable 'coerce_one_of'.*", "have branches that may overlap", cause)
    cause = cause.replace("NoExtensionBias", "no text can meet it")
    details = [line.removeprefix("error: ") for line in lines[1:] if line.startswith(("error: ", "while processing"))]
    return " ".join([cause[:300], *(line[:200] for line in details[:1])]).rstrip(".")


@lru_cache(maxsize=128)
def _fault(grammar: str) -> str:
    """A warning means that something would be ignored, so it is a fault too. Control tokens are checked later."""
    if sum(map(grammar.count, "([{\n")) > _SURELY_SHALLOW and (fault := _trial(grammar)):
        return fault
    _, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return next((first_cause(each) for each in messages if not each.startswith("no tokenizer")), "")


def _trial(grammar: str) -> str:
    command, paths = [sys.executable, "-P", "-c", _TRIAL], {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=MAX_COMPILE_SECONDS, env=os.environ | paths
        )
    except subprocess.TimeoutExpired:
        return f"it takes over {MAX_COMPILE_SECONDS} s to compile"
    except OSError as error:
        raise MachineError(f"The process that checks a large grammar cannot start: {error}. Try again.") from error
    if done.returncode > 0:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MachineError(f"The process that checks a large grammar failed: {cause}. Reinstall llguidance.")
    return "its references or rules nest too deeply" if done.returncode else ""
