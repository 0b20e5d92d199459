"""A checkpoint's chat template, rendered in Jinja's sandbox."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from laguna_core.errors import ModelError, UsageError

_NOT_ASCII_OR_MARK = re.compile("[^\x00-\x7f\ud800-\udfff]+")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which the model never saw in training."""
    text = json.dumps(value, ensure_ascii=False, **layout)
    return _NOT_ASCII_OR_MARK.sub(lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise UsageError(f"The model's chat template refuses these messages: {message}")


def is_stub(source: str) -> bool:
    """Whether it only includes the file with the real template."""
    return re.search(r"\{%[-+]?\s*include\b[^%]*chat_template\.jinja", source) is not None


class Template:
    """`variables` holds the names that the template reads, which tell what it can do."""

    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _tojson
        try:
            self.variables = frozenset(meta.find_undeclared_variables(environment.parse(source)))
            self._template = environment.from_string(source, globals={"raise_exception": _refuse, **token_names})
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The model's chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Download the model again, or correct its chat_template.jinja."
            ) from None

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> Iterator[str]:
        """The prompt for the next reply, piece by piece."""
        try:
            yield from self._template.generate(variables, messages=messages, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise UsageError(
                f"The model's chat template fails on these messages ({type(error).__name__}: {error}). "
                "Check the messages and the model's chat_template.jinja."
            ) from None
