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
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    preserve_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # the keys that no other field stands for
    reasoning_effort: str | None = None  # Laguna has no levels: any but "none" turns thinking on
    n: int | None = None
    logprobs: bool | int | None = None  # chat completions' switch, or plain completions' number of alternatives
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[str, float] | list[tuple[int, float]] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_choice: list[str] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None


# Other programs' names for those fields.
_SPELLINGS = {
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("num_predict", "n_predict"), "max_tokens"),
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "enable_thinking": "think",
}
_TEMPLATE_KEYS = {"enable_thinking": "think", "thinking": "think", "preserve_thinking": "preserve_thinking"}
_NO_THINKING = ("none", "off", "disabled")
# Other engines' fields, by the values that ask for nothing. Any other value is refused, unless _SPELLINGS has the key.
_NEUTRAL_VALUES: tuple[tuple[tuple[object, ...], str], ...] = (
    ((1,), "best_of num_beams num_return_sequences repeat_penalty length_penalty typical_p"),
    ((0,), "n_probs min_tokens min_new_tokens no_repeat_ngram_size"),
    ((0,), "mirostat dry_multiplier xtc_probability dynatemp_range top_a"),
    ((False,), "return_logprob use_beam_search include_stop_str_in_output no_stop_trim add_special_tokens"),
    ((True,), "parallel_tool_calls skip_special_tokens"),
    (({}, []), "stop_token_ids bad_words logits_processors images"),
    (({},), "extra_body sampling_params generation_config generation_kwargs"),
    ((), "guided_whitespace_pattern structural_tag allowed_token_ids"),
    ((), "truncate_prompt_tokens prompt_embeds chat_template web_search_options lora_path do_sample"),
    ((-1,), "num_predict n_predict"),
    ((["text"],), "modalities"),
)
_NEUTRAL = {key: values for values, keys in _NEUTRAL_VALUES for key in keys.split()}
_READ_KEYS = ("id", *Fields.__struct_fields__, *_SPELLINGS)
KNOWN_KEYS = frozenset((*_READ_KEYS, *_NEUTRAL))
# Request fields elsewhere, but as likely to be a data set's own columns.
DOUBTFUL_KEYS = frozenset(
    ("audio", "documents", "echo", "ebnf", "format", "function", "function_call", "functions", "grammar", "raw")
    + ("instructions", "json_schema", "options", "reasoning", "regex", "suffix", "system_prompt", "thinking")
)


def read_fields(given: Mapping[str, Any]) -> Fields:
    """Keys outside KNOWN_KEYS are the caller's to carry or refuse."""
    values = {key: _whole(value) for key, value in given.items() if value is not None and key in KNOWN_KEYS}
    for key in [key for key in values if key in _NEUTRAL]:
        if any(_same(values[key], neutral) for neutral in _NEUTRAL[key]):
            del values[key]
        elif key not in _SPELLINGS:
            raise UnsupportedError(f"{key} = {values[key]!r:.60} is not supported. Remove it.")
    _respell(values)
    if len(forms := [key for key in PROMPT_KEYS if key in values]) != 1:
        found = " and ".join(forms) or "none"
        raise UsageError(f"Give exactly one of prompt, messages and prompt_token_ids; this has {found}.")
    if values.get("prompt") == "":
        raise UsageError("The prompt is empty. Give it some text.")
    for key in ("system", "think", "preserve_thinking", "continue_final_message"):
        if key in values and "prompt_token_ids" in values:
            raise UsageError(f"prompt_token_ids are used as they are, so {key} cannot apply. Remove one of them.")
    try:
        return msgspec.convert(values, Fields)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).replace("`", "").replace(" | null", "").rpartition(" - at $.")
        raise UsageError(f"{path} has the wrong type. {cause}.") from None


def with_thinking(body: Mapping[str, Any]) -> dict[str, Any]:
    """An API's body with `thinking` and `reasoning` in laguna's fields. In a data set, those may be columns."""
    fields = dict(body)
    for key in ("thinking", "reasoning"):
        effort, budget = _effort(key, fields.pop(key, None))
        if effort in _NO_THINKING or fields.get("reasoning_effort") is None:
            fields["reasoning_effort"] = effort
        if budget is not None:
            fields["think_budget"] = budget
    return fields


def _effort(key: str, asked: object) -> tuple[object, object]:
    """The effort and the budget, from the forms of Anthropic, DeepSeek, OpenAI and OpenRouter."""
    if asked is None or isinstance(asked, str):
        return asked, None
    if isinstance(asked, bool):
        asked = {"enabled": asked}
    if not isinstance(asked, dict):
        raise UsageError(f'{key} = {asked!r:.60} is not valid. Give an object such as {{"effort": "none"}}.')
    if asked.get("type") == "disabled" or asked.get("enabled") is False:
        return "none", None
    wanted = "medium" if asked.get("type") or asked.get("enabled") else None
    return asked.get("effort") or wanted, asked.get("budget_tokens", asked.get("max_tokens"))


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and pandas writes 20 as 20.0. Past 2**53 a float has lost digits."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


def _respell(values: dict[str, Any]) -> None:
    """Adds laguna's spelling of each field that came in another's."""
    template = values.get("chat_template_kwargs", {})
    if not isinstance(template, dict):
        raise UnsupportedError(f"chat_template_kwargs = {template!r:.60} is not supported. Give an object.")
    values["chat_template_kwargs"] = {key: template[key] for key in template.keys() - _TEMPLATE_KEYS} or None
    spelled = [(key, values.get(other)) for other, key in _SPELLINGS.items()]
    spelled += [(key, template.get(other)) for other, key in _TEMPLATE_KEYS.items()]
    if values.get("reasoning_effort") in _NO_THINKING:
        spelled.append(("think", False))
    opens = values.get("add_generation_prompt")
    if isinstance(opens, bool) and values.setdefault("continue_final_message", not opens) == opens:
        raise UsageError(f"continue_final_message and add_generation_prompt cannot both be {str(opens).lower()}.")
    for key, value in spelled:
        if value is not None and values.setdefault(key, value) != value:
            raise UsageError(f"There are two different values for {key}. Keep one.")


def _same(value: object, other: object) -> bool:
    """Equality as JSON has it: 0 is not false."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)


@functools.lru_cache(maxsize=256)
def likely_meant(key: str) -> str | None:
    """The field that an unknown key looks like a misspelling of."""
    if key == "temp":
        return "temperature"
    matches = difflib.get_close_matches(key[:60].lower(), _READ_KEYS, n=1, cutoff=0.82)
    return matches[0] if matches else None
