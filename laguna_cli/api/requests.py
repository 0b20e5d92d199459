"""A request's fields, in laguna's spelling or OpenAI's, turned into a prompt and sampling settings."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from laguna_cli.api.fields import Fields
from laguna_cli.options import RANDOM_SEED, SamplingChoices
from laguna_core.errors import UsageError
from laguna_core.settings import Sampling
from laguna_core.text.codec import Prompt
from laguna_core.text.messages import normalise_messages, normalise_tools

if TYPE_CHECKING:
    from laguna_core.load import Setup


@dataclass(frozen=True)
class Question:
    """What the engine is asked."""

    prompt: Prompt
    sampling: Sampling


def ask(fields: Fields, setup: Setup, choices: SamplingChoices) -> Question:
    """The request's own fields come first, then the flags, then the model's defaults."""
    sampling = _sampling(fields, choices.apply(setup.codec.defaults))
    tools = normalise_tools(fields.tools) if fields.tools else []
    if fields.prompt_token_ids is not None:
        prompt = Prompt(tuple(fields.prompt_token_ids), tools=tuple(tools))
    else:
        think = fields.think
        if think is None:
            think = True if fields.reasoning_effort and setup.codec.can_think else choices.think
        prompt = setup.codec.prompt(
            _messages(fields, choices.system),
            think=think,
            tools=tools,
            limit=setup.plan.max_context,
            continue_final=fields.continue_final_message,
            preserve_thinking=fields.preserve_thinking,
        )
    setup.check_prompt(prompt.token_ids)
    return Question(prompt, sampling)


def _sampling(fields: Fields, defaults: Sampling) -> Sampling:
    values = {field.name: getattr(fields, field.name, None) for field in dataclasses.fields(Sampling)}
    given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    if isinstance(fields.stop, str):
        given["stop"] = (fields.stop,)
    if fields.top_k == -1:  # vLLM's spelling of "off"
        given["top_k"] = 0
    if fields.seed == RANDOM_SEED:
        given["seed"] = None
    return dataclasses.replace(defaults, **given)


def _messages(fields: Fields, default_system: str | None) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": fields.prompt}] if fields.prompt else normalise_messages(fields.messages)
    if messages[0]["role"] == "system":
        if fields.system is not None:
            raise UsageError('There is both "system" and a system message. Keep one.')
    elif (system := default_system if fields.system is None else fields.system) is not None:
        messages.insert(0, {"role": "system", "content": system})
    return messages
