"""The recall comparison and its tables."""

import gc
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

import click

from laguna_cli.bench.speed import describe, print_table
from laguna_cli.startup import announce, start
from laguna_cli.terminal import printable, stderr_console
from laguna_core.bench.codebase import CODING_KINDS, Codebase
from laguna_core.bench.haystack import KINDS, Haystack
from laguna_core.bench.recall import (
    LEAST_CONTEXT,
    OWN,
    SUITES,
    Answer,
    Outcome,
    Trial,
    measure,
    plan_trials,
    prompt_length,
)
from laguna_core.load import prepare
from laguna_core.platform.device import release_cache
from laguna_core.settings import Settings

GPU_CONTEXT = 32768
JSON_KEYS = {"passcodes": "recall", "coding": "coding"}


@dataclass(frozen=True)
class Comparison:
    contexts: Sequence[int] | None
    groups: Collection[str]
    suites: Sequence[str]
    percents: Sequence[float] | None
    seed: int


def run_recall(settings: Settings, wanted: Comparison, as_json: bool) -> None:
    """Every plan is made before anything is loaded, so a row that cannot fit is refused at once."""
    setup = prepare(settings)
    settings = replace(settings, model=setup.name)  # "auto" must not choose again for each row
    default = LEAST_CONTEXT if setup.device == "cpu" else max(min(GPU_CONTEXT, setup.plan.max_context), LEAST_CONTEXT)
    plans = {
        (suite, length): plan_trials(settings, length, wanted.groups, SUITES[suite], wanted.percents)
        for length in (prompt_length(setup, context) for context in wanted.contexts or (default,))
        for suite in wanted.suites
    }
    results: dict[str, list[object]] = {key: [] for key in JSON_KEYS.values()}
    for index, ((suite, length), trials) in enumerate(plans.items()):
        announce(replace(trials[0].setup, notes=() if index else setup.notes))
        tasks = SUITES[suite].build(trials[0].setup, length, wanted.seed)
        outcomes = [_run(trial, tasks, f"{suite} at {length:,} tokens") for trial in trials]
        results[JSON_KEYS[suite]].append({"prompt_tokens": length, "rows": [*map(asdict, outcomes)]})
        if not as_json:
            _print(suite, trials[0], length, outcomes)
    if as_json:
        report = describe(setup) | {"seed": wanted.seed} | results
        del report["plan"]  # each row has its own
        click.echo(json.dumps(report, indent=2))


def _run(trial: Trial, tasks: Haystack | Codebase, subject: str) -> Outcome:
    stderr_console().print(f"Asking, {subject}: {trial.name}", style="dim")
    outcome = measure(start(trial.setup), trial, tasks)
    gc.collect()  # the next engine needs this one's memory
    release_cache()
    return outcome


def _answers(outcome: Outcome, kind: str, probe: str = OWN) -> list[Answer]:
    return [answer for answer in outcome.answers if (answer.kind, answer.probe) == (kind, probe)]


def _whole(answers: Sequence[Answer]) -> str:
    return f"{sum(answer.recalled for answer in answers)}/{len(answers)}" if answers else "-"


def _tokens_and_whole(answers: Sequence[Answer]) -> str:
    tokens = sum(answer.tokens for answer in answers)
    return f"{sum(answer.right_tokens for answer in answers) / tokens:.0%} {_whole(answers)}" if tokens else "-"


def _by_depth(outcome: Outcome) -> str:
    return "".join("#" if answer.recalled else "." for answer in _answers(outcome, KINDS[0]))


def _print(suite: str, full: Trial, length: int, outcomes: Sequence[Outcome]) -> None:
    about, base = describe(full.setup), outcomes[0].perplexity
    click.echo(printable(f"{about['model']} on {about['device']}: {about['plan']}"))
    own = "DFlash" if full.setup.drafter == "dflash" else "no probe"
    (_print_coding if suite == "coding" else _print_passcodes)(length, outcomes, own)
    print_table(
        "Perplexity of the document's second half",
        ("", "perplexity", "change"),
        ((row.name, f"{row.perplexity:.3f}", f"{row.perplexity / base - 1:+.2%}") for row in outcomes),
    )


def _probes(outcome: Outcome) -> list[str]:
    return list(dict.fromkeys(answer.probe for answer in outcome.answers))


def _print_passcodes(length: int, outcomes: Sequence[Outcome], own: str) -> None:
    print_table(
        f"Passcodes recalled from {length:,} tokens",
        ("", "by depth", *KINDS),
        ((row.name, _by_depth(row), *(_whole(_answers(row, kind)) for kind in KINDS)) for row in outcomes),
    )
    for row in (row for row in outcomes if len(_probes(row)) > 1):
        print_table(
            "Late in reply, by the drafts in the lookahead probe (the true reply is a perfect drafter's)",
            ("", own, *_probes(row)[1:]),
            [(row.name, *(_whole(_answers(row, KINDS[-1], probe)) for probe in _probes(row)))],
        )


def _print_coding(length: int, outcomes: Sequence[Outcome], own: str) -> None:
    def cells(row: Outcome, probe: str) -> list[str]:
        return [_tokens_and_whole(_answers(row, kind, probe)) for kind in CODING_KINDS]

    print_table(
        f"Coding from {length:,} tokens: tokens right, and whole answers right",
        ("", *CODING_KINDS),
        ((row.name, *cells(row, OWN)) for row in outcomes),
    )
    for row in (row for row in outcomes if len(_probes(row)) > 1):
        print_table(
            f"{row.name}, by the drafts in the lookahead probe (the true reply is a perfect drafter's)",
            ("", *CODING_KINDS),
            ((own if probe == OWN else probe, *cells(row, probe)) for probe in _probes(row)),
        )
