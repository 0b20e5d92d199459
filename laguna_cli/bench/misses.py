"""`laguna bench --misses`: whole replies on a card that lacks some experts."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict

import click

from laguna_cli.bench.speed import Work, contexts_for, describe, print_table
from laguna_cli.startup import announce, start
from laguna_cli.terminal import printable
from laguna_core.bench.misses import MissesResult, measure_misses, prefill_tok_s
from laguna_core.bench.random_keys import random_keys
from laguna_core.bench.routing import skewed
from laguna_core.errors import EngineError, UsageError
from laguna_core.load import prepare, prepare_synthetic
from laguna_core.settings import Settings

CONTEXT = 1024
TOKENS = 256
PREFILL = 8192
COLUMNS = ("prompt", "on GPU", "missed", "MB a step", "link GB/s", "CPU GB/s", "plain", "drafted", "all rejected")


def run_misses(settings: Settings, work: Work, as_json: bool) -> None:
    setup = prepare_synthetic(settings) if work.synthetic else prepare(settings)
    if setup.plan.experts is None:
        raise UsageError("With this plan no expert leaves the GPU. Drop --misses, or plan for less with --vram.")
    tokens = work.tokens or TOKENS
    contexts = contexts_for(setup, work.contexts or (CONTEXT,), tokens)
    announce(setup)
    engine = start(setup)
    results = []
    for routing in work.routings:
        with skewed(engine) if routing == "skewed" else nullcontext():
            for context in contexts:
                with random_keys(engine) if work.skip_prefill else nullcontext():
                    results.append(measure_misses(engine, context, tokens, work.sampling, routing))
    report = describe(setup)
    report["cpu_threads"] = setup.plan.cpu_threads
    report["prefill_tok_s"] = prefill_tok_s(engine, PREFILL)
    report["misses"] = [asdict(result) for result in results]
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo(printable(f"{report['model']} on {report['device']}: {report['plan']}"))
        click.echo(f"{report['cpu_threads']} CPU threads. Prefill: {report['prefill_tok_s']:,.0f} tok/s.")
        print_table("Replies, in tok/s (acceptance is simulated)", COLUMNS, map(_row, results))
    if not all(result.equals_plain for result in results):
        raise EngineError("Speculative decoding gave other tokens than plain decoding. Please report this output.")


def _row(result: MissesResult) -> Sequence[str]:
    routing = " skewed (simulated)" if result.routing == "skewed" else ""
    return (
        f"{result.context:,}{routing}",
        f"{result.experts_on_gpu:.0%}",
        f"{result.miss_rate:.1%}",
        f"{result.missed_mb:,.0f}",
        f"{result.link_bytes_s / 1e9:.1f}",
        f"{result.cpu_bytes_s / 1e9:.1f}",
        f"{result.plain_tok_s:,.1f}",
        f"{result.drafted_tok_s:,.1f}",
        f"{result.rejected_tok_s:,.1f}",
    )
