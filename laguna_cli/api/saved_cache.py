"""A cache within a budget of bytes, whose entries can be saved and put back."""

from collections.abc import Iterable
from typing import TypeVar

from cachetools import Cache, LRUCache

Value = TypeVar("Value")


class SavedCache(LRUCache[bytes, Value]):
    """Its owner holds the lock."""

    def dump(self) -> list[tuple[bytes, Value]]:
        look_up = Cache.__getitem__  # the base class's does not count as a use
        return [(key, look_up(self, key)) for key in self]

    def load(self, entries: Iterable[tuple[bytes, Value]]) -> None:
        """Leaves out any that alone is over the budget."""
        self.update((key, value) for key, value in entries if self.getsizeof(value) <= self.maxsize)
