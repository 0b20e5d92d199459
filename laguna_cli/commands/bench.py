"""`laguna bench`: measure the engine on this machine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import click
from click.core import ParameterSource

from laguna_cli.options import COUNT, model_options, parse_count
from laguna_core.errors import UsageError
from laguna_core.settings import KV_POLICIES, Sampling, Settings

GROUPS = (*KV_POLICIES, "precision")
SUITES = ("passcodes", "coding")
SPEED_ONLY = (
    "--synthetic",
    "--concurrency",
    "--tokens",
    "--temperature",
    "--profile",
    "--draft-tokens",
    "--routing",
    "--rows",
    "--skip-prefill",
)
RECALL_ONLY = ("--compare", "--tasks", "--resident", "--seed")
NOT_WITH_WAKE = (
    *RECALL_ONLY,
    *("--recall", "--agent", "--turns", "--constrained", "--misses"),
    *("--concurrency", "--temperature", "--profile", "--routing", "--rows"),
)
NOT_WITH_AGENT = (*RECALL_ONLY, "--recall", "--concurrency", "--profile", "--rows")
NOT_WITH_CONSTRAINED = ("--recall", "--agent", "--concurrency", "--profile", "--routing", "--rows", "--draft-tokens")
NOT_WITH_MISSES = ("--recall", "--agent", "--concurrency", "--profile", "--rows", "--constrained")


@dataclass(frozen=True)
class _Flags:
    """The options of this command, without the model's."""

    recall: bool
    groups: tuple[str, ...]
    suites: tuple[str, ...]
    percents: tuple[float, ...] | None
    seed: int
    agent: bool
    wake: bool
    turns: int | None
    added: int | None
    synthetic: bool
    contexts: tuple[int, ...] | None
    batches: tuple[int, ...] | None
    tokens: int | None
    temperature: float
    routing: str
    rows: bool
    skip_prefill: bool
    profile: bool
    constrained: bool
    misses: bool
    as_json: bool

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, top_k=20)

    @property
    def has_one_context(self) -> bool:
        """True without --context too, since --wake and --agent then choose one length."""
        return self.contexts is None or len(self.contexts) == 1

    @property
    def conversation_sizes(self) -> dict[str, int | None]:
        start = self.contexts[0] if self.contexts else None
        return {"start": start, "added": self.added, "generated": self.tokens}


def _counts(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    try:
        counts = None if value is None else tuple(parse_count(part) for part in value.split(",") if part.strip())
    except UsageError as error:
        raise click.BadParameter(str(error)) from None
    if counts and min(counts) < 1:
        raise click.BadParameter("Every number must be 1 or more.")
    return counts


def _some_of(names: tuple[str, ...], value: str) -> tuple[str, ...]:
    chosen = tuple(part.strip() for part in value.split(",") if part.strip())
    if not chosen or not set(chosen) <= set(names):
        raise click.BadParameter(f"Give one or more of {', '.join(names)}.")
    return chosen


def _percents(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[float, ...] | None:
    if value is None:
        return None
    percents = tuple(click.FLOAT(part.strip().removesuffix("%"), param, ctx) for part in value.split(","))
    if not all(1 <= percent <= 50 for percent in percents):
        raise click.BadParameter("Give percentages from 1 to 50, such as 12.5,3.")
    return percents


def _refuse(names: tuple[str, ...], reason: str) -> None:
    context = click.get_current_context()
    for param in context.command.params:
        if param.opts[0] in names and context.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE:
            raise UsageError(f"{param.opts[0]} {reason}")


@click.command("bench")
@click.option(
    "--recall",
    is_flag=True,
    help="Measure what paging forgets instead of speed: passcodes, coding tasks and perplexity, beside full attention.",
)
@click.option(
    "--compare",
    "groups",
    metavar="LIST",
    default=",".join(GROUPS),
    callback=lambda _, __, text: _some_of(GROUPS, text),
    help=f"What --recall sets beside full attention: any of {', '.join(GROUPS)}. The default is all.",
)
@click.option(
    "--tasks",
    "suites",
    metavar="LIST",
    default=",".join(SUITES),
    callback=lambda _, __, text: _some_of(SUITES, text),
    help=f"What --recall asks: any of {', '.join(SUITES)}. The default is both.",
)
@click.option(
    "--resident",
    "percents",
    metavar="LIST",
    callback=_percents,
    help="Percentages of the prompt that --recall keeps in the pool, which is never under 512 tokens. "
    "The default is 25,12.5 for passcodes and 12.5,3.125 for coding.",
)
@click.option("--seed", type=int, default=0, metavar="N", help="Choose another document and questions for --recall.")
@click.option(
    "--agent",
    is_flag=True,
    help="Time a coding agent's turns instead, in process and through HTTP: three conversations that share a start of "
    "--context tokens (25K on a GPU) and generate --tokens a turn (200).",
)
@click.option(
    "--wake",
    is_flag=True,
    help="Time a background server instead: a conversation of --context tokens (100K on a GPU) beside a batch, after "
    "a sleep and after a restart. With --synthetic, a model or drafter that is not a path is written to TMPDIR with "
    "random weights.",
)
@click.option(
    "--turns", type=click.IntRange(min=2), metavar="N", help="Turns in each conversation of --agent: 20 on a GPU."
)
@click.option("--added", type=COUNT, help="Tokens that each turn of --agent adds: 1K on a GPU.")
@click.option(
    "--synthetic", is_flag=True, help="Use the model's true shapes with random weights, and download nothing."
)
@click.option(
    "--context",
    "contexts",
    metavar="LIST",
    callback=_counts,
    help="Prompt lengths, such as 1K,8K. The default on a GPU is 1K to 256K, as far as the model goes. "
    "For --recall it is 32K on a GPU and 4K on the CPU.",
)
@click.option(
    "--concurrency",
    "batches",
    metavar="LIST",
    callback=_counts,
    help="Batch sizes to time at 1K context. The default on a GPU is 1,4,8,16,32; '' skips them.",
)
@click.option("--tokens", type=click.IntRange(min=32), help="Tokens in each timed reply: 256 on a GPU, 32 on the CPU.")
@click.option(
    "--temperature", type=float, default=0.0, help="Time sampling from the top 20 instead of greedy decoding."
)
@click.option(
    "--routing",
    type=click.Choice(("uniform", "skewed", "both")),
    default="uniform",
    help="How --synthetic spreads tokens over the experts. uniform is the worst case for a card that lacks some; "
    "skewed simulates the real model.",
)
@click.option("--rows", is_flag=True, help="Also time two files of short prompts, as `laguna run` works through them.")
@click.option(
    "--skip-prefill",
    is_flag=True,
    help="With --synthetic, fill long contexts with random keys, so that their decode is timed within seconds.",
)
@click.option("--profile", is_flag=True, help="Show where a step, a cycle and a prefill chunk spend their time (GPU).")
@click.option(
    "--constrained",
    is_flag=True,
    help="Time a cycle under a JSON Schema, with penalties and with log-probabilities instead, beside a free one.",
)
@click.option(
    "--misses",
    is_flag=True,
    help="Time whole replies instead, on a card that lacks some experts, with the rates of the link and the CPU.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@model_options
def command(settings: Settings, **given: Any) -> None:
    """Measure prefill, decode and speculation through the engine that chat uses, or recall under paging."""
    flags = _Flags(**given)
    _check(flags, settings)
    if flags.wake:
        _time_wake(settings, flags)
    elif flags.agent:
        _time_agent(settings, flags)
    elif flags.recall:
        _compare_recall(settings, flags)
    else:
        _time_replies(settings, flags)


def _check(flags: _Flags, settings: Settings) -> None:
    """Refuses each flag that the chosen benchmark would ignore."""
    if flags.wake or flags.constrained or flags.agent:
        _refuse(("--skip-prefill",), "is only for the speed sweep and --misses. Drop it.")
    if flags.wake:
        _refuse(NOT_WITH_WAKE, "does not go with --wake. Drop one of them.")
        return
    if flags.constrained:
        _refuse(NOT_WITH_CONSTRAINED, "does not go with --constrained. Drop one of them.")
    if flags.misses:
        _refuse(NOT_WITH_MISSES, "does not go with --misses. Drop one of them.")
    if settings.tp > 1:
        _refuse(("--recall", "--profile", "--misses"), "looks inside one process. Drop it, or drop --tp.")
    if not flags.synthetic or settings.tp > 1:
        _refuse(("--routing", "--skip-prefill"), "needs --synthetic and one GPU.")
    if flags.agent:
        _refuse(NOT_WITH_AGENT, "does not go with --agent. Drop one of them.")
        return
    _refuse(("--turns", "--added"), "is for the agent trace. Drop it, or add --agent.")
    if flags.recall:
        _refuse(SPEED_ONLY, "is for the speed benchmark. Drop it, or drop --recall.")
        _refuse(("--kv-pool", "--kv-policy"), "is set by --recall for each row. Choose with --resident and --compare.")
    else:
        _refuse(RECALL_ONLY, "is for the recall benchmark. Drop it, or add --recall.")


def _time_wake(settings: Settings, flags: _Flags) -> None:
    if not flags.has_one_context:
        raise UsageError("--wake times one conversation. Give --context one length.")

    from laguna_cli.bench.wake import run_wake

    run_wake(settings, flags.conversation_sizes, flags.synthetic, flags.as_json)


def _time_agent(settings: Settings, flags: _Flags) -> None:
    """The benchmark and the server meet here, since no command's folder imports another's."""
    if not flags.has_one_context or flags.routing == "both":
        raise UsageError("--agent times one trace. Give --context one length, and --routing one kind.")

    from laguna_cli.bench.agent import run_agent
    from laguna_cli.commands.serve import CONCURRENCY
    from laguna_cli.serve.server import serve_during

    served = replace(settings, concurrency=CONCURRENCY)
    sizes = flags.conversation_sizes | {"turns": flags.turns}
    routing = flags.routing if flags.synthetic else None
    run_agent(served, sizes, routing, flags.sampling, serve_during, flags.as_json)


def _compare_recall(settings: Settings, flags: _Flags) -> None:
    from laguna_cli.bench.recall import Comparison, run_recall

    comparison = Comparison(flags.contexts, flags.groups, flags.suites, flags.percents, flags.seed)
    run_recall(settings, comparison, flags.as_json)


def _time_replies(settings: Settings, flags: _Flags) -> None:
    from laguna_cli.bench.constrained import run_constrained
    from laguna_cli.bench.misses import run_misses
    from laguna_cli.bench.speed import Work, run_speed

    work = Work(
        synthetic=flags.synthetic,
        contexts=flags.contexts,
        batches=flags.batches,
        tokens=flags.tokens,
        sampling=flags.sampling,
        profile=flags.profile,
        routings=("uniform", "skewed") if flags.routing == "both" else (flags.routing,),
        rows=flags.rows,
        skip_prefill=flags.skip_prefill,
    )
    if flags.misses:
        run_misses(settings, work, flags.as_json)
    elif flags.constrained:
        run_constrained(settings, work, flags.as_json)
    else:
        run_speed(settings, work, flags.as_json)
