"""What `KVManager` decides and the device then does, in order. A `copy` names a buffer in host memory."""

from dataclasses import dataclass

from laguna_core.kv.context import View


@dataclass(frozen=True)
class ClearSlot:
    slot: int


@dataclass(frozen=True)
class MapPages:
    """Appends empty pages to a page table that has `first`."""

    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class MapHostPages:
    slot: int
    first: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class SwapOut:
    slot: int
    pages: tuple[int, ...]
    copy: int


@dataclass(frozen=True)
class SwapIn:
    slot: int
    pages: tuple[int, ...]
    copy: int


@dataclass(frozen=True)
class SaveWindows:
    slot: int
    copy: int


@dataclass(frozen=True)
class LoadWindows:
    slot: int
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


StorageCommand = ClearSlot | MapPages | MapHostPages | SwapOut | SwapIn | SaveWindows | LoadWindows | DropCopy
PagingCommand = Evict | Retreat | KeepQuestion | ChooseForReply
Command = StorageCommand | PagingCommand
