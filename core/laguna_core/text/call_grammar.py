"""Tool calls as a grammar, in Laguna's own format: strings are written raw, and other values as JSON."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

from laguna_core.errors import UsageError
from laguna_core.settings import AnswerKind, Constraint
from laguna_core.text.decodable import Schema, decodable
from laguna_core.text.grammar import MAX_GRAMMAR, AbandonedError, check, json_rule, literal, stop_if
from laguna_core.text.patterns import lark_regex, lark_search
from laguna_core.text.schema import JSON_TYPES, Parameters, follow, own_types
from laguna_core.text.tool_calls import CALL_END, CALL_START, VALUE_END

MAX_TOOLS = 1024  # llguidance cannot choose among more than 2,000 branches

Function = Mapping[str, Any]
Branch = list[Schema]  # schemas that all hold for one value


def _not_starting_with(words: Collection[str]) -> str:
    """A regex for text that has no "<" and starts with none of the words."""
    letters = sorted({word[0] for word in words})
    ways = [f"[^<{''.join(letters)}][^<]*"]
    for letter in letters:
        rests = [word[1:] for word in words if word[0] == letter]
        if "" not in rests:
            ways.append(letter + _not_starting_with(rests))
    return f"({'|'.join(ways)})?"


# The format has no escapes, so a value that spelled its tags could not be read back. llguidance's `~` says that more
# briefly, but with it llguidance cannot tell that a value has ended: it panics, or tries every length up to maxLength.
_WITHOUT_TAGS = f"[^<]*(<{_not_starting_with(['arg_key>', '/arg_key>', 'arg_value>', '/arg_value>'])})*"
_END = literal(VALUE_END)
_COMMON = rf"""
RAW: {lark_regex(_WITHOUT_TAGS)}
RAW_VALUE: RAW {_END}
any_argument: "<arg_key>" /[^<>\s]+/ "</arg_key><arg_value>" RAW_VALUE
"""
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_OF_STRINGS = ("pattern", "minLength", "maxLength")
_ALL_TYPES = frozenset().union(*JSON_TYPES.values())
_LEAST_COST = 64  # characters that each branch counts for
_DEEPEST = 32  # references and unions around one argument


@dataclass(frozen=True)
class _Call:
    """The grammar of one tool's call."""

    rules: str
    schema: str | None = None  # as JSON, if the finished call must be checked against it


def tool_calls(
    tools: Sequence[Mapping[str, Any]],
    required: bool = False,
    name: str | None = None,
    answer: Constraint | None = None,
    gone: Event | None = None,
) -> Constraint | None:
    """The constraint for a reply with these normalised tools, or None if it needs none.

    With `name` the reply is one call of that tool, and with `required` one call or more. Otherwise it is `answer` or
    calls; without `answer`, any text and then any calls.
    """
    functions = [tool["function"] for tool in tools if name in (None, tool["function"]["name"])]
    forced = required or name is not None
    if forced and not functions:
        wanted = "a call" if name is None else f"a call of {name!r:.60}"
        raise UsageError(f"tool_choice asks for {wanted}, but there is no such tool. Declare it in tools.")
    if not functions or not (forced or answer or any(each.get("strict") for each in functions)):
        return answer
    if len(functions) > MAX_TOOLS:
        raise UsageError(
            f"Calls can be constrained for at most {MAX_TOOLS:,} tools, and this request has {len(functions):,}. "
            "Declare fewer, or drop strict and tool_choice."
        )
    kind: AnswerKind
    if forced:
        start = "start: calls" if name is None else "start: call"
        kind = "calls"
        answer = None
    elif answer is None:
        start = "start: /(?s:.+)/? calls?"
        kind = "free"
    else:
        start = f"start: answer | calls\nanswer: %lark {{\n{answer.grammar}\n}}"
        kind = answer.answer

    calls = _calls(functions, forced, gone, check_each=False)
    try:
        grammar = _checked(start, calls, gone)
    except AbandonedError:
        raise
    except UsageError:  # only now is it worth finding the tool at fault
        calls = _calls(functions, forced, gone, check_each=True)
        grammar = _checked(start, calls, gone)
    named = zip(functions, calls, strict=True)
    call_schemas = tuple((function["name"], call.schema) for function, call in named if call.schema)
    return Constraint(grammar, kind, schema=answer.schema if answer else None, call_schemas=call_schemas)


def _checked(start: str, calls: Sequence[_Call], gone: Event | None) -> str:
    names = " | ".join(f"call{number}" for number in range(len(calls)))
    rules = [
        start,
        'calls: call ("\\n"? call)*',
        f"call: {CALL_START} ({names}) {CALL_END}",
        *(call.rules for call in calls),
        _COMMON,
    ]
    grammar = "\n".join(rules)
    check(grammar, "tools", gone)
    return grammar


def _calls(functions: Sequence[Function], forced: bool, gone: Event | None, check_each: bool) -> list[_Call]:
    """A tool that is not strict has its schema enforced only in a forced call, and only as far as a grammar can."""
    calls = []
    room = MAX_GRAMMAR
    for number, function in enumerate(functions):
        stop_if(gone)
        head = f"call{number}: {literal(function['name'])}"
        strict = bool(function.get("strict"))
        parameters = function.get("parameters") or {}
        call = _Call(f"{head} any_argument*")
        if strict or (forced and parameters.get("properties")):
            try:
                enforced = _Arguments(parameters, label=str(number)).call(head)
                if check_each:
                    check(f"start: call{number}\n{enforced.rules}\n{_COMMON}", "schema", gone)
                call = enforced if strict else _Call(enforced.rules)
            except AbandonedError:
                raise
            except UsageError as error:
                if strict:
                    raise UsageError(f"The strict tool {function['name']!r:.60}: {error}") from None
        calls.append(call)
        room -= len(call.rules)
        if room < 0:
            raise UsageError(f"As a grammar, the tools have over {MAX_GRAMMAR:,} characters. Declare fewer.")
    return calls


class _Arguments:
    """The named arguments of one tool, in the schema's order."""

    def __init__(self, parameters: Mapping[str, Any], label: str) -> None:
        self._split = decodable(parameters)
        self._root = self._split.schema
        self._label = label
        self._whole = self._split.whole  # whether the rules enforce all of the schema
        self._parameters = Parameters(self._root)
        self._rules: list[str] = []
        self._room = MAX_GRAMMAR

    def call(self, head: str) -> _Call:
        try:
            forms = [self._form(branch) for branch in self._branches(self._root, depth=0)]
        except (TypeError, AttributeError, RecursionError) as error:  # such as a list for "properties"
            raise UsageError(f"Its parameters are not a valid JSON Schema ({error}). Correct them.") from None
        if not forms:
            raise UsageError("No arguments can meet its schema. Correct it.")
        rules = "\n".join([f"{head} ({' | '.join(forms)})", *self._rules])
        return _Call(rules, None if self._whole else self._split.original)

    def _form(self, branch: Branch) -> str:
        """One way to write all the arguments. A union of objects has one for each member."""
        required = dict.fromkeys(key for schema in branch for key in schema.get("required", ()))
        named = dict.fromkeys(key for schema in branch for key in schema.get("properties", {})) | required
        if any(keyword in schema for schema in branch for keyword in ("patternProperties", "enum", "const")):
            self._whole = False
        if not named:
            is_record = any(schema.get("additionalProperties") or schema.get("patternProperties") for schema in branch)
            if is_record:
                self._whole = False
            return "any_argument*" if is_record else '""'
        arguments = []
        for key in named:
            if not key or key != key.strip() or "<" in key:
                raise UsageError(f"A call cannot spell the argument name {key!r:.60}. Rename it.")
            values = self._values([_schema_of(key, schema) for schema in branch])
            if not values and key in required:
                raise UsageError(f"No value of the argument {key!r:.60} can be written. Correct its schema.")
            if values:
                opening = literal(f"<arg_key>{key}</arg_key><arg_value>")
                optional = "" if key in required else "?"
                arguments.append(f"({opening} ({' | '.join(values)})){optional}")
        return " ".join(arguments) or '""'

    def _values(self, schemas: list[Any]) -> list[str]:
        """The ways to write a value that meets all these schemas, and the tag that ends it."""
        schemas = [schema for schema in schemas if schema is not True]
        if False in schemas:
            return []
        types = self._parameters.types_of(schemas)
        if types and "string" not in types:
            return [self._json(schemas)]
        if types - {"string", "null"}:
            self._whole = False  # a string such as 12 is read as a number, which may not meet the numbers' bounds
        ways = [way for branch in self._branches({"allOf": schemas}, depth=0) for way in self._ways(branch)]
        # llguidance's lexer never goes back, so free text would take the start of a JSON value for its own.
        if any(way.startswith(("RAW", "TEXT")) for way in ways) and any(way.startswith("json") for way in ways):
            self._whole = False
            return ["RAW_VALUE"]
        return ways

    def _ways(self, branch: Branch) -> list[str]:
        types = set(_ALL_TYPES)
        for schema in branch:
            if "type" in schema:
                types &= own_types(schema)
        lists = [[schema["const"]] for schema in branch if "const" in schema]
        lists += [schema["enum"] for schema in branch if "enum" in schema]
        if lists:
            if len(lists) > 1 or any(keyword in schema for schema in branch for keyword in _OF_STRINGS):
                self._whole = False
            return self._listed([value for value in lists[0] if types & JSON_TYPES[type(value)]])
        ways = [self._text(branch)] if "string" in types else []
        if types == _ALL_TYPES:
            return ways
        ways += self._listed([word for word in (None, True, False) if types & JSON_TYPES[type(word)]])
        others = sorted(types - {"string", "null", "boolean"})
        if others:
            ways.append(self._json([*branch, {"type": others}]))
        return ways

    def _branches(self, schema: Any, depth: int) -> list[Branch]:
        """The schema as a union, with its references followed."""
        self._spend(_LEAST_COST)
        if isinstance(schema, bool):
            return [[]] if schema else []
        if depth > _DEEPEST:
            raise UsageError(f"Its references or unions nest over {_DEEPEST} deep. Flatten them.")
        branches = [[{key: value for key, value in schema.items() if key not in (*_COMBINING, "$defs")}]]
        unions = [[part] for part in schema.get("allOf", ())]
        unions += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        if "$ref" in schema:
            unions.append([self._target(schema["$ref"])])
        for union in unions:
            members = [branch for member in union for branch in self._branches(member, depth + 1)]
            self._spend(len(branches) * len(members) * _LEAST_COST)
            branches = [branch + member for branch in branches for member in members]
        return branches

    def _target(self, reference: object) -> object:
        target = follow(self._root, reference)
        if target is None:
            raise UsageError(f"Its reference {reference!r:.60} does not point into the same schema. Correct it.")
        return target

    def _listed(self, values: list[Any]) -> list[str]:
        if not values:
            return []
        texts = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values)
        return [self._named("LISTED", " | ".join(literal(text + VALUE_END) for text in texts))]

    def _text(self, branch: Branch) -> str:
        parts = ["RAW"]
        for schema in branch:
            if "minLength" in schema or "maxLength" in schema:
                least = _count(schema.get("minLength", 0))
                most = _count(schema["maxLength"]) if "maxLength" in schema else ""
                parts.append(f"/(?s:.{{{least},{most}}})/")
            if "pattern" in schema:
                parts.append(lark_search(schema["pattern"]) or "RAW")
        return "RAW_VALUE" if len(parts) == 1 else self._named("TEXT", f"({' & '.join(parts)}) {_END}")

    def _json(self, schemas: list[Any]) -> str:
        moved: Schema = {"allOf": _moved(schemas)}
        if moved["allOf"] != schemas:
            root = {key: value for key, value in _moved(self._root).items() if key not in ("$id", "$schema")}
            moved["$defs"] = {"tool": root}
        rule = json_rule(moved, lenient=not self._split.whole)
        return f"{self._named('json', rule)} {_END}"

    def _named(self, kind: str, body: str) -> str:
        name = f"{kind}{self._label}_{len(self._rules)}"
        self._spend(len(body))
        self._rules.append(f"{name}: {body}")
        return name

    def _spend(self, characters: int) -> None:
        """References and unions can multiply a schema's size."""
        self._room -= characters
        if self._room < 0:
            raise UsageError(f"With its references spelled out, it has over {MAX_GRAMMAR:,} characters. Shorten it.")


def _schema_of(key: str, schema: Schema) -> Any:
    """What an object's schema asks of this key's value. Whatever patternProperties asks is checked afterwards."""
    if key in schema.get("properties", {}):
        return schema["properties"][key]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)


def _count(value: object) -> int:
    if not isinstance(value, int | float) or value < 0 or value != int(value):
        raise UsageError(f"minLength and maxLength must be whole numbers; got {value!r:.60}.")
    return int(value)


def _moved(value: Any) -> Any:
    """With its references pointing into `$defs/tool`, where the tool's whole schema is put."""
    if isinstance(value, list):
        return [*map(_moved, value)]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item) for key, item in value.items()}
    reference = value.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/tool" + reference[1:]
    return moved
