"""A row's fields, in laguna's form or OpenAI's, turned into a prompt and sampling settings."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from laguna_cli.batch.rows import PROMPT_KEYS, Problem, Row
from laguna_cli.options import SamplingChoices
from laguna_core.errors import ContextError, UsageError
from laguna_core.settings import Sampling
from laguna_core.text.codec import Codec, Prompt
from laguna_core.text.messages import normalise_messages, normalise_tools

if TYPE_CHECKING:
    from laguna_core.load import Setup

_SAMPLING_KEYS = tuple(field.name for field in dataclasses.fields(Sampling))
_OPENAI_SPELLINGS = ("max_completion_tokens", "tool_choice", "reasoning_effort", "chat_template_kwargs")
_READ_KEYS = ("id", *PROMPT_KEYS, *_SAMPLING_KEYS, "system", "think", "tools", *_OPENAI_SPELLINGS)
# Requests that laguna cannot honour, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none"),
    "reasoning_effort": ("none",),
    "chat_template_kwargs": ({}, {"enable_thinking": True}, {"enable_thinking": False}),
    "modalities": (["text"],),
    "images": ([],),
}
# Keys of an OpenAI body that have no bearing on the reply.
_BOOKKEEPING = frozenset(
    ("model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "prediction")
    + ("prompt_cache_key", "prompt_cache_retention", "safety_identifier")
)
_OPENAI_ENVELOPE = ("custom_id", "method", "url", "body")
_OPENAI_URLS = ("/v1/chat/completions", "/chat/completions")


class _UnsupportedError(UsageError):
    """A well-formed request for something that laguna does not do."""


@dataclass(frozen=True)
class Question:
    """What the engine is asked for one row."""

    prompt: Prompt
    sampling: Sampling
    tools: list[dict[str, Any]] | None


def extra_fields(row: Row) -> dict[str, Any]:
    """The keys that laguna does not read, which are carried into the result."""
    known = _OPENAI_ENVELOPE if row.openai else (*_READ_KEYS, *_NEUTRAL)
    return {key: value for key, value in row.fields.items() if key not in known}


@functools.lru_cache(maxsize=256)
def likely_meant(key: str) -> str | None:
    """The field that an unknown key looks like a misspelling of."""
    if key == "temp":
        return "temperature"
    matches = difflib.get_close_matches(key[:60].lower(), _READ_KEYS, n=1, cutoff=0.82)
    return matches[0] if matches else None


def question_for(row: Row, setup: Setup, choices: SamplingChoices) -> Question | Problem:
    """A row's own fields come first, then the flags, then the model's defaults."""
    if row.problem:
        return row.problem
    try:
        fields = _plain_fields(_openai_body(row) if row.openai else row.fields)
        tools = normalise_tools(fields.get("tools", [])) or None
        sampling = _sampling(row, fields, choices, setup.codec.defaults)
        prompt = _prompt(fields, tools, choices, setup.codec)
        setup.check_prompt(prompt.token_ids)
    except UsageError as error:
        return problem_from(error)
    return Question(prompt, sampling, tools)


def problem_from(error: UsageError) -> Problem:
    codes = {ContextError: "context_length_exceeded", _UnsupportedError: "unsupported"}
    return Problem(codes.get(type(error), "invalid_row"), str(error))


def _openai_body(row: Row) -> dict[str, Any]:
    body, url = row.fields.get("body"), row.fields.get("url", _OPENAI_URLS[0])
    if row.id is None or not isinstance(body, dict):
        raise UsageError('An OpenAI batch line needs "custom_id" and a "body" object with "messages".')
    if url not in _OPENAI_URLS or row.fields.get("method", "POST") != "POST":
        raise _UnsupportedError(f"Only POST {_OPENAI_URLS[0]} is supported; got {url!r:.60}.")
    for key, value in body.items():
        if value is not None and key not in _READ_KEYS and key not in _NEUTRAL and key not in _BOOKKEEPING:
            fix = f"Did you mean {meant}?" if (meant := likely_meant(key)) else "Remove it."
            raise _UnsupportedError(f"{key!r:.60} in the body is not supported. {fix}")
    return body


def _plain_fields(given: dict[str, Any]) -> dict[str, Any]:
    """The fields without nulls, and with OpenAI's spellings replaced by laguna's."""
    fields = {key: value for key, value in given.items() if value is not None}
    for key, neutral in _NEUTRAL.items():
        if key in fields and not any(_same(fields[key], value) for value in neutral):
            raise _UnsupportedError(f"{key} = {fields[key]!r:.60} is not supported. Remove it from the row.")
    spelled = [
        ("max_tokens", fields.get("max_completion_tokens")),
        ("think", fields.get("chat_template_kwargs", {}).get("enable_thinking")),
        ("think", False if "reasoning_effort" in fields else None),
    ]
    for key, value in spelled:
        if value is not None and fields.setdefault(key, value) != value:
            raise UsageError(f"The row gives two different values for {key}. Keep one.")
    if fields.get("tool_choice") == "none":
        fields.pop("tools", None)
    return fields


def _same(value: object, other: object) -> bool:
    """Equality as JSON has it: `"logprobs": 0` asks for something, and `false` does not."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def _sampling(row: Row, fields: dict[str, Any], choices: SamplingChoices, defaults: Sampling) -> Sampling:
    given = {key: fields[key] for key in _SAMPLING_KEYS if key in fields}
    if isinstance(stop := given.get("stop"), str | list):
        given["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
    if given.get("top_k") == -1:  # vLLM's spelling of "off"
        given["top_k"] = 0
    if choices.seed is not None:
        given.setdefault("seed", row.seed(choices.seed))
    return dataclasses.replace(choices.apply(defaults), **given)


def _prompt(
    fields: dict[str, Any], tools: list[dict[str, Any]] | None, choices: SamplingChoices, codec: Codec
) -> Prompt:
    forms = [key for key in PROMPT_KEYS if key in fields]
    if len(forms) != 1:
        found = " and ".join(forms) or "none"
        raise UsageError(f"A row needs exactly one of prompt, messages and prompt_token_ids; this one has {found}.")
    if "prompt_token_ids" in fields:
        return _given_ids(fields)
    system, think = fields.get("system", choices.system), fields.get("think", choices.think)
    if not isinstance(system, str | None):
        raise UsageError(f"system must be a string; got {system!r:.60}.")
    if not isinstance(think, bool | None):
        raise UsageError(f"think must be true or false; got {think!r:.60}.")
    if "messages" in fields:
        messages = normalise_messages(fields["messages"])
    elif isinstance(fields["prompt"], str) and fields["prompt"]:
        messages = [{"role": "user", "content": fields["prompt"]}]
    else:
        raise UsageError(f"prompt must be a string that is not empty; got {fields['prompt']!r:.60}.")
    if messages[0]["role"] == "system":
        if "system" in fields:
            raise UsageError('The row has both "system" and a system message. Keep one.')
    elif system is not None:
        messages.insert(0, {"role": "system", "content": system})
    return codec.prompt(messages, think=think, tools=tools)


def _given_ids(fields: dict[str, Any]) -> Prompt:
    ids = fields["prompt_token_ids"]
    if not isinstance(ids, list) or any(type(token) is not int for token in ids):
        raise UsageError(f"prompt_token_ids must be a list of whole numbers; got {ids!r:.60}.")
    for key in ("system", "think"):
        if key in fields:
            raise UsageError(f"prompt_token_ids are used as they are, so {key} cannot apply. Remove one of them.")
    return Prompt(tuple(ids), 0)
