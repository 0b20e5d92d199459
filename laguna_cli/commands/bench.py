"""`laguna bench`: measure the engine on this machine."""

from __future__ import annotations

import click

from laguna_cli.options import model_options, parse_count
from laguna_core.errors import UsageError
from laguna_core.settings import Sampling, Settings


def _counts(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    try:
        counts = None if value is None else tuple(parse_count(part) for part in value.split(",") if part.strip())
    except UsageError as error:
        raise click.BadParameter(str(error)) from None
    if counts and min(counts) < 1:
        raise click.BadParameter("Every number must be 1 or more.")
    return counts


@click.command("bench")
@click.option(
    "--synthetic", is_flag=True, help="Use the model's true shapes with random weights, and download nothing."
)
@click.option(
    "--context", "contexts", metavar="LIST", callback=_counts,
    help="Prompt lengths, such as 1K,8K. The default on a GPU is 1K to 256K, as far as the model goes.",
)  # fmt: skip
@click.option(
    "--concurrency", "batches", metavar="LIST", callback=_counts,
    help="Batch sizes to time at 1K context. The default on a GPU is 1,4,8,16,32; '' skips them.",
)  # fmt: skip
@click.option("--tokens", type=click.IntRange(min=32), help="Tokens in each timed reply: 256 on a GPU, 32 on the CPU.")
@click.option(
    "--temperature", type=float, default=0.0, help="Time sampling from the top 20 instead of greedy decoding."
)
@click.option("--profile", is_flag=True, help="Show where a step, a cycle and a prefill chunk spend their time (GPU).")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@model_options
def command(
    settings: Settings, synthetic: bool, contexts: tuple[int, ...] | None, batches: tuple[int, ...] | None,
    tokens: int | None, temperature: float, profile: bool, as_json: bool,
) -> None:  # fmt: skip
    """Measure prefill, decode and speculation through the engine that chat uses."""
    from laguna_cli.bench.speed import Work, run_speed

    work = Work(synthetic, contexts, batches, tokens, Sampling(temperature, top_k=20), profile)
    run_speed(settings, work, as_json)
