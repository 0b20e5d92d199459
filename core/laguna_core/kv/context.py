"""The handle that a caller keeps for a conversation. Imports no torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from laguna_core.kv.snapshots import Snapshot


class Context:
    """It keeps a conversation's snapshots alive. Each of them begins the next."""

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []  # only `Snapshots` changes it

    @property
    def tokens(self) -> list[int]:
        """Those whose keys and values it had when its last request ended."""
        return self.snapshots[-1].prefix.tokens.tolist() if self.snapshots else []

    @property
    def length(self) -> int:
        return len(self.snapshots[-1].prefix) if self.snapshots else 0
