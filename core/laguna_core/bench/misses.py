"""Times whole replies on a card that lacks some experts. A step's time follows the topic there, so means are used."""

from dataclasses import dataclass, replace
from statistics import mean

from laguna_core.bench.corpus import code_tokens
from laguna_core.bench.proposers import Scripted, published_acceptance
from laguna_core.bench.speed import timed, unchained, with_max_tokens
from laguna_core.engine import Engine, Request
from laguna_core.events import Finished
from laguna_core.settings import Sampling
from laguna_core.text.codec import Prompt


@dataclass(frozen=True)
class MissesResult:
    context: int
    routing: str
    experts_on_gpu: float  # their share
    miss_rate: float
    missed_mb: float  # in the mean plain step
    link_bytes_s: float  # as each side measured itself at work
    cpu_bytes_s: float
    plain_tok_s: float
    drafted_tok_s: float  # at simulated acceptance, and the width of --draft-tokens
    rejected_tok_s: float  # the same, with every draft wrong
    equals_plain: bool


def measure_misses(engine: Engine, context: int, tokens: int, sampling: Sampling, routing: str) -> MissesResult:
    setup = engine.setup
    cache = engine.runner.experts
    assert cache is not None
    prompt = code_tokens(setup, min(context, setup.plan.max_context - tokens), context)
    kept = engine.open_context()
    request = Request(Prompt(prompt), replace(sampling, max_tokens=tokens, ignore_eos=True, seed=0), context=kept)
    timed(engine, with_max_tokens(request, 16), 0)  # the link and the CPU learn their rates
    plain, steps, missed_mb = timed(engine, request, 0)
    link, cpu = cache.rates()
    experts_on_gpu = cache.capacity / cache.plan.count

    truth = prompt + plain.token_ids
    fresh = experts_on_gpu < 1
    published = Scripted(truth, setup.shape.vocab, published_acceptance(), fresh)
    # Only beside DFlash are cycles with drafts queued ahead.
    with unchained(engine, fresh and engine.runner.dflash is not None):
        drafted, drafted_tok_s = _time_script(engine, request, published)
    rejected, rejected_tok_s = _time_script(engine, request, Scripted(truth, setup.shape.vocab, lambda: 0, fresh))
    engine.close_context(kept)
    return MissesResult(
        context=len(prompt),
        routing=routing if setup.location is None else "own",
        experts_on_gpu=experts_on_gpu,
        miss_rate=plain.stats.miss_rate,
        missed_mb=missed_mb,
        link_bytes_s=link,
        cpu_bytes_s=cpu,
        plain_tok_s=1000 / mean(steps),
        drafted_tok_s=drafted_tok_s,
        rejected_tok_s=rejected_tok_s,
        equals_plain=drafted.token_ids == rejected.token_ids == plain.token_ids,
    )


def _time_script(engine: Engine, request: Request, script: Scripted) -> tuple[Finished, float]:
    """The reply, and its tokens a second."""
    drafts = engine.setup.settings.draft_tokens
    reply, cycles, _ = timed(engine, replace(request, proposer=script), drafts, always=True)
    return reply, 1000 * reply.stats.tokens_per_pass / mean(cycles)


def prefill_tok_s(engine: Engine, length: int) -> float:
    prompt = code_tokens(engine.setup, min(length, engine.setup.plan.max_context - 1), length + 1)
    return engine.generate(Request(Prompt(prompt), Sampling(max_tokens=1))).stats.prefill_tok_s
