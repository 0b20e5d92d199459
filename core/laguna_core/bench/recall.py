"""What one engine recalls from a long document, and the engines that are worth comparing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from laguna_core.bench.codebase import CODING_KINDS, Codebase
from laguna_core.bench.divergence import Predictions
from laguna_core.bench.forcing import Forcing
from laguna_core.bench.haystack import KINDS, ROOM, Haystack, Turn
from laguna_core.engine import Engine
from laguna_core.errors import UsageError
from laguna_core.plan.plan import layout_of
from laguna_core.plan.prepare import prepare
from laguna_core.plan.setup import Setup
from laguna_core.settings import MIN_KV_POOL, Settings
from laguna_kernels.layout import PAGE

STEP = 8 * PAGE  # an eighth of a prompt is whole pages
LEAST_CONTEXT = 8 * MIN_KV_POOL


@dataclass(frozen=True)
class Suite:
    """A document and what is asked about it."""

    build: type[Haystack] | type[Codebase]
    kinds: Sequence[str]
    percents: Sequence[float]  # of the prompt that a paged row keeps resident, unless others are asked for


SUITES = {"passcodes": Suite(Haystack, KINDS, (25, 12.5)), "coding": Suite(Codebase, CODING_KINDS, (12.5, 3.125))}


@dataclass(frozen=True)
class Trial:
    """One engine, and what it is asked."""

    name: str
    setup: Setup
    kinds: Sequence[str] = KINDS


@dataclass(frozen=True)
class Answer:
    kind: str
    position: int  # where the document has it
    recalled: bool  # every token is right
    tokens: int
    right_tokens: int


@dataclass(frozen=True)
class Outcome:
    name: str
    plan: str
    perplexity: float
    attended: float  # the share of the prompt's length that a reply's token sees
    divergence: float  # the replies' mean KL divergence from full attention's, in nats
    miss_rate: float  # of the runs that the replies chose
    answers: list[Answer]


def prompt_length(setup: Setup, context: int) -> int:
    """The context in whole steps, and shorter where the questions would not fit after it."""
    limit = setup.settings.max_context or setup.shape.max_positions
    if not LEAST_CONTEXT <= context <= limit or limit - ROOM < LEAST_CONTEXT:
        raise UsageError(
            f"--recall needs a --context of {LEAST_CONTEXT:,} or more and room for {ROOM:,} tokens of questions; "
            f"got {context:,}, and the limit is {limit:,}."
        )
    return min(context, limit - ROOM) // STEP * STEP


def plan_trials(
    settings: Settings,
    length: int,
    groups: Collection[str],
    suite: Suite = SUITES["passcodes"],
    percents: Sequence[float] | None = None,
) -> list[Trial]:
    """Full attention first. The others differ from it in one thing each.

    A pool is whole pages and never under the least pool, so each row is named for the share that is really resident.
    """
    whole = length + ROOM
    full = prepare(replace(settings, max_context=whole, kv_pool=whole, kv_bits=settings.kv_bits or 16))
    base = replace(full.settings, weights=full.plan.weights)
    trials = [Trial("full attention", full, suite.kinds)]
    pages = (round(length * percent / 100 / PAGE) for percent in percents or suite.percents)
    pools = list(dict.fromkeys(max(count * PAGE, MIN_KV_POOL) for count in pages))
    for policy, sizes, kinds in (
        ("scored", pools, suite.kinds),
        ("recent", pools, suite.kinds),
        ("exact", pools[-1:], suite.kinds[:1]),
    ):
        for pool in sizes if policy in groups else ():
            setup = prepare(replace(base, kv_policy=policy, kv_pool=pool))
            trials.append(Trial(f"{policy} {100 * pool / length:.3g}%", setup, kinds))
    if "precision" in groups and base.kv_bits == 16:
        trials.append(Trial("8-bit KV", prepare(replace(base, kv_bits=8)), suite.kinds[:1]))
    if "precision" in groups and base.weights == "shipped":
        trials.append(Trial("balanced weights", prepare(replace(base, weights="balanced")), suite.kinds[:1]))
    if "precision" in groups and base.weights != "compact" and base.prefill_bits == 16:
        rounded = prepare(replace(base, weights="balanced", prefill_bits=8))
        trials.append(Trial("balanced weights, 8-bit prefill", rounded, suite.kinds[:1]))
    return trials


def measure(engine: Engine, trial: Trial, tasks: Haystack | Codebase, first: dict[Turn, Predictions]) -> Outcome:
    """`first` has the predictions of the first engine to be asked each turn. The engine is of no use afterwards."""
    forcing = Forcing(engine, tasks.document)
    answers = []
    divergence = 0.0
    replies = []
    for talk in tasks.conversations:
        forcing.restart()
        for turn in talk:
            if turn.kind not in trial.kinds:
                continue
            followed = forcing.follow(turn.prompt, turn.reply)
            answers += _answers(turn, followed.choices)
            if turn not in first:
                first[turn] = Predictions.of(followed.logits)
            divergence += first[turn].divergence(followed.logits)
            replies.append(followed.stats)

    setup = trial.setup
    attended = layout_of(setup.plan, setup.shape, setup.drafter_shape).attended
    return Outcome(
        name=trial.name,
        plan=setup.plan.summary(),
        perplexity=forcing.perplexity.value,
        attended=min(attended / (len(tasks.document) + PAGE), 1.0),
        divergence=divergence / sum(stats.completion_tokens for stats in replies),
        miss_rate=sum(stats.kv_misses for stats in replies) / max(sum(stats.kv_lookups for stats in replies), 1),
        answers=answers,
    )


def _answers(turn: Turn, choices: dict[int, int]) -> list[Answer]:
    script = turn.script
    answers = []
    for asked in turn.asked:
        right = sum(choices[position] == script[position] for position in asked.tokens)
        answers.append(Answer(turn.kind, asked.position, right == len(asked.tokens), len(asked.tokens), right))
    return answers
