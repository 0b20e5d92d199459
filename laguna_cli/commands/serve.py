"""`laguna serve`."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from laguna_cli.options import SIZE_OR_OFF, TIME, SamplingChoices, model_options, quiet, sampling_options
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_cli.remote.wire import Status
    from laguna_cli.serve.launch import Options

CONCURRENCY = 32
BACKGROUND_IDLE = 15 * 60  # seconds
BACKGROUND_CACHE_DISK = 16 << 30


def _origins(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    origins = tuple(each if each == "file://" else each.removesuffix("/") for each in given)
    for origin in origins:
        if not re.fullmatch(r"\*|null|file://|[\w.+*-]+://[^/\s]+", origin):
            raise click.BadParameter(f"{origin!r:.80} is not an origin. Give one such as http://localhost:3000.")
    return origins


@click.command("serve")
@click.option("-d", "--detach", is_flag=True, help="Run in the background. `laguna stop` stops it.")
@click.option(
    "--idle",
    type=TIME,
    metavar="TIME|never",
    help="Give the GPU and RAM back after so long without a request, such as 90s, 15m or 2h. The next request loads "
    "the model again. 15m in the background, and otherwise never.",
)
@click.option(
    "--cache-disk",
    type=SIZE_OR_OFF,
    metavar="SIZE|off",
    help="Keep up to this much of the conversations on disk, so that they are not read again after a sleep or a "
    "restart. 16GiB in the background, and otherwise off.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Where to listen: 127.0.0.1 by default. Any address but loopback needs --api-key.",
)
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
    "--concurrency",
    type=int,
    default=CONCURRENCY,
    metavar="N",
    help=f"Most replies in progress at once, {CONCURRENCY} by default; fewer if memory is short. The rest wait.",
)
@click.option(
    "--reuse-replies/--no-reuse-replies",
    default=True,
    help="Keep generated tokens in the cache for the next turn. On by default. Without it each turn reads the last "
    "reply again, and the output is bit-identical to a cold start's.",
)
@click.option(
    "--grace",
    type=click.IntRange(0, 86400),
    default=30,
    metavar="SECONDS",
    help="How long open replies may go on after SIGTERM or Ctrl-C: 30 by default.",
)
@model_options
@sampling_options
def command(detach: bool, **flags: Any) -> None:
    """Serve the model to coding agents and other programs, through OpenAI's and Anthropic's APIs.

    Sampling flags are the defaults for requests that leave them out. While it runs, `laguna chat` and `laguna run`
    use it and load nothing, unless they are given a flag that conflicts with it.
    """
    from laguna_cli.serve import background, launch

    options = _options(background=detach, **flags)
    if detach:
        background.detach(options)
        return
    with options.listen() as listener:
        launch.serve(options, listener)


def find_or_start(settings: Settings) -> Status:
    """A server for another command that has the model flags. One that must be started runs in the background, with
    the defaults of `laguna serve` for all that the command was not given."""
    from laguna_cli.remote.find import given
    from laguna_cli.serve import background

    root = click.get_current_context().find_root()
    assert isinstance(root.command, click.Group)
    serve = root.command.get_command(root, "serve")
    assert serve is not None
    was_quiet = quiet()
    context = serve.make_context("serve", [], parent=root)
    context.meta["laguna.quiet"] = was_quiet  # contexts share `meta`, and parsing has just set it again
    flags = context.params | {name: getattr(settings, name) for name in given(settings)}
    del flags["detach"]
    options = context.invoke(model_options(sampling_options(lambda **each: _options(background=True, **each))), **flags)
    any_port = context.get_parameter_source("port") == ParameterSource.DEFAULT
    return background.find_or_start(settings, options, any_port)


def _options(
    background: bool,
    settings: Settings,
    choices: SamplingChoices,
    host: str,
    port: int,
    concurrency: int,
    idle: float | None,
    cache_disk: int | None,
    **others: Any,
) -> Options:
    from laguna_cli.serve.launch import Options
    from laguna_cli.serve.server import Policy

    if idle is None:
        idle = BACKGROUND_IDLE if background else math.inf
    if cache_disk is None:
        cache_disk = BACKGROUND_CACHE_DISK if background else 0
    policy = Policy(
        quiet=quiet(),
        choices=choices,
        idle=None if idle == math.inf else idle,
        cache_disk=cache_disk,
        **others,
    )
    return Options(host, port, dataclasses.replace(settings, concurrency=concurrency), policy)
