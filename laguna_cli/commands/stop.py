"""`laguna stop`."""

import click

from laguna_core.errors import UsageError


@click.command("stop")
@click.argument("pids", metavar="[PID]...", type=int, nargs=-1)
@click.option("--forget", is_flag=True, help="Also remove the conversations that servers have kept on disk.")
def command(pids: tuple[int, ...], forget: bool) -> None:
    """Stop your running servers, or only those with these PIDs, and wait until their memory is free.

    Open replies get the server's --grace to finish. A second `laguna stop` ends them at once.
    """
    from laguna_cli.remote.control import choose, stop
    from laguna_cli.serve import disk

    servers = choose(pids)
    if forget and servers != choose(()):
        raise UsageError("Servers share the disk cache, so --forget must stop them all. Leave out the PID.")
    stop(servers)
    if forget:
        disk.forget()
        click.echo("The disk cache is empty.", err=True)
