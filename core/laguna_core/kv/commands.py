"""What the store decides and the device then does, in order."""

from dataclasses import dataclass
from typing import Literal

from laguna_kernels.layout import PAGE

# Where pages lie. The archive is pinned host memory that paging's kernels read in place.
Place = Literal["device", "host", "archive"]


@dataclass(frozen=True)
class View:
    """A page table at one moment, for work on the device that runs later. Only paging uses the last three."""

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
    """Copies and sketches the pages from table entry `entry` on, which hold the text from page `first` on."""

    slot: int
    entry: int
    first: int
    pages: tuple[int, ...]  # in the archive


@dataclass(frozen=True)
class Evict:
    """Lowers the resident pages to what `view` has."""

    view: View
    resident: int  # full pages, before


@dataclass(frozen=True)
class SaveSlot:
    """Copies into plain pages what a snapshot needs of a slot: its queries, and its open page if that is scattered."""

    view: View
    open_page: int
    slot_pages: tuple[int, ...]


@dataclass(frozen=True)
class LoadSlot:
    """Gives a new slot its queries, and fills its pool with the newest pages, or with those that it had."""

    view: View
    slot_pages: tuple[int, ...]
    same_pages: bool


@dataclass(frozen=True)
class KeepQuestion:
    view: View


@dataclass(frozen=True)
class ChooseForReply:
    view: View


TableCommand = ClearSlot | ClearPages | MapPages | MapWindowPages | MapArchive
StorageCommand = TableCommand | CopyIn | CopyOut
PagingCommand = Archive | Evict | SaveSlot | LoadSlot | KeepQuestion | ChooseForReply
Command = StorageCommand | PagingCommand | Resize
