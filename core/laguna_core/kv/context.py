"""Where one sequence's keys and values are, as integers. Only `KVManager` changes any of it."""

from dataclasses import dataclass, field

from laguna_kernels.layout import PAGE


@dataclass(frozen=True)
class Checkpoint:
    """A host copy of the window layers. They forget, so a rewind of more than a few positions needs one."""

    position: int
    written: int
    queries: range
    copy: int


@dataclass(frozen=True)
class Swapped:
    """A host copy of all that a context had on the device."""

    copy: int
    pages: int
    window_pages: int


@dataclass(frozen=True)
class View:
    """A context at one moment, for work on the device that runs later."""

    slot: int
    length: int
    dropped: int = 0
    pinned: int = 1
    queries: range = range(0)

    @property
    def sealed(self) -> int:
        """The number of pages that are full."""
        return self.length // PAGE

    @property
    def shift(self) -> int:
        return self.dropped * PAGE


@dataclass(eq=False)
class Context:
    """The keys and values of `tokens`. It has a slot, unless it is empty or swapped out."""

    tokens: list[int] = field(default_factory=list)
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    swapped: Swapped | None = None
    written: int = 0  # the window layers were written up to here, rejected drafts included
    checkpoints: list[Checkpoint] = field(default_factory=list)
    rewinds: bool = False  # as a chat's does, which writes over earlier pages, so it can share none
    shares: bool = False  # some of its pages may have other owners
    exact: bool = True  # what it took from the prefix cache has the bits of a cold start

    # Only paging uses the rest.
    host_pages: list[int] = field(default_factory=list)  # in the order of the text; some are only reserved
    on_host: int = 0  # pages that have been copied to those
    dropped: int = 0  # pages that each head lacks on the device
    shuffled: bool = False  # the page table no longer lists `pages` in order
    pinned: int = 1  # leading pages that always stay
    queries: range = range(0)  # the positions whose queries the slot holds

    @property
    def length(self) -> int:
        return len(self.tokens)

    def view(self) -> View:
        assert self.slot is not None
        return View(self.slot, self.length, self.dropped, self.pinned, self.queries)
