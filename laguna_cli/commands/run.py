"""`laguna run`: answer every prompt in a file."""

import dataclasses
import io
from typing import Any

import click

from laguna_cli.options import TEXT, SamplingChoices, model_options, sampling_options, server_option
from laguna_core.errors import UsageError
from laguna_core.settings import MAX_CONCURRENCY, MAX_TOP_LOGPROBS, Settings

SOME_ROWS_FAILED = 1
MAX_REPLICAS = 256


def _text_encoding(context: click.Context, param: click.Parameter, name: str | None) -> str | None:
    try:
        return None if name is None else io.TextIOWrapper(io.BytesIO(), name).encoding
    except LookupError:
        raise click.BadParameter(f"{name!r:.60} is not an encoding. Give one such as cp1252 or shift_jis.") from None


@click.command(name="run")
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "-o",
    "--output",
    type=click.Path(allow_dash=True, readable=False),
    default="-",
    metavar="OUT",
    help="The result file: JSON lines, or a table if it ends in .csv, .tsv or .parquet. "
    "With it, the same command resumes an unfinished run. The default is stdout.",
)
@click.option("--template", type=TEXT, help="Make each prompt from a row's columns, as in 'Classify: {{ text }}'.")
@click.option("--column", metavar="NAME", help="Take each prompt from this column or key. A plain line's is text.")
@click.option(
    "--input-format",
    type=click.Choice(("json", "csv", "tsv", "parquet", "lines")),
    help="What FILE is, where its name and its start do not say.",
)
@click.option(
    "--encoding", metavar="NAME", callback=_text_encoding, help="FILE's encoding if it is not Unicode, such as cp1252."
)
@click.option(
    "--quotes/--no-quotes",
    default=None,
    help="Whether double quotes enclose a table's cells, or are part of their text. Only needed if laguna asks.",
)
@click.option("--overwrite", is_flag=True, help="Discard what OUT holds and start afresh.")
@click.option("--retry-errors", is_flag=True, help="Redo the rows that failed in an earlier run.")
@click.option("--strict", is_flag=True, help="Run nothing if any row is bad.")
@click.option(
    "--dry-run", is_flag=True, help="Only check the rows, count their tokens and show a table's first prompt."
)
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Answer only the first N rows.")
@click.option(
    "--concurrency",
    type=int,
    default=32,
    metavar="N",
    help="Most rows in progress at once, 32 by default; fewer if memory is short. Changes speed, never the output.",
)
@click.option(
    "--replicas",
    type=click.IntRange(min=1, max=MAX_REPLICAS),
    metavar="N",
    help="Share the rows among N workers, each with one GPU and its own copy of the model.",
)
@click.option(
    "--ray",
    metavar="ADDRESS",
    help="Put the replicas on this Ray cluster: HOST:PORT or auto. Without it they run on this machine.",
)
@click.option("--token-ids", is_flag=True, help="Add the generated token ids to each result.")
@click.option(
    "-n", type=click.IntRange(1, MAX_CONCURRENCY), metavar="N", help="Sample N replies to each row, from one prefill."
)
@click.option(
    "--logprobs",
    type=click.IntRange(0, MAX_TOP_LOGPROBS),
    metavar="N",
    help="Add each generated token's log-probability, with the N likeliest alternatives.",
)
@server_option
@model_options
@sampling_options
def command(settings: Settings, choices: SamplingChoices, concurrency: int, **flags: Any) -> None:
    """Answer every prompt in FILE, or in stdin if FILE is -.

    Each line is a JSON object such as {"id": "a", "prompt": "Name a colour."}, or an OpenAI batch line. With
    --template or --column, FILE may be CSV, TSV, Parquet, plain lines or JSON with any keys. Results are in input
    order. The exit status is 1 if any row failed.
    """
    from laguna_cli.batch.job import BatchOptions, run_batch

    options = BatchOptions(**flags)
    if options.template is not None and options.column is not None:
        raise UsageError("--template and --column both say where the prompt is. Keep one.")
    if options.ray is not None and options.replicas is None:
        raise UsageError("--ray needs the number of workers. Add --replicas N.")
    if options.replicas is not None and settings.tp > 1:
        raise UsageError(
            "--replicas and --tp cannot be used together. Use --replicas if the model fits on one GPU, and --tp if not."
        )
    if run_batch(options, dataclasses.replace(settings, concurrency=concurrency), choices):
        click.get_current_context().exit(SOME_ROWS_FAILED)
