"""The recall comparison and its tables."""

import gc
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

import click

from laguna_cli.bench.speed import describe, print_table
from laguna_cli.startup import announce, start
from laguna_cli.terminal import printable, stderr_console
from laguna_core.bench.haystack import KINDS, Haystack
from laguna_core.bench.recall import LEAST_CONTEXT, OWN, Outcome, Trial, measure, plan_trials, prompt_length
from laguna_core.load import prepare
from laguna_core.platform.device import release_cache
from laguna_core.settings import Settings

GPU_CONTEXT = 32768


def run_recall(
    settings: Settings, contexts: Sequence[int] | None, groups: Collection[str], seed: int, as_json: bool
) -> None:
    """Every plan is made before anything is loaded, so a row that cannot fit is refused at once."""
    setup = prepare(settings)
    settings = replace(settings, model=setup.name)  # "auto" must not choose again for each row
    default = LEAST_CONTEXT if setup.device == "cpu" else max(min(GPU_CONTEXT, setup.plan.max_context), LEAST_CONTEXT)
    plans = {
        length: plan_trials(settings, length, groups)
        for length in (prompt_length(setup, context) for context in contexts or (default,))
    }
    results: list[dict[str, object]] = []
    for length, trials in plans.items():
        announce(replace(trials[0].setup, notes=() if results else setup.notes))
        haystack = Haystack(trials[0].setup, length, seed)
        outcomes = [_run(trial, haystack, length) for trial in trials]
        results.append({"prompt_tokens": length, "rows": [*map(asdict, outcomes)]})
        if not as_json:
            _print(trials[0], length, outcomes)
    if as_json:
        report = describe(setup) | {"seed": seed, "recall": results}
        del report["plan"]  # each row has its own
        click.echo(json.dumps(report, indent=2))


def _run(trial: Trial, haystack: Haystack, length: int) -> Outcome:
    stderr_console().print(f"Asking at {length:,} tokens: {trial.name}", style="dim")
    outcome = measure(start(trial.setup), trial, haystack)
    gc.collect()  # the next engine needs this one's memory
    release_cache()
    return outcome


def _share(outcome: Outcome, kinds: Collection[str], probe: str = OWN) -> str:
    hits = [answer.recalled for answer in outcome.answers if answer.kind in kinds and answer.probe == probe]
    return f"{sum(hits)}/{len(hits)}" if hits else "-"


def _by_depth(outcome: Outcome) -> str:
    return "".join("#" if answer.recalled else "." for answer in outcome.answers if answer.kind == KINDS[0])


def _print(full: Trial, length: int, outcomes: Sequence[Outcome]) -> None:
    about, base = describe(full.setup), outcomes[0].perplexity
    click.echo(printable(f"{about['model']} on {about['device']}: {about['plan']}"))
    print_table(
        f"Passcodes recalled from {length:,} tokens",
        ("", "by depth", *KINDS),
        ((row.name, _by_depth(row), *(_share(row, [kind]) for kind in KINDS)) for row in outcomes),
    )
    probes = list(dict.fromkeys(answer.probe for row in outcomes for answer in row.answers))
    probed = [row for row in outcomes if any(answer.probe != OWN for answer in row.answers)]
    own = "DFlash" if full.setup.drafter == "dflash" else "no probe"
    print_table(
        "Late in reply, by the drafts in the lookahead probe (the true reply is an upper bound)",
        ("", own, *probes[1:]),
        ((row.name, *(_share(row, KINDS[-1:], probe) for probe in probes)) for row in probed),
    )
    print_table(
        "Perplexity of the document's second half",
        ("", "perplexity", "change"),
        ((row.name, f"{row.perplexity:.3f}", f"{row.perplexity / base - 1:+.2%}") for row in outcomes),
    )
