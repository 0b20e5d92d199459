"""`laguna launch`: start a coding agent on the local model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import click

from laguna_cli.commands.serve import find_or_start
from laguna_cli.launch import start
from laguna_cli.launch.agents import AGENTS, Agent, Server
from laguna_cli.options import model_options
from laguna_cli.terminal import printable
from laguna_core.errors import UsageError
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_cli.remote.wire import Status

_NO_KEY = "none"  # agents insist on one
_EXAMPLE = Server(url="http://127.0.0.1:8000", key=_NO_KEY, model="xs", context=65536, can_think=True)


@click.command("launch")
@click.argument("name", type=click.Choice(tuple(AGENTS)), metavar="AGENT")
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("--print", "show", is_flag=True, help="Show what would be set and run, and start nothing.")
@model_options
def command(name: str, arguments: tuple[str, ...], show: bool, settings: Settings) -> None:
    """Start a coding agent on the local model: claude, codex, opencode, aider, pi or pool.

    It uses your running server, or starts one in the background. The agent's own configuration is not changed, and
    ARGS go to the agent.

    \b
      laguna launch claude
      laguna launch codex -- exec "Fix the failing test"
    """
    if show:
        click.echo(printable(start.describe(name, start.plan(name, _server_to_show(settings), arguments))))
        return
    program = start.find_program(name)
    status = find_or_start(settings)
    _check_fit(AGENTS[name], status)
    start.become(program, start.plan(name, _server(status), arguments))


def _server(status: Status) -> Server:
    return Server(
        url=status.url,
        key=status.api_key or _NO_KEY,
        model=status.model,
        context=status.context,
        can_think=status.can_think,
    )


def _server_to_show(settings: Settings) -> Server:
    from laguna_cli.remote.find import matching

    status = matching(settings)
    if status is None:
        click.echo("# No server that fits these flags is running, so the address, model and context are examples.")
        return _EXAMPLE
    return replace(_server(status), key="YOUR_API_KEY" if status.api_key else _NO_KEY)


def _check_fit(agent: Agent, status: Status) -> None:
    if agent.calls_tools and not status.can_call_tools:
        raise UsageError(
            f"{agent.title} needs tool calls, which {status.model} cannot make. Run `laguna stop` and launch again "
            "with a Laguna model, such as --model xs. Or launch aider, which needs none."
        )
    if status.context < agent.least_context:
        click.echo(
            f"warning: {agent.title} needs a context of about {agent.least_context:,} tokens, and the server's is "
            f"{status.context:,}. It will compact often, or fail. `laguna doctor` shows what this machine can hold.",
            err=True,
        )
