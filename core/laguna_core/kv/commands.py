"""What `KVManager` decides and the device then does, in order. A `copy` names a buffer in host memory."""

from dataclasses import dataclass

from laguna_core.kv.context import View


@dataclass(frozen=True)
class ClearSlot:
    slot: int


@dataclass(frozen=True)
class Resize:
    """From here on, only the arena's first `pages` hold keys and values. Experts may have the rest."""

    pages: int


@dataclass(frozen=True)
class ClearPages:
    pages: tuple[int, ...]


@dataclass(frozen=True)
class MapWindowPages:
    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class MapPages:
    """Appends to a page table that has `first` pages."""

    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class MapHostPages:
    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class CopyPages:
    sources: tuple[int, ...]
    targets: tuple[int, ...]


@dataclass(frozen=True)
class Offload:
    """Copies pages to the prefix cache's host memory."""

    pages: tuple[int, ...]
    host: tuple[int, ...]


@dataclass(frozen=True)
class Reload:
    pages: tuple[int, ...]
    host: tuple[int, ...]


@dataclass(frozen=True)
class SwapOut:
    slot: int
    pages: tuple[int, ...]
    window_pages: tuple[int, ...]
    copy: int


@dataclass(frozen=True)
class SwapIn:
    slot: int
    pages: tuple[int, ...]
    window_pages: tuple[int, ...]
    copy: int


@dataclass(frozen=True)
class SaveWindows:
    slot: int
    ring: int  # pages of each window that are in use
    copy: int


@dataclass(frozen=True)
class LoadWindows:
    slot: int
    ring: int  # pages of each window that are in use
    copy: int


@dataclass(frozen=True)
class DropCopy:
    copy: int


@dataclass(frozen=True)
class Evict:
    """Copies the newest sealed pages to `host_pages`, and then lowers the resident ones to what `view` has."""

    view: View
    resident: int  # sealed pages, before
    host_pages: tuple[int, ...]


@dataclass(frozen=True)
class Retreat:
    """After a rewind: makes the resident pages end at the last one again. The first `on_host` can be recalled."""

    view: View
    on_host: int


@dataclass(frozen=True)
class KeepQuestion:
    view: View


@dataclass(frozen=True)
class ChooseForReply:
    view: View


TableCommand = ClearSlot | ClearPages | MapPages | MapWindowPages | MapHostPages
CopyCommand = CopyPages | Offload | Reload | SwapOut | SwapIn | SaveWindows | LoadWindows | DropCopy
StorageCommand = TableCommand | CopyCommand
PagingCommand = Evict | Retreat | KeepQuestion | ChooseForReply
Command = StorageCommand | PagingCommand | Resize
