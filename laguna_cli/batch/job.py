"""One `laguna run` from start to end: open, check, load, answer, sort."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from laguna_cli import startup
from laguna_cli.batch.output import Output, ResultStream, open_output
from laguna_cli.batch.progress import Meter, count
from laguna_cli.batch.provenance import Provenance
from laguna_cli.batch.results import ResultFormat
from laguna_cli.batch.rows import identify
from laguna_cli.batch.runner import Answerer, Runner
from laguna_cli.batch.source import open_input, read_records
from laguna_cli.batch.worklist import Worklist
from laguna_cli.options import SamplingChoices
from laguna_cli.terminal import printable, stderr_console
from laguna_core.errors import UsageError
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_core.load import Setup


@dataclass(frozen=True)
class BatchOptions:
    """The flags that belong to `laguna run` alone."""

    file: str
    output: str
    overwrite: bool
    retry_errors: bool
    strict: bool
    dry_run: bool
    limit: int | None
    token_ids: bool
    replicas: int | None
    ray: str | None


def run_batch(options: BatchOptions, settings: Settings, choices: SamplingChoices) -> int:
    """Returns how many rows failed."""
    name = "stdin" if options.file == "-" else options.file
    with ExitStack() as stack:
        source = stack.enter_context(open_input(options.file))
        output: Output = ResultStream(io.BytesIO())
        if not options.dry_run:
            output = stack.enter_context(open_output(options.output, source, options.overwrite))
        setup, start = _prepare(options, settings, stack)
        if choices.think and not setup.codec.can_think:
            raise UsageError(f"{setup.name} has no thinking mode. Leave out --think, or use a Laguna model.")
        provenance = Provenance.of(setup.fingerprint, settings, choices, options.token_ids)
        form = ResultFormat(setup.name, provenance, options.token_ids)
        _say(*output.scan(provenance))

        work = stack.enter_context(closing(Worklist(setup, choices, _say)))
        work.check(identify(read_records(source, name)), output, options.limit, options.retry_errors)
        if not work.rows:
            raise UsageError(f'{name} has no rows. Put one JSON object on each line, such as {{"prompt": "Hello"}}.')
        output.confirm()
        _say(_findings(work))
        if options.strict and work.problems:
            raise UsageError(f"--strict refuses {name}: correct the {count(work.problems, 'bad row')} listed above.")
        if options.dry_run:
            return work.problems
        if work.questions and output.drift:
            _say(
                f"Note: {options.output} was begun with other settings, though not by your flags: "
                f"{'; '.join(output.drift)}. Its results are kept. New ones may differ from what the earlier "
                "settings would give, and each records its own. To redo them all, add --overwrite."
            )
        engine = start(setup) if work.questions else None
        return _answer(work, engine, settings.concurrency * (options.replicas or 1), form, output, options.overwrite)


def _prepare(options: BatchOptions, settings: Settings, stack: ExitStack) -> tuple[Setup, Callable[[Setup], Answerer]]:
    """The setup, announced, and the function that loads it: in this process, or in workers that end with `stack`."""
    if options.replicas is None:
        from laguna_core.load import prepare

        setup = prepare(settings)
        startup.announce(setup)
        return setup, startup.start
    from laguna_cli.batch.replicas import Replicas, start_workers

    replicas = Replicas(stack.enter_context(start_workers(options.replicas, options.ray, settings.device)), _say)
    return replicas.prepare(settings), replicas.start


def _findings(work: Worklist) -> str:
    text = f"{count(work.rows, 'row')}: {work.questions:,} to run, {work.problems:,} bad"
    if work.kept.rows:
        text += f", {work.kept.rows:,} already done"
    if work.questions:
        text += f"; {count(work.prompt_tokens, 'prompt token')}, {work.longest_prompt:,} in the longest"
    return text + "."


def _answer(
    work: Worklist, engine: Answerer | None, concurrency: int, form: ResultFormat, output: Output, overwrite: bool
) -> int:
    _say(*output.begin())  # only now, so that --overwrite costs nothing if the model does not load
    meter = Meter(stderr_console(), work.kept, work.rows)
    try:
        # The rows that wait in the engine's queue let it see which prefixes are worth keeping.
        Runner(engine, 2 * concurrency, form, output, meter).run(work)
    except BaseException as error:
        if not isinstance(error, BrokenPipeError):
            _say(meter.summary())
            if output.resumable:
                _say(f"To resume, run the same command again{' without --overwrite' if overwrite else ''}.")
        raise
    output.finish()
    _say(meter.summary())
    return meter.tally.failed


def _say(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line), err=True)
