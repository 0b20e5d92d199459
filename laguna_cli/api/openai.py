"""OpenAI's chat completions: a request's body, and the reply."""

import json
import time
from collections.abc import Mapping
from typing import Any

from laguna_cli.api.fields import KNOWN_KEYS, Fields, UnsupportedError, likely_meant, read_fields
from laguna_cli.api.toolbox import call_id
from laguna_core.events import Finished, Stats

# Keys that have no bearing on the reply.
_BOOKKEEPING = frozenset(
    ("model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "prediction")
    + ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier")
)


def read_body(body: Mapping[str, Any]) -> Fields:
    """A body holds no data of the user's own, so an unknown key is an error."""
    for key, value in body.items():
        if value is not None and key not in KNOWN_KEYS and key not in _BOOKKEEPING:
            fix = f"Did you mean {meant}?" if (meant := likely_meant(key)) else "Remove it."
            raise UnsupportedError(f"{key!r:.60} in the body is not supported. {fix}")
    return read_fields(body)


def chat_completion(reply: Finished, model: str, name: str) -> dict[str, Any]:
    """`name` is unique to the request; the ids of the completion and its calls are made from it."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.text, "reasoning": reply.reasoning}
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [
            {
                "id": call_id(name, number),
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for number, call in enumerate(reply.tool_calls)
        ]
    reason = reply.finish_reason if reply.finish_reason in ("stop", "tool_calls") else "length"
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": usage(reply.stats),
    }


def usage(stats: Stats) -> dict[str, Any]:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }
