"""A reply in laguna's own form."""

from typing import Any

from laguna_cli.api.logprobs import Spell, entries
from laguna_core.events import Finished, Stats
from laguna_core.settings import Sampling


def reply_fields(reply: Finished | None) -> dict[str, Any]:
    if reply is None:
        return {"text": None, "reasoning": None, "tool_calls": [], "finish_reason": None}
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return {"text": reply.text, "reasoning": reply.reasoning, "tool_calls": calls, "finish_reason": reply.finish_reason}


def asked_fields(reply: Finished, sampling: Sampling, spell: Spell) -> dict[str, Any]:
    """Those that a reply has only if its request asked for them."""
    fields: dict[str, Any] = {}
    if sampling.constraint is not None and sampling.constraint.answer in ("json", "text"):
        fields["parsed"] = reply.parsed
    if sampling.logprobs is not None:
        fields["logprobs"] = entries(reply.answer_logprobs, spell)
    if sampling.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [None, *entries(reply.prompt_logprobs, spell)]
    return fields


def usage_fields(stats: Stats) -> dict[str, int]:
    return {name: getattr(stats, name) for name in ("prompt_tokens", "cached_tokens", "completion_tokens")}


def stats_fields(stats: Stats) -> dict[str, Any]:
    figures = {
        "decode_tok_s": round(stats.decode_tok_s, 1),
        "prefill_tok_s": round(stats.prefill_tok_s, 1),
        "ttft_ms": round(stats.ttft_seconds * 1000, 1),
        "tokens_per_pass": round(stats.tokens_per_pass, 2),
        "paged": stats.paged,
    }
    if stats.expert_lookups:
        figures["expert_miss_rate"] = round(stats.miss_rate, 4)
    if stats.paged:
        figures |= {"resident_tokens": stats.resident_tokens, "context_tokens": stats.context_tokens}
        figures |= {"attended_tokens": stats.attended_tokens, "kv_miss_rate": round(stats.kv_miss_rate, 4)}
    return figures
