"""The regular expressions of JSON Schema: those that a schema gives, and those that its formats stand for."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from laguna_core.errors import UsageError

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_CHARACTER = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_BASE64 = "[a-zA-Z0-9+/]"


def _groups(most: int) -> str:
    """Up to this many groups of an IPv6 address."""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _uuid(version: str = _HEX, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_SHORTENED_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_SHORTENED_IPV6})"
_WHOLE_TEXTS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"({_IPV4}|{_IPV6})",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//\[[0-9a-fA-F:.]+\])?{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?",
    "uuid": _uuid(variant=_HEX),
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "base64": f"({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?",
}
# Any other format, such as "path" or "password", is only a description, as JSON Schema says.
FORMATS = {name: f"^{pattern}$" for name, pattern in _WHOLE_TEXTS.items()}

# An escape, a character class, a count or any other character.
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|\{(?P<count>[0-9]{1,9})[,0-9]*+\}|.", re.DOTALL)
_LEADING_FLAGS = re.compile(r"(\(\?[a-z]+\))?")


def lark_regex(pattern: str) -> str:
    """Digits and word characters are ASCII, as in JavaScript and JSON Schema."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


@lru_cache(maxsize=1024)
def lark_search(pattern: str) -> str | None:
    """The texts in which the pattern is found, in Lark. None if it cannot be followed while decoding.

    That is so for look-around, word boundaries, references to groups, and anchors inside a group.
    """
    flags = _LEADING_FLAGS.match(pattern)
    assert flags is not None
    wholes = []
    for pieces in _alternatives(pattern[flags.end() :]):
        before = "" if pieces[:1] == ["^"] else "(?s:.*)"
        after = "" if pieces[-1:] == ["$"] else "(?s:.*)"
        inside = pieces[0 if before else 1 : None if after else -1]
        if "^" in inside or "$" in inside:
            return None
        wholes.append(f"{before}(?:{''.join(inside)}){after}")
    search = lark_regex(flags[0] + "|".join(wholes))
    return None if LLMatcher.validate_grammar(f"start: {search}") else search


def python_regex(pattern: str) -> Any:
    """Compiled by `regex`, which unlike `re` knows Unicode's properties and can stop a search that takes too long."""
    import regex  # few schemas need it

    try:
        return regex.compile(regex_to_lark(pattern, "dw"), regex.VERSION1)
    except (regex.error, RecursionError) as error:
        raise UsageError(f"The schema's pattern {pattern!r:.60} is not valid: {error}. Correct it.") from None


def unrolled_length(pattern: str) -> int:
    """The pattern's length with each count spelled out, so that `(ab){3}` has about three times that of `(ab)`."""
    open_groups = [0]
    repeated = 0  # the length of what a count here would repeat
    for piece in _PIECE.finditer(pattern):
        if piece[0] == "(":
            open_groups.append(0)
        elif piece[0] == ")" and len(open_groups) > 1:
            repeated = open_groups.pop()
            open_groups[-1] += repeated
        elif piece["count"]:
            open_groups[-1] += repeated * int(piece["count"])
        else:
            repeated = 1
            open_groups[-1] += 1
    return sum(open_groups)


def _alternatives(pattern: str) -> Iterator[list[str]]:
    """The pieces of each part between the bars that are outside every group."""
    pieces: list[str] = []
    depth = 0
    for piece in (match[0] for match in _PIECE.finditer(pattern)):
        if piece == "|" and depth == 0:
            yield pieces
            pieces = []
            continue
        pieces.append(piece)
        if piece == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
    yield pieces
