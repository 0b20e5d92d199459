"""Splits a JSON Schema into what a grammar can enforce while decoding, and what must be checked afterwards."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from laguna_core.errors import UsageError
from laguna_core.text.patterns import FORMATS, lark_search, python_regex, unrolled_length
from laguna_core.text.schema import follow
from laguna_core.text.vocabulary import check_text

MAX_SCHEMA = 1 << 20  # characters
MAX_UNROLLED_PATTERN = 100_000  # characters; the library that checks a finished answer spells each count out

Schema = dict[str, Any]

# In its lenient mode, llguidance leaves these out or enforces them in part.
_CHECKED_AFTERWARDS = frozenset(
    ("not", "if", "then", "else", "oneOf", "$dynamicRef", "$dynamicAnchor")
    + ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems")
    + ("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties")
    + ("dependencies", "dependentRequired", "dependentSchemas")
)
_HOLD_SCHEMAS = frozenset(
    ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
    + ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
    + ("additionalProperties", "unevaluatedProperties", "propertyNames")
)
_HOLD_NAMED_SCHEMAS = frozenset(
    ("properties", "patternProperties", "dependencies", "dependentSchemas", "$defs", "definitions")
)


@dataclass(frozen=True)
class Decodable:
    schema: Schema  # for the grammar
    original: str  # as JSON
    whole: bool  # whether the grammar enforces all of the original


def decodable(schema: object) -> Decodable:
    original = _as_json(schema)
    root = json.loads(original)
    parts = list(subschemas(root))
    for part in parts:
        _drop_what_says_nothing(part)
        _spell_out_format(part)
    whole = not any(_CHECKED_AFTERWARDS & part.keys() for part in parts)
    patterns = [(part, part["pattern"]) for part in subschemas(root) if isinstance(part.get("pattern"), str)]
    for part, pattern in patterns:
        if lark_search(pattern) is None:
            del part["pattern"]
            whole = False
    for part in parts:
        _spell_out_keys(part, root)
        _require_tag(part, root)
    if not whole:
        _refuse_what_cannot_be_checked(json.loads(original))
    return Decodable(root, original, whole)


def subschemas(root: Schema) -> Iterator[Schema]:
    """The schema and all those inside it. A property that is named like a keyword is not taken for one."""
    waiting: list[object] = [root]
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLD_SCHEMAS:
                waiting += value if isinstance(value, list) else [value]
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                waiting += value.values()


def _as_json(schema: object) -> str:
    if isinstance(schema, bool):
        schema = {} if schema else {"allOf": [False]}
    if not isinstance(schema, Mapping):
        raise UsageError(f"A JSON Schema must be an object; got {schema!r:.60}.")
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The schema is not JSON that can be used: {error}. Correct it.") from None
    if len(text) > MAX_SCHEMA:
        raise UsageError(f"The schema has over {MAX_SCHEMA:,} characters. Shorten it.")
    check_text(text)
    return text


def _also(schema: Schema, more: object) -> None:
    others = schema.setdefault("allOf", [])
    if isinstance(others, list):  # llguidance refuses anything else
        others.append(more)


def _drop_what_says_nothing(schema: Schema) -> None:
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("not") == {}:  # zod's way to allow nothing
        del schema["not"]
        _also(schema, False)


def _spell_out_format(schema: Schema) -> None:
    """llguidance knows formats only inside JSON's quotes, and a tool call writes its strings without them."""
    pattern = FORMATS.get(str(schema.pop("format", None)))
    if pattern is None:
        return
    if "pattern" in schema:
        _also(schema, {"pattern": pattern})
    else:
        schema["pattern"] = pattern


def _spell_out_keys(schema: Schema, root: Schema) -> None:
    """Writes the keys that a record allows in the keywords that llguidance knows."""
    keys = schema.get("propertyNames")
    if isinstance(keys, dict) and "$ref" in keys:
        keys = follow(root, keys["$ref"])
    if not isinstance(keys, dict) or "properties" in schema or "patternProperties" in schema:
        return
    values = schema.get("additionalProperties", True)
    listed = [keys["const"]] if "const" in keys else keys.get("enum")
    if isinstance(listed, list):
        schema["properties"] = {key: values for key in listed if isinstance(key, str)}
        schema["additionalProperties"] = False
    elif "pattern" in keys:
        schema["patternProperties"] = {str(keys["pattern"]): values}
        schema["additionalProperties"] = False


def _require_tag(union: Schema, root: Schema) -> None:
    """pydantic leaves a tag with a default optional, but cannot read a member of the union that has none."""
    discriminator = union.get("discriminator")
    members = union.get("oneOf")
    if not isinstance(discriminator, dict) or not isinstance(members, list):
        return
    tag = str(discriminator.get("propertyName"))
    for member in members:
        if isinstance(member, dict) and "$ref" in member:
            member = follow(root, member["$ref"])
        if not isinstance(member, dict) or not isinstance(member.get("properties"), dict):
            continue
        required = member.get("required", [])
        if tag in member["properties"] and isinstance(required, list) and tag not in required:
            member["required"] = [*required, tag]


def _refuse_what_cannot_be_checked(root: Schema) -> None:
    parts = list(subschemas(root))
    patterns = [part["pattern"] for part in parts if isinstance(part.get("pattern"), str)]
    key_patterns = [key for part in parts for key in _keys(part.get("patternProperties"))]
    if key_patterns and any("unevaluatedProperties" in part for part in parts):
        raise UsageError("The schema cannot have both unevaluatedProperties and patternProperties. Remove one.")
    if sum(map(unrolled_length, {*patterns, *key_patterns})) > MAX_UNROLLED_PATTERN:
        raise UsageError(
            f"With their counts spelled out, the schema's patterns have over {MAX_UNROLLED_PATTERN:,} characters. "
            "Use minLength for long strings."
        )
    for pattern in {*patterns, *key_patterns}:
        python_regex(pattern)


def _keys(value: object) -> list[str]:
    return list(value) if isinstance(value, dict) else []
