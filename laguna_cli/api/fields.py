"""The fields that a request may have: those that laguna honours, and those that it refuses."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from laguna_core.errors import UsageError

PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids")


class UnsupportedError(UsageError):
    """A well-formed request for something that laguna does not do."""


class Fields(msgspec.Struct, frozen=True):
    """None is absent. `Sampling` checks the ranges, and the codec what is inside messages and tools."""

    prompt: str | None = None
    messages: list[Any] | None = None
    prompt_token_ids: list[int] | None = None
    system: str | None = None
    think: bool | None = None
    tools: list[Any] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: str | tuple[str, ...] | None = None
    ignore_eos: bool | None = None
    think_budget: int | None = None
    stop_loops: bool | None = None


_SPELLINGS = ("max_completion_tokens", "tool_choice", "reasoning_effort", "chat_template_kwargs")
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
_READ_KEYS = ("id", *Fields.__struct_fields__, *_SPELLINGS)
KNOWN_KEYS = frozenset((*_READ_KEYS, *_NEUTRAL))


def read_fields(given: Mapping[str, Any]) -> Fields:
    """Keys outside KNOWN_KEYS are the caller's to carry or refuse."""
    values = {key: value for key, value in given.items() if value is not None and key in KNOWN_KEYS}
    for key, value in values.items():
        if key in _NEUTRAL and not any(_same(value, neutral) for neutral in _NEUTRAL[key]):
            raise UnsupportedError(f"{key} = {value!r:.60} is not supported. Remove it.")
    _respell(values)
    if len(forms := [key for key in PROMPT_KEYS if key in values]) != 1:
        found = " and ".join(forms) or "none"
        raise UsageError(f"Give exactly one of prompt, messages and prompt_token_ids; this has {found}.")
    if values.get("prompt") == "":
        raise UsageError("The prompt is empty. Give it some text.")
    for key in ("system", "think"):
        if key in values and "prompt_token_ids" in values:
            raise UsageError(f"prompt_token_ids are used as they are, so {key} cannot apply. Remove one of them.")
    try:
        return msgspec.convert(values, Fields)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).replace("`", "").replace(" | null", "").rpartition(" - at $.")
        raise UsageError(f"{path} has the wrong type. {cause}.") from None


def _respell(values: dict[str, Any]) -> None:
    """Adds laguna's spelling of each field that came in another's."""
    spelled = [
        ("max_tokens", values.get("max_completion_tokens")),
        ("think", values.get("chat_template_kwargs", {}).get("enable_thinking")),
        ("think", False if "reasoning_effort" in values else None),
    ]
    for key, value in spelled:
        if value is not None and values.setdefault(key, value) != value:
            raise UsageError(f"There are two different values for {key}. Keep one.")
    if values.get("tool_choice") == "none":
        values.pop("tools", None)


def _same(value: object, other: object) -> bool:
    """Equality as JSON has it: `"logprobs": 0` asks for something, and `false` does not."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)


@functools.lru_cache(maxsize=256)
def likely_meant(key: str) -> str | None:
    """The field that an unknown key looks like a misspelling of."""
    if key == "temp":
        return "temperature"
    matches = difflib.get_close_matches(key[:60].lower(), _READ_KEYS, n=1, cutoff=0.82)
    return matches[0] if matches else None
