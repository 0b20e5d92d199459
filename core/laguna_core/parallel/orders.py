"""What rank 0 sends the other ranks. Between orders it also sends each reading of the clock and each proposal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from laguna_core.assemble import Folders
from laguna_core.engine.request import Request
from laguna_core.events import Event, Generated
from laguna_core.plan.setup import Setup
from laguna_core.platform.group import Gloo, Group, Nccl
from laguna_kernels.ops import Ops


@dataclass(frozen=True)
class Start:
    setup: Setup  # without its codec, which each rank loads
    folders: Folders
    threads: int  # the same everywhere, because the order of a sum on the CPU depends on it
    ops: Ops | None


@dataclass(frozen=True)
class Submit:
    request: Request  # with its seed drawn, and without its context and proposer
    context: int | None
    proposes: bool


@dataclass(frozen=True)
class Cancel:
    request: int


@dataclass(frozen=True)
class OpenContext:
    context: int


@dataclass(frozen=True)
class CloseContext:
    context: int


@dataclass(frozen=True)
class Step:
    """It carries what benchmarks change on a running engine."""

    last_tokens: int  # the digest of rank 0's last step
    draft_tokens: int | None
    always_draft: bool
    lookahead: bool
    overlaps: bool
    graphs: bool


def digest(events: Sequence[Event]) -> int:
    return hash(tuple((event.request, event.token_ids) for event in events if isinstance(event, Generated)))


def join(setup: Setup, folder: Path, rank: int) -> Group:
    """Ranks find each other through a file, so that no port is open to anyone but them."""
    meeting, size = folder / "meeting", setup.plan.ranks
    return Nccl(meeting, rank, size, setup.device_of(rank)) if setup.has_card_each else Gloo(meeting, rank, size)
