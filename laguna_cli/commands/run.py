"""`laguna run`: answer every prompt in a JSONL file."""

import dataclasses
from typing import Any

import click

from laguna_cli.options import SamplingChoices, model_options, sampling_options
from laguna_core.settings import Settings

SOME_ROWS_FAILED = 1


@click.command(name="run")
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "-o",
    "--output",
    type=click.Path(allow_dash=True, readable=False),
    default="-",
    metavar="OUT",
    help="The result file. With it, the same command resumes an unfinished run. The default is stdout.",
)
@click.option("--overwrite", is_flag=True, help="Discard what OUT holds and start afresh.")
@click.option("--retry-errors", is_flag=True, help="Redo the rows that failed in an earlier run.")
@click.option("--strict", is_flag=True, help="Run nothing if any row is bad.")
@click.option("--dry-run", is_flag=True, help="Only check the rows and count their tokens.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Answer only the first N rows.")
@click.option(
    "--concurrency",
    type=int,
    default=32,
    metavar="N",
    help="Most rows in progress at once, 32 by default; fewer if memory is short. Changes speed, never the output.",
)
@click.option("--token-ids", is_flag=True, help="Add the generated token ids to each result.")
@model_options
@sampling_options
def command(settings: Settings, choices: SamplingChoices, concurrency: int, **flags: Any) -> None:
    """Answer every prompt in FILE, or in stdin if FILE is -.

    Each line is a JSON object such as {"id": "a", "prompt": "Name a colour."}, or an OpenAI batch line. Results
    are JSON lines in input order. The exit status is 1 if any row failed.
    """
    from laguna_cli.batch.job import BatchOptions, run_batch

    if run_batch(BatchOptions(**flags), dataclasses.replace(settings, concurrency=concurrency), choices):
        click.get_current_context().exit(SOME_ROWS_FAILED)
