"""`laguna pull`: download a model and its drafter ahead of time."""

import click

from laguna_cli.startup import progress_display
from laguna_cli.terminal import printable


@click.command("pull")
@click.argument("model", default="auto")
def command(model: str) -> None:
    """Download MODEL and its drafter, so that later runs need no network.

    MODEL is xs, xs-bf16, s, smol, smol-135m or OWNER/REPO[@REV]. The default is xs on a machine with an NVIDIA GPU,
    and smol on any other. An interrupted download continues where it stopped.

    Files go to the Hugging Face cache; set HF_HUB_CACHE to move it, and HF_TOKEN for a repository that needs a login.
    """
    from laguna_core.checkpoint import config, download

    if model == "auto":
        model = _default_model()
    target, drafter = download.locate(model), download.locate_drafter(model)
    if target.folder is not None:
        raise click.UsageError(f"{printable(model)} is a folder, so there is nothing to download. Pass it as --model.")
    # What laguna cannot run is refused before its weights are fetched.
    shape = config.read_model(download.fetch_metadata(target))
    if drafter is not None:
        config.read_drafter(download.fetch_metadata(drafter), shape)
    for location in filter(None, (target, drafter)):
        with progress_display() as on_progress:
            folder = download.fetch_weights(location, on_progress)
        click.echo(printable(f"{location.label} is ready in {folder}"))


def _default_model() -> str:
    if _has_nvidia_gpu():
        click.echo("Pulling xs, the default with an NVIDIA GPU.", err=True)
        return "xs"
    click.echo("Pulling smol, since no usable NVIDIA GPU was found. `laguna pull xs` fetches Laguna XS.", err=True)
    return "smol"


def _has_nvidia_gpu() -> bool:
    from laguna_core.platform.device import card_count, toolkit_version

    return toolkit_version() is not None and card_count() > 0
