"""A request's fields, in laguna's spelling or OpenAI's, turned into a prompt and sampling settings."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from laguna_cli.api.constraints import constraint_of
from laguna_cli.api.fields import Fields
from laguna_cli.options import RANDOM_SEED, SamplingChoices
from laguna_core.errors import UsageError
from laguna_core.settings import MAX_CONCURRENCY, Sampling
from laguna_core.text.codec import Prompt
from laguna_core.text.messages import normalise_messages, normalise_tools

if TYPE_CHECKING:
    from laguna_core.load import Setup


@dataclass(frozen=True)
class Question:
    """What the engine is asked."""

    prompt: Prompt
    sampling: Sampling
    n: int = 1  # replies

    def samplings(self) -> list[Sampling]:
        """One for each reply. Submitted together, they share the prompt's prefill through the prefix cache."""
        first, seed = self.sampling, self.sampling.seed
        seeds = [None if seed is None else (seed + number) % 2**64 for number in range(1, self.n)]
        return [first, *(dataclasses.replace(first, seed=each, prompt_logprobs=None) for each in seeds)]


def ask(fields: Fields, setup: Setup, choices: SamplingChoices) -> Question:
    """The request's own fields come first, then the flags, then the model's defaults."""
    tools = normalise_tools(fields.tools) if fields.tools else []
    flagged = choices.apply(setup.codec.defaults).constraint
    constraint = constraint_of(fields, tools, flagged)
    if constraint == flagged:
        choices = _choosing(fields, choices)
    sampling = _sampling(fields, dataclasses.replace(choices.apply(setup.codec.defaults), constraint=constraint))
    if fields.n is not None and not 1 <= fields.n <= MAX_CONCURRENCY:
        raise UsageError(f"n must be a whole number, from 1 to {MAX_CONCURRENCY}; got {fields.n!r:.60}.")
    sampling.check_ids(setup.codec.vocab_size)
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
    return Question(prompt, sampling, fields.n or 1)


def _choosing(fields: Fields, choices: SamplingChoices) -> SamplingChoices:
    """The defaults of --choices. Asking for several replies is asking to sample, and for a budget, to think."""
    chosen = choices.choosing()
    if fields.n is not None and fields.n > 1:
        chosen = dataclasses.replace(chosen, temperature=choices.temperature)
    if fields.think_budget is not None:
        chosen = dataclasses.replace(chosen, think=choices.think)
    return chosen


def _sampling(fields: Fields, defaults: Sampling) -> Sampling:
    values = {field.name: getattr(fields, field.name, None) for field in dataclasses.fields(Sampling)}
    given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    if isinstance(fields.stop, str):
        given["stop"] = (fields.stop,)
    if fields.top_k == -1:  # vLLM's spelling of "off"
        given["top_k"] = 0
    if fields.seed == RANDOM_SEED:
        given["seed"] = None
    if isinstance(fields.logit_bias, dict):  # JSON's keys are text; `Sampling` refuses any that is no id
        given["logit_bias"] = {_token_id(key): added for key, added in fields.logit_bias.items()}
    if fields.logprobs is not None or fields.top_logprobs:
        given["logprobs"] = _alternatives(fields.logprobs, fields.top_logprobs)
    return dataclasses.replace(defaults, **given)


def _token_id(key: str) -> int | str:
    return int(key) if key.isdecimal() and len(key) < 10 else key


def _alternatives(logprobs: bool | int | None, top: int | None) -> int | None:
    if logprobs is False and top:
        raise UsageError("top_logprobs needs logprobs. Set logprobs to true.")
    if logprobs is False:
        return None
    return top if top is not None else 0 if logprobs is True else logprobs


def _messages(fields: Fields, default_system: str | None) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": fields.prompt}] if fields.prompt else normalise_messages(fields.messages)
    if messages[0]["role"] == "system":
        if fields.system is not None:
            raise UsageError('There is both "system" and a system message. Keep one.')
    elif (system := default_system if fields.system is None else fields.system) is not None:
        messages.insert(0, {"role": "system", "content": system})
    return messages
