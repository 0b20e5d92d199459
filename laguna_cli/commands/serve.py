"""`laguna serve`."""

import dataclasses
import re

import click

from laguna_cli.options import SamplingChoices, model_options, quiet, sampling_options
from laguna_core.settings import Settings

CONCURRENCY = 16


def _origins(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    origins = tuple(each if each == "file://" else each.removesuffix("/") for each in given)
    for origin in origins:
        if not re.fullmatch(r"\*|null|file://|[\w.+*-]+://[^/\s]+", origin):
            raise click.BadParameter(f"{origin!r:.80} is not an origin. Give one such as http://localhost:3000.")
    return origins


@click.command("serve")
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS",
    help="Where to listen: 127.0.0.1 by default. Any address but loopback needs --api-key.",
)  # fmt: skip
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="8000 by default; 0 takes a free one."
)
@click.option(
    "--api-key", metavar="KEY", help="Answer only clients that send this key. LAGUNA_API_KEY keeps it out of `ps`."
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    callback=_origins,
    metavar="ORIGIN",
    help="Let a web page or desktop app, such as http://localhost:3000, use a server that has no --api-key. "
    "A * stands for any text. Can be repeated.",
)
@click.option(
    "--concurrency", type=int, default=CONCURRENCY, metavar="N",
    help=f"Most replies in progress at once, {CONCURRENCY} by default; fewer if memory is short. The rest wait.",
)  # fmt: skip
@click.option(
    "--reuse-replies/--no-reuse-replies", default=True,
    help="Keep generated tokens in the cache for the next turn. On by default. Without it each turn reads the last "
    "reply again, and the output is bit-identical to a cold start's.",
)  # fmt: skip
@click.option(
    "--grace", type=click.IntRange(0, 86400), default=30, metavar="SECONDS",
    help="How long open replies may go on after SIGTERM or Ctrl-C: 30 by default.",
)  # fmt: skip
@model_options
@sampling_options
def command(
    settings: Settings, choices: SamplingChoices, host: str, port: int, api_key: str | None, concurrency: int,
    reuse_replies: bool, grace: int, origins: tuple[str, ...],
) -> None:  # fmt: skip
    """Serve the model to coding agents and other programs, through OpenAI's and Anthropic's APIs.

    Sampling flags are the defaults for requests that leave them out. While it runs, `laguna chat` and `laguna run`
    with the same model flags use it and load nothing.
    """
    from laguna_cli.serve.launch import launch
    from laguna_cli.serve.server import Policy

    policy = Policy(api_key, reuse_replies, grace, quiet(), choices=choices, origins=origins)
    launch(host, port, dataclasses.replace(settings, concurrency=concurrency), policy)
