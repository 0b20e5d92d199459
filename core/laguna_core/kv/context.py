"""What the KV storage knows about one sequence."""

from dataclasses import dataclass, field

from torch import Tensor

from laguna_kernels.layout import PAGE, QUERY_HISTORY


@dataclass(frozen=True)
class Mark:
    """A host copy of a lane's rings. They forget, so a rewind of more than a few positions needs one."""

    position: int
    written: int
    queries: range
    state: Tensor  # uint8


@dataclass(eq=False)
class Context:
    """The keys and values of `tokens`. It has a lane, unless it is empty or its `snapshot` holds it on the host."""

    tokens: list[int] = field(default_factory=list)
    written: int = 0  # the rings were written up to here, rejected drafts included
    queries: range = range(0)  # the positions whose queries the lane's history holds
    slot: int | None = None
    frames: list[int] = field(default_factory=list)
    entries: list[int] = field(default_factory=list)  # of the archive, by page; some are only reserved
    archived: int = 0  # pages that have a host copy
    dropped: int = 0  # pages that each head lacks in the pool
    shuffled: bool = False  # the tables no longer list `frames` in order
    pinned: int = 1  # leading pages that always stay
    marks: list[Mark] = field(default_factory=list)
    snapshot: "Snapshot | None" = None

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def shift(self) -> int:
        return self.dropped * PAGE

    def extend_queries(self, end: int) -> None:
        """Notes that a pass writes its queries up to `end`, over the oldest ones."""
        self.queries = range(max(self.queries.start, end - QUERY_HISTORY), end)


@dataclass(frozen=True)
class Snapshot:
    """A host copy of all that a context has on the device. Its tables count frames from 0."""

    slot: Tensor  # uint8
    frames: Tensor  # [frames, layers, kv heads, record]
