"""What the store decides and the device then does, in order."""

from dataclasses import dataclass
from typing import Literal

from laguna_kernels.layout import PAGE

# Where pages lie. The archive is pinned host memory that paging's kernels read in place.
Place = Literal["device", "host", "archive"]


@dataclass(frozen=True)
class View:
    """A page table at one moment, for work on the device that runs later. Only paging uses the last two."""

    slot: int
    length: int
    dropped: int = 0
    pinned: int = 1

    @property
    def shift(self) -> int:
        return self.dropped * PAGE


@dataclass(frozen=True)
class Resize:
    """From here on, only the arena's first `pages` hold keys and values. Experts may have the rest."""

    pages: int


@dataclass(frozen=True)
class ClearSlot:
    slot: int


@dataclass(frozen=True)
class ClearPages:
    pages: tuple[int, ...]


@dataclass(frozen=True)
class MapPages:
    """Writes a slot's page table from entry `first` on."""

    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class MapWindowPages:
    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class CopyIn:
    """Copies pages from any place to pages of the device."""

    place: Place
    sources: tuple[int, ...]
    targets: tuple[int, ...]


@dataclass(frozen=True)
class CopyOut:
    """Copies pages of the device to pages of the host."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


# The rest are paging's.


@dataclass(frozen=True)
class MapArchive:
    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class Archive:
    """Copies full pages of the device to pages of the archive, and sketches them."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


TableCommand = ClearSlot | ClearPages | MapPages | MapWindowPages | MapArchive
StorageCommand = TableCommand | CopyIn | CopyOut | Archive
Command = StorageCommand | Resize
