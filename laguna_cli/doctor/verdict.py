"""The one line with which the report opens."""

from typing import Any

from laguna_cli.doctor.check import Findings
from laguna_cli.startup import format_size
from laguna_core.settings import Settings


def verdict(findings: Findings, settings: Settings) -> str:
    failed = [check.name for check in findings.checks if check.status == "fail"]
    plan = findings.plan
    if failed == ["plan"] and plan is not None:
        return f"Not ready: {plan['model']} does not fit {_place(plan, settings)}. The plan check says what would."
    if failed or plan is None:
        return f"Not ready. Failed: {', '.join(failed)}. Each has its fix below."
    model = plan["model"]
    place = _place(plan, settings)
    if settings.model == "auto" and model != "xs":
        reason = "does not fit" if plan["vram_bytes"] else "needs a GPU"
        return f"Ready only for {model}, a small stand-in, {place}: Laguna XS {reason}."
    context = f"an exact context of {plan['kv_pool_tokens']:,} tokens"
    if _is_described(plan, settings):
        return f"{model} would run {place}, with {context}."
    return f"Ready: {model} runs {place}, with {context}."


def _is_described(plan: dict[str, Any], settings: Settings) -> bool:
    """Whether the plan is for a machine that the flags describe, which need not be this one."""
    return settings.ram is not None or (settings.vram is not None and bool(plan["vram_bytes"]))


def _place(plan: dict[str, Any], settings: Settings) -> str:
    if not plan["vram_bytes"]:
        place = "on the CPU"
    elif settings.vram is not None:
        place = f"on a card of {format_size(settings.vram)}"
    else:
        place = "on this GPU"
    return place if settings.ram is None else f"{place} and {format_size(settings.ram)} of RAM"
