"""What a caller asks the engine for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from laguna_core.kv.context import Context
from laguna_core.settings import Sampling
from laguna_core.speculate.ngram import Proposer
from laguna_core.text.codec import Prompt

# What the store keeps of a request: "shared", an opening that others near it have too; "prompts", also its system
# prompt and its whole prompt; "replies", also its reply. Only the last starts from others' replies, so only it can
# change a bit. A request with a context keeps as much as "replies" does, and starts from that context's own replies.
CacheMode = Literal["shared", "prompts", "replies"]
Priority = Literal["interactive", "batch"]


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling = Sampling()
    tools: Sequence[dict[str, Any]] | None = None  # None takes the prompt's
    context: Context | None = None  # from `Engine.open_context`; keeps the KV for the next request
    proposer: Proposer | None = None  # its drafts replace the drafter's
    cache: CacheMode = "shared"
    cache_salt: str = ""  # requests share cached prefixes only if their salts are equal
    priority: Priority = "interactive"  # batch rows start after interactive requests, and give them their slots
    client: str = ""  # clients share the slots evenly
    group: str = ""  # a client's groups of requests share its slots evenly
    persist: bool = True  # whether its KV may be written to the disk cache
