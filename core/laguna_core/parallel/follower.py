"""A rank other than 0: a runner that is sent each batch, and checks each of rank 0's results against its own."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from laguna_core.errors import EngineError
from laguna_core.events import no_progress
from laguna_core.plan.setup import Setup
from laguna_core.platform.group import Gloo, Group, between_cards
from laguna_core.runner.batch import Batch
from laguna_core.runner.runner import Runner


@dataclass(frozen=True)
class Start:
    setup: Setup
    build: Callable[..., Runner]  # takes the group and a progress callback
    threads: int  # the same everywhere, because the order of a sum on the CPU depends on it


def join(setup: Setup, folder: Path, rank: int) -> Group:
    """Ranks find each other through a file, so that no port is open to anyone but them."""
    meeting, size, device = folder / "meeting", setup.plan.ranks, setup.device_of(rank)
    if not setup.has_card_each:
        return Gloo(meeting, rank, size)
    return between_cards(meeting, rank, size, device)


def follow(rank: int, channel: Connection, folder: Path, on_group: Callable[[Group], None]) -> None:
    """Returns only by raising."""
    start: Start = channel.recv()
    torch.set_num_threads(start.threads)
    start.setup.claim_device(rank)
    channel.send_bytes(b"")
    on_group(group := join(start.setup, folder, rank))
    runner = start.build(group, no_progress)
    channel.send_bytes(b"")
    while True:
        if isinstance(message := channel.recv(), Batch):
            runner.launch(message)
        elif runner.result() != message:
            raise EngineError("It drew other tokens than rank 0. Check the cards with `laguna doctor`.")
