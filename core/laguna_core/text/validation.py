"""Checks a finished answer against its whole schema, with jsonschema.

It runs between two steps of the engine, so it has a time limit, and the keywords that jsonschema would check with a
backtracking search or pair by pair are checked here.
"""

import json
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from jsonschema import Draft201909Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from laguna_core.text.decodable import Schema, subschemas
from laguna_core.text.patterns import FORMATS, python_regex

MAX_SECONDS = 1.0

Faults = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Schema], Faults]  # takes the validator, its own value, the instance and the schema


def violation(schema_json: str, value: object) -> str | None:
    """How the value fails the schema, or None if it fits."""
    try:
        fault = best_match(_validator(json.loads(schema_json)).iter_errors(value))
    except TimeoutError:
        return f"checking it took over {MAX_SECONDS:g} s"
    except Exception as error:  # jsonschema raises whatever a malformed keyword leads to
        return f"the schema cannot be applied to it ({type(error).__name__}: {error!s:.200})"
    return None if fault is None else f"{fault.json_path:.100} breaks {fault.validator}: {fault.message:.200}"


def _validator(schema: Schema) -> Any:
    parts = list(subschemas(schema))
    has_old_tuples = any(isinstance(part.get("items"), list) for part in parts)
    draft = validators.validator_for(schema, Draft201909Validator if has_old_tuples else Draft202012Validator)
    for part in parts:
        part.pop("$schema", None)  # jsonschema would change back to its own keywords there
    keywords = _Keywords(time.thread_time() + MAX_SECONDS)
    own: dict[str, Keyword] = {
        "format": keywords.format,
        "pattern": keywords.pattern,
        "patternProperties": keywords.pattern_properties,
        "additionalProperties": keywords.additional_properties,
        "uniqueItems": keywords.unique_items,
    }
    timed = {name: keywords.timed(check) for name, check in (dict(draft.VALIDATORS) | own).items()}
    return validators.extend(draft, timed)(schema, registry=Registry())  # the default registry fetches URLs


class _Keywords:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def timed(self, check: Keyword) -> Keyword:
        def check_in_time(validator: Any, value: Any, instance: Any, schema: Schema) -> Faults:
            self._seconds_left()
            return check(validator, value, instance, schema)

        return check_in_time

    def format(self, validator: Any, name: str, instance: Any, schema: Schema) -> Faults:
        if isinstance(instance, str) and name in FORMATS and not self._found(FORMATS[name], instance):
            yield ValidationError(f"{instance!r} is not a {name}")

    def pattern(self, validator: Any, pattern: str, instance: Any, schema: Schema) -> Faults:
        if isinstance(instance, str) and not self._found(pattern, instance):
            yield ValidationError(f"{instance!r} does not match {pattern!r}")

    def pattern_properties(self, validator: Any, by_pattern: Schema, instance: Any, schema: Schema) -> Faults:
        for key in instance if isinstance(instance, dict) else ():
            for pattern, wanted in by_pattern.items():
                if self._found(pattern, key):
                    yield from validator.descend(instance[key], wanted, path=key)

    def additional_properties(self, validator: Any, wanted: Any, instance: Any, schema: Schema) -> Faults:
        for key in instance if isinstance(instance, dict) else ():
            named = key in schema.get("properties", ())
            if not named and not any(self._found(pattern, key) for pattern in schema.get("patternProperties", ())):
                yield from validator.descend(instance[key], wanted, path=key)

    def unique_items(self, validator: Any, wanted: bool, instance: Any, schema: Schema) -> Faults:
        if wanted and isinstance(instance, list) and len(set(map(_hashable, instance))) < len(instance):
            yield ValidationError(f"{instance!r} has an item twice")

    def _found(self, pattern: str, text: str) -> bool:
        return python_regex(pattern).search(text, timeout=self._seconds_left()) is not None

    def _seconds_left(self) -> float:
        left = self._deadline - time.thread_time()
        if left <= 0:
            raise TimeoutError
        return left


def _hashable(value: Any) -> Hashable:
    """Equal where JSON Schema calls the values equal: 1 is 1.0, but it is not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("array", *map(_hashable, value))
    return ("boolean", value) if isinstance(value, bool) else value
