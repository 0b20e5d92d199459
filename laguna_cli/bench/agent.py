"""The agent trace, in process and then through HTTP, and its table."""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import click

from laguna_cli.bench import agent_client
from laguna_cli.bench.speed import describe, print_table
from laguna_cli.startup import announce, start
from laguna_cli.terminal import printable, stderr_console
from laguna_core.bench.agent import AgentResult, InProcess, Trace, Turn, script, summarise
from laguna_core.bench.routing import skewed
from laguna_core.engine import Engine
from laguna_core.errors import EngineError
from laguna_core.load import prepare, prepare_synthetic
from laguna_core.settings import Sampling, Settings

_ON_CPU = Trace(start=512, turns=3, added=64, generated=32)
Address = tuple[str, int]
Serve = Callable[[Engine, Callable[[Address], list[Turn]]], list[Turn]]  # serves for as long as the client runs


def run_agent(
    settings: Settings,
    sizes: dict[str, int | None],
    routing: str | None,
    sampling: Sampling,
    serve: Serve,
    as_json: bool,
) -> None:
    """`routing` is None for real weights."""
    setup = (prepare_synthetic if routing else prepare)(settings)
    given = {name: size for name, size in sizes.items() if size is not None}
    trace = replace(_ON_CPU if setup.device == "cpu" else Trace(), **given)
    trace.check(setup)
    announce(setup)
    engine = start(setup)
    sampling = replace(sampling, max_tokens=trace.generated, ignore_eos=True, seed=0)
    if routing:  # or random weights repeat the prompt's last token, which has no text to stream
        sampling = replace(sampling, temperature=1000.0)
    with skewed(engine) if routing == "skewed" else nullcontext():
        turns = _measure(engine, trace, sampling, serve)
    results = {name: summarise(trace, each) for name, each in turns.items()}
    report = describe(setup) | {"trace": asdict(trace), "routing": routing}
    report |= {name: asdict(results[name]) | {"turns": [*map(asdict, turns[name])]} for name in turns}
    report["http_share"] = results["http"].decode_tok_s / results["in_process"].decode_tok_s
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report, trace, results)


def _measure(engine: Engine, trace: Trace, sampling: Sampling, serve: Serve) -> dict[str, list[Turn]]:
    setup = engine.setup
    warm = InProcess(engine, sampling)  # untimed: the allocator's first chunks, and the costs that choose the width
    for step in script(setup, replace(trace, start=trace.added, turns=2, conversations=1), 2):
        warm(*step)

    stderr_console().print("Timing the trace in process", style="dim")
    ask = InProcess(engine, sampling)
    turns = {"in_process": [ask(*step) for step in script(setup, trace, 0)]}
    stderr_console().print("Timing the trace through HTTP", style="dim")
    job = {"script": script(setup, trace, 1), "fields": asdict(sampling) | {"think": False}}
    turns["http"] = serve(engine, lambda address: _through_http(job | {"address": address}))
    return turns


def _through_http(job: dict[str, Any]) -> list[Turn]:
    command = [sys.executable, "-I", agent_client.__file__]
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
    if done.returncode:
        raise EngineError("The trace failed through HTTP: " + done.stderr.strip().rpartition("\n")[2])
    return [Turn(*json.loads(line)) for line in done.stdout.splitlines()]


def _print(report: dict[str, Any], trace: Trace, results: dict[str, AgentResult]) -> None:
    click.echo(printable(f"{report['model']} on {report['device']}: {report['plan']}"))
    if report["routing"]:
        click.echo(f"Routing is {report['routing']} (simulated), and random weights accept few drafts.")
    rows = (
        (
            name,
            *(f"{ms:,.1f}" for ms in (it.cold_first_token_ms, it.later_first_token_ms, it.worst_first_token_ms)),
            f"{it.least_cached:.1%}",
            f"{it.decode_tok_s:,.0f}",
        )
        for name, it in zip(("in process", "HTTP"), results.values(), strict=True)
    )
    print_table(
        f"{trace.conversations} conversations from a start of {trace.start:,} tokens; "
        f"each has {trace.turns} turns that add {trace.added:,} and generate {trace.generated:,}",
        ("", "first token ms: cold", "later median", "later worst", "least cached", "tok/s"),
        rows,
    )
    click.echo(f"HTTP keeps {report['http_share']:.1%} of the in-process tok/s.")
