"""A rank other than 0: a runner that is sent each batch, and checks each of rank 0's results against its own."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from laguna_core.errors import EngineError
from laguna_core.events import no_progress
from laguna_core.kv.commands import Place
from laguna_core.plan.setup import Setup
from laguna_core.platform.group import Gloo, Group, between_cards
from laguna_core.runner.batch import Batch, Result, Steer
from laguna_core.runner.runner import Launched, Runner


@dataclass(frozen=True)
class Start:
    setup: Setup
    build: Callable[..., Runner]  # takes the group and a progress callback
    threads: int  # the same everywhere, because the order of a sum on the CPU depends on it


@dataclass(frozen=True)
class Draw:
    """For the oldest batch in flight."""

    steers: tuple[Steer, ...]


@dataclass(frozen=True)
class ReadPages:
    """The rank answers with its bytes, since only rank 0 has files."""

    place: Place
    numbers: Sequence[int]


@dataclass(frozen=True)
class WritePages:
    numbers: Sequence[int]
    data: np.ndarray


def join(setup: Setup, folder: Path, rank: int) -> Group:
    """Ranks find each other through a file, so that no port is open to anyone but them."""
    meeting = folder / "meeting"
    size = setup.plan.ranks
    device = setup.device_of(rank)
    if not setup.has_card_each:
        return Gloo(meeting, rank, size)
    return between_cards(meeting, rank, size, device)


def follow(rank: int, channel: Connection, folder: Path, on_group: Callable[[Group], None]) -> None:
    """Returns only by raising."""
    start: Start = channel.recv()
    torch.set_num_threads(start.threads)
    start.setup.claim_device(rank)
    channel.send_bytes(b"")
    group = join(start.setup, folder, rank)
    on_group(group)
    runner = start.build(group, no_progress)
    channel.send_bytes(b"")
    in_flight: deque[Launched] = deque()
    while True:
        _obey(channel, runner, in_flight)


def _obey(channel: Connection, runner: Runner, in_flight: deque[Launched]) -> None:
    """Does what rank 0's next message says."""
    match channel.recv():
        case Batch() as batch:
            launched = runner.launch(batch)
            if launched is not None:
                in_flight.append(launched)
        case Draw(steers):
            runner.draw(in_flight[0], steers)
        case Result() as expected:
            if runner.result(in_flight.popleft()) != expected:
                raise EngineError("It drew other tokens than rank 0. Check the cards with `laguna doctor`.")
        case ReadPages(place, numbers):
            channel.send(runner.read_pages(place, numbers).numpy())
        case WritePages(numbers, data):
            runner.write_pages(numbers, torch.from_numpy(data))
