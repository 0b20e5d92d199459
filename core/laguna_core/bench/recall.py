"""Which passcodes one engine recalls from a haystack, and the engines that are worth comparing."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from laguna_core.bench.haystack import KINDS, ROOM, Haystack, Turn
from laguna_core.bench.proposers import Scripted
from laguna_core.bench.steering import Steering
from laguna_core.engine import Engine
from laguna_core.errors import UsageError
from laguna_core.plan.setup import Setup, prepare
from laguna_core.settings import MAX_DRAFT_TOKENS, MIN_KV_POOL, Settings
from laguna_core.speculate.ngram import NgramLookup, Proposer
from laguna_kernels.layout import PAGE

SHARES = (4, 8)  # the pool is the prompt's length over these
LEAST_CONTEXT = MIN_KV_POOL * max(SHARES)
OWN, EMPTY, NGRAM, TRUTH = "own", "empty", "n-gram", "true reply"  # the drafts in the lookahead probe


@dataclass(frozen=True)
class Trial:
    """One engine, and what it is asked."""

    name: str
    setup: Setup
    kinds: Sequence[str] = KINDS
    probes: Sequence[str] = ()  # to try beside the engine's own, on the replies that have time for them


@dataclass(frozen=True)
class Answer:
    kind: str
    probe: str
    position: int  # of the needle
    recalled: bool


@dataclass(frozen=True)
class Outcome:
    name: str
    plan: str
    perplexity: float
    answers: list[Answer]


def prompt_length(setup: Setup, context: int) -> int:
    """The context in whole pages of the smallest pool, and shorter where the questions would not fit after it."""
    limit, step = setup.settings.max_context or setup.shape.max_positions, PAGE * max(SHARES)
    if not LEAST_CONTEXT <= context <= limit or limit - ROOM < LEAST_CONTEXT:
        raise UsageError(
            f"--recall needs a --context of {LEAST_CONTEXT:,} or more and room for {ROOM:,} tokens of questions; "
            f"got {context:,}, and the limit is {limit:,}."
        )
    return min(context, limit - ROOM) // step * step


def plan_trials(settings: Settings, length: int, groups: Collection[str]) -> list[Trial]:
    """Full attention first. The others differ from it in one thing each."""
    whole = length + ROOM
    full = prepare(replace(settings, max_context=whole, kv_pool=whole, kv_bits=settings.kv_bits or 16))
    base = replace(full.settings, weights=full.plan.weights)
    trials = [Trial("full attention", full)]
    probes = (*([EMPTY] if full.drafter == "dflash" else []), NGRAM, TRUTH) if "lookahead" in groups else ()
    for policy, share, kinds, tried in (
        ("scored", SHARES[0], KINDS, probes),
        ("scored", SHARES[1], KINDS, ()),
        ("recent", SHARES[0], KINDS, ()),
        ("recent", SHARES[1], KINDS, ()),
        ("exact", SHARES[1], KINDS[:1], ()),
    ):
        if policy in groups:
            setup = prepare(replace(base, kv_policy=policy, kv_pool=length // share))
            trials.append(Trial(f"{policy} {100 / share:g}%", setup, kinds, tried))
    if "precision" in groups and base.kv_bits == 16:
        trials.append(Trial("8-bit KV", prepare(replace(base, kv_bits=8)), KINDS[:1]))
    if "precision" in groups and base.weights == "shipped":
        trials.append(Trial("balanced weights", prepare(replace(base, weights="balanced")), KINDS[:1]))
    return trials


def measure(engine: Engine, trial: Trial, haystack: Haystack) -> Outcome:
    """The engine is of no use afterwards."""
    steering, answers = Steering(engine, haystack.document), list[Answer]()
    for talk in haystack.conversations:
        turns = [turn for turn in talk if turn.kind in trial.kinds]
        for probe in (OWN, *(trial.probes if talk[0].kind == "late in reply" else ())):
            steering.restart()
            for turn in turns:
                answers += _ask(steering, turn, probe)
    return Outcome(trial.name, trial.setup.plan.summary(), steering.perplexity.value, answers)


def _ask(steering: Steering, turn: Turn, probe: str) -> Iterator[Answer]:
    script, vocab = turn.script, steering.engine.setup.shape.vocab
    proposers: dict[str, Proposer | None] = {
        OWN: None,
        EMPTY: Scripted((), vocab, lambda: 0),
        NGRAM: NgramLookup(),
        TRUTH: Scripted(script, vocab, lambda: MAX_DRAFT_TOKENS),
    }
    steering.engine.tune(lookahead=proposers[probe])
    choices = steering.follow(turn.prompt, turn.reply)
    for needle, digits in turn.asked:
        yield Answer(turn.kind, probe, needle.position, all(choices[digit] == script[digit] for digit in digits))
