"""Times prefill, decode and speculation at one context length.

Times are wall clock around `Engine.step`, host work included: the median after warm-up.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from statistics import mean, median

from laguna_core.bench.corpus import code_tokens
from laguna_core.bench.proposers import Scripted, published_acceptance
from laguna_core.bench.reuse import simulated_reuse
from laguna_core.bench.routing import forget_recent_experts, load_gini
from laguna_core.bench.trace import distinct_experts, reply_logits
from laguna_core.engine import Engine, Request
from laguna_core.errors import EngineError
from laguna_core.events import Finished
from laguna_core.settings import MAX_DRAFT_TOKENS, Sampling
from laguna_core.text.codec import Prompt
from laguna_kernels.layout import OFFSET_UNIT

CYCLE_DRAFTS = 7
COMPARED_TOKENS = 12
GINI_TOKENS = 2048
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


@dataclass(frozen=True)
class PagingResult:
    attended: int
    decode_miss_rate: float  # of the chosen runs
    cycle_miss_rate: float
    simulated_reuse: bool  # in every figure but the next two, which are random weights' own
    no_reuse_decode_ms: float | None
    no_reuse_cycle_ms: float | None


@dataclass(frozen=True)
class ContextResult:
    context: int
    prompt_tokens: int
    paged: bool
    prefill_tok_s: float | None  # like the next, None where random keys stood in for the prefill
    ttft_ms: float | None
    decode_ms: float
    verify_8_ms: float
    verify_16_ms: float
    cycle_ms: float  # draft, verify 8 and commit
    mean_cycle_ms: float  # the same at the acceptance below, with paging and every other pause
    speculative_tok_s: float
    tokens_per_pass: float
    acceptance: float
    simulated_acceptance: bool
    equals_plain: bool
    experts_per_layer: float | None  # distinct ones, for 8 rows
    routing: str  # uniform or skewed, with random weights; the model's own otherwise
    load_gini: float | None
    experts_on_gpu: float  # their share
    mean_decode_ms: float
    decode_miss_rate: float
    decode_missed_mb: float  # in the mean step
    cycle_miss_rate: float
    cycle_missed_mb: float  # in the mean cycle
    paging: PagingResult | None  # where rows chose their keys


@dataclass(frozen=True)
class _Rejected:
    """What replies take whose drafts are all wrong."""

    replies: tuple[Finished, ...]
    verify_8_ms: float
    verify_16_ms: float
    cycle_ms: float
    experts_per_layer: float | None


@contextmanager
def drafting(engine: Engine, drafts: int | None, always: bool = False) -> Iterator[None]:
    before = engine.tune(draft_tokens=drafts, always_draft=always)
    try:
        yield
    finally:
        engine.tune(**vars(before))


@contextmanager
def unchained(engine: Engine, when: bool) -> Iterator[None]:
    """A cycle that is queued ahead needs drafts that stay the same, which fresh ones do not."""
    before = engine.tune(overlap=engine.tune().overlap and not when)
    try:
        yield
    finally:
        engine.tune(overlap=before.overlap)


def timed(
    engine: Engine, request: Request, drafts: int | None, always: bool = False
) -> tuple[Finished, list[float], float]:
    """The reply, the milliseconds of each decode step but those that captured a graph or ended the reply, and the
    megabytes of experts that the mean step read from the host."""
    steps: list[float] = []
    before = engine.runner.counts
    if engine.setup.location is None and engine.setup.plan.ranks == 1:
        forget_recent_experts(engine)
    with drafting(engine, drafts, always):
        engine.submit(request)
        graphs = [len(engine.runner.graphs or ())] * 3
        while True:
            began = time.perf_counter()
            events = engine.step()
            if not events:  # its grammar is being compiled
                continue
            event = events[-1]
            elapsed = time.perf_counter() - began
            if isinstance(event, Finished) and event.error:
                raise EngineError(event.error)
            if isinstance(event, Finished):
                megabytes = engine.runner.counts.since(before).units * OFFSET_UNIT / 1e6
                return event, steps, megabytes / event.stats.passes
            graphs.append(len(engine.runner.graphs or ()))
            if event.stats.passes and graphs[-4] == graphs[-1]:  # a capture also does the next two steps' work
                steps.append(1000 * elapsed)


def measure_context(
    engine: Engine, context: int, tokens: int, sampling: Sampling, routing: str = "uniform"
) -> ContextResult:
    """One prefill, then the same reply by plain decode and with each kind of draft."""
    setup = engine.setup
    synthetic = setup.location is None
    prompt = code_tokens(setup, min(context, setup.plan.max_context - tokens), context)
    layout = engine.store.layout
    simulated = synthetic and layout.scored and layout.overflows(len(prompt)) and setup.plan.ranks == 1
    kept = engine.open_context()
    request = Request(Prompt(prompt), replace(sampling, max_tokens=tokens, ignore_eos=True, seed=0), context=kept)

    with simulated_reuse(engine, len(prompt), tokens) if simulated else nullcontext():
        _warm_up(engine, request, seed=context + 1)
        plain, decode, decode_mb = timed(engine, request, 0)
        cache = engine.runner.experts
        on_gpu = cache.capacity / cache.plan.count if cache else 1.0
        fresh = on_gpu < 1
        truth = prompt + plain.token_ids
        all_wrong = Scripted(truth, setup.shape.vocab, lambda: 0, fresh)
        wrong = with_max_tokens(replace(request, proposer=all_wrong), max(tokens // 4, 16))
        with unchained(engine, fresh):
            rejected = _time_rejected(engine, wrong)
            fast, steps, cycle_mb = _time_drafted(engine, request, truth, fresh)

    with unchained(engine, fresh):
        paging = _paging(engine, plain, fast, wrong, simulated)
        same_logits = _same_logits(engine, request, truth)
        engine.close_context(kept)
        gini = _gini(engine, request)
    drafted = (*rejected.replies, fast)
    same_tokens = all(reply.token_ids == plain.token_ids[: len(reply.token_ids)] for reply in drafted)
    return ContextResult(
        context=context,
        prompt_tokens=len(prompt),
        paged=plain.stats.paged,
        prefill_tok_s=plain.stats.prefill_tok_s,
        ttft_ms=1000 * plain.stats.ttft_seconds,
        decode_ms=median(decode),
        verify_8_ms=rejected.verify_8_ms,
        verify_16_ms=rejected.verify_16_ms,
        cycle_ms=rejected.cycle_ms,
        mean_cycle_ms=mean(steps),
        speculative_tok_s=1000 * fast.stats.tokens_per_pass / mean(steps),
        tokens_per_pass=fast.stats.tokens_per_pass,
        acceptance=fast.stats.acceptance,
        simulated_acceptance=synthetic,
        equals_plain=same_logits and same_tokens,
        experts_per_layer=rejected.experts_per_layer,
        routing=routing if synthetic else "own",
        load_gini=gini,
        experts_on_gpu=on_gpu,
        mean_decode_ms=mean(decode),
        decode_miss_rate=plain.stats.miss_rate,
        decode_missed_mb=decode_mb,
        cycle_miss_rate=fast.stats.miss_rate,
        cycle_missed_mb=cycle_mb,
        paging=paging,
    )


def with_max_tokens(request: Request, tokens: int) -> Request:
    return replace(request, sampling=replace(request.sampling, max_tokens=tokens))


def _warm_up(engine: Engine, request: Request, seed: int) -> None:
    """The allocator's first chunk of this size, and the capture of the graph."""
    setup = engine.setup
    length = min(len(request.prompt.token_ids), setup.plan.chunk if setup.device != "cpu" else 8)
    other = replace(request, prompt=Prompt(code_tokens(setup, length, seed)))
    timed(engine, with_max_tokens(other, 3), 0)
    assert request.context is not None
    engine.close_context(request.context)


def _time_rejected(engine: Engine, wrong: Request) -> _Rejected:
    eight, verify_8, _ = timed(engine, wrong, 7)
    # A reply's last blocks are cut to what is left of it, and most of those that are timed must be whole.
    longer = with_max_tokens(wrong, max(wrong.sampling.max_tokens or 0, 32))
    sixteen, verify_16, _ = timed(engine, longer, 15)
    cycled, cycle, _ = timed(engine, wrong, CYCLE_DRAFTS, always=True)
    with drafting(engine, CYCLE_DRAFTS):
        experts = distinct_experts(engine, with_max_tokens(wrong, 16), 1 + CYCLE_DRAFTS)
    return _Rejected((eight, sixteen, cycled), median(verify_8), median(verify_16), median(cycle), experts)


def _time_drafted(
    engine: Engine, request: Request, truth: tuple[int, ...], fresh: bool
) -> tuple[Finished, list[float], float]:
    """With the model's own drafts, or at simulated acceptance if its weights are random."""
    setup = engine.setup
    drafts = setup.settings.draft_tokens
    if setup.location is not None:
        return timed(engine, request, drafts)
    scripted = replace(request, proposer=Scripted(truth, setup.shape.vocab, published_acceptance(), fresh))
    return timed(engine, scripted, CYCLE_DRAFTS if drafts is None else drafts, always=True)


def _paging(engine: Engine, plain: Finished, fast: Finished, wrong: Request, simulated: bool) -> PagingResult | None:
    if not plain.stats.kv_lookups:
        return None
    undrafted = replace(wrong, proposer=None)
    return PagingResult(
        attended=plain.stats.attended_tokens,
        decode_miss_rate=plain.stats.kv_miss_rate,
        cycle_miss_rate=fast.stats.kv_miss_rate,
        simulated_reuse=simulated,
        no_reuse_decode_ms=median(timed(engine, undrafted, 0)[1]) if simulated else None,
        no_reuse_cycle_ms=median(timed(engine, wrong, CYCLE_DRAFTS, always=True)[1]) if simulated else None,
    )


def _gini(engine: Engine, request: Request) -> float | None:
    if not any(layer.experts for layer in engine.setup.shape.layers):
        return None
    kept = engine.open_context()
    ending = Prompt(request.prompt.token_ids[-GINI_TOKENS:])
    gini = load_gini(engine, Request(ending, Sampling(max_tokens=1), context=kept))
    engine.close_context(kept)
    return gini


def _same_logits(engine: Engine, request: Request, truth: tuple[int, ...]) -> bool:
    """With random weights the last token all but decides the next, so equal tokens would prove little."""
    request = with_max_tokens(request, COMPARED_TOKENS)
    logits = []
    for drafts in (0, CYCLE_DRAFTS, MAX_DRAFT_TOKENS):
        script = Scripted(truth, engine.setup.shape.vocab, published_acceptance())
        with drafting(engine, drafts):
            logits.append(reply_logits(engine, replace(request, proposer=script)))
    # Only the kernels promise the same bits. torch's products round by the number of rows.
    errors = [(other - logits[0]).norm(dim=1) / logits[0].norm(dim=1) for other in logits[1:]]
    if engine.setup.backend == "triton":
        return not any(error.any() for error in errors)
    return all(error.median() < TOLERANCES[engine.setup.plan.dtype] for error in errors)


def first_tokens_ms(engine: Engine, sampling: Sampling) -> float:
    """The median of the 99 gaps between the first 100 tokens, from an empty cache."""
    request = Request(Prompt(code_tokens(engine.setup, 1)), replace(sampling, max_tokens=101, ignore_eos=True, seed=0))
    return median(timed(engine, request, 0)[1])
