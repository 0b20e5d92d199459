"""Says plainly which of the named models this machine, or the card of --vram, can run."""

from dataclasses import replace

from laguna_cli.doctor.check import Check
from laguna_cli.startup import format_size
from laguna_core.checkpoint.pins import PINS
from laguna_core.errors import UsageError
from laguna_core.load import plan_only
from laguna_core.settings import Settings


def check_fit(settings: Settings) -> Check:
    drafter = settings.drafter if settings.drafter in ("ngram", "none") else "auto"  # a folder suits one model only
    fitting, lines, others, refusing = [], [], [], []
    for name in PINS:
        try:
            plan = plan_only(replace(settings, model=name, drafter=drafter))[1]
        except UsageError:  # --max-context, --tp or --prefill-bits does not suit this model
            refusing.append(name)
            continue
        if plan.fits:
            fitting.append(name)
            exact = f", exact up to {plan.kv_pool_tokens:,}" * (plan.kv_pool_tokens < plan.max_context)
            lines.append(f"{name} fits, with {plan.weights} weights and up to {plan.max_context:,} tokens{exact}")
        else:
            others.append(name)
    if others:
        lines.append(f"{', '.join(others)} {'do' if others[1:] else 'does'} not fit")
    if refusing:
        lines.append(f"{', '.join(refusing)} cannot take these flags")
    card = settings.vram is not None and settings.device != "cpu"
    place = f"on a card of {format_size(settings.vram or 0)}" if card else "on this machine"
    detail = "\n".join([f"{place}, with these flags:", *lines])
    if "xs" in fitting:
        return Check("what fits", "ok", detail)
    return Check(
        "what fits", "warn", detail, "`laguna doctor --model xs`, with the same flags, says what Laguna XS lacks."
    )
