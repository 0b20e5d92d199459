"""Runs a command as on a gaming PC, on a Hopper card. Every figure from here is an emulation.

    python -m tests.support.emulate --link-programs 2 bench --synthetic --vram 8GiB

It changes this process, or the engine's for `serve`, and no setting of the card. The card's memory stays far faster
than an RTX card's.
"""

import os
import sys
from dataclasses import replace
from functools import partial

import click

from tests.support.builds import BUILDS, pin_of
from tests.support.launcher import change_engine

_kept = []


def limit_multiprocessors(count):
    """Holds graph replays to so many, since graphs are captured on one of torch's streams.

    torch makes all of those at once, in the context that is current then. Choosing the device later restores the usual
    context, so a prefill with no graph still gets the whole card.
    """
    import torch

    torch.zeros(1, device="cuda")
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=count, device_id=0)
    context.set_context()
    torch.cuda.Stream()
    _kept.append(context)


def change_card(link_programs, consumer, multiprocessors, build):
    from laguna_core.checkpoint.pins import PINS
    from laguna_core.platform import device

    changes = {}
    if link_programs:
        changes["copy_programs"] = link_programs
    if consumer or multiprocessors:
        os.environ["DISABLE_MMA_V3"] = "1"  # Triton's own switch
        changes["capability"] = 86
    if multiprocessors:
        limit_multiprocessors(multiprocessors)
        changes["multiprocessors"] = multiprocessors
    if build:
        PINS["xs"] = pin_of(build)
    real_card = device.kernel_card
    device.kernel_card = lambda each: replace(real_card(each), **changes)


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}, help=__doc__)
@click.option("--link-programs", type=click.IntRange(1, 25), help="Fetch with so few programs: 2 gives about 15 GB/s.")
@click.option("--consumer", is_flag=True, help="Use sm_86's tiles and matrix instructions, and start no kernel early.")
@click.option("--multiprocessors", type=click.IntRange(8), help="The same, on so many: 80 for an RTX 3090.")
@click.option("--build", type=click.Choice(BUILDS), help="Give --synthetic XS in this format.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def emulate(arguments, **card):
    from laguna_cli.main import main

    if "--wake" in arguments or "--detach" in arguments or "-d" in arguments:
        raise click.UsageError("A server in the background would not be emulated. Run it in the foreground.")
    own_flags = sys.argv[1 : len(sys.argv) - len(arguments)]
    sys.argv[1:] = arguments
    change_engine(partial(change_card, **card), arguments, (__spec__.name, *own_flags))
    main()


if __name__ == "__main__":
    emulate()
