"""`laguna ps`."""

import json

import click


@click.command("ps")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array, with sizes in bytes and times in seconds.")
def command(as_json: bool) -> None:
    """Show your running servers: model, address, memory, requests, idle time and log."""
    from laguna_cli.remote.control import describe, show
    from laguna_cli.remote.registry import running

    servers = [describe(entry) for entry in running()]
    if as_json:
        click.echo(json.dumps(servers, indent=2))
    elif servers:
        click.echo("\n\n".join(map(show, servers)))
    else:
        click.echo("No server is running. `laguna serve --detach` starts one.", err=True)
