"""What a caller asks the engine for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from laguna_core.kv.context import Context
from laguna_core.settings import Sampling
from laguna_core.speculate.ngram import Proposer
from laguna_core.text.codec import Prompt


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling = Sampling()
    tools: Sequence[dict[str, Any]] | None = None  # None takes the prompt's
    context: Context | None = None  # from `Engine.open_context`; keeps the KV for the next request
    proposer: Proposer | None = None  # its drafts replace the drafter's
