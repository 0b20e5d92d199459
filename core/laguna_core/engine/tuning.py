"""What benchmarks and tests may change on a running engine. `Engine.tune` sets it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Observer(Protocol):
    """Sees what the model computes for a request that runs alone."""

    def prefilled(self, start: int, hidden: Tensor) -> None:
        """`hidden` has a row for each position of a chunk that begins at `start`."""

    def sampled(self, position: int, token: int) -> int:
        """Gives the token to go on with. One that differs needs `overlap` off."""


@dataclass(frozen=True)
class Tuning:
    """Only `observer` can change a token."""

    draft_tokens: int | None = None  # None adapts
    overlap: bool = False  # the next cycle runs on the device while this one's events are made and handled
    graphs: bool = True
    always_draft: bool = False  # a proposer's drafts stand in for DFlash's, which still runs, to time the whole cycle
    observer: Observer | None = None
    pause: int | None = None  # a position where every prefill that passes it takes a snapshot
