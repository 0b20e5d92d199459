"""`laguna stop`."""

import click


@click.command("stop")
@click.argument("pids", metavar="[PID]...", type=int, nargs=-1)
def command(pids: tuple[int, ...]) -> None:
    """Stop your running servers, or only those with these PIDs, and wait until their memory is free.

    Open replies get the server's --grace to finish. A second `laguna stop` ends them at once.
    """
    from laguna_cli.remote.control import choose, stop

    stop(choose(pids))
