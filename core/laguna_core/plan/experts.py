"""How experts and KV pages share one arena. Counts are of experts in each layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertPlan:
    count: int
    per_token: int
    sizes: tuple[int, ...]  # bytes of one expert, for each layer that has experts
    page_bytes: int
    arena_bytes: int = 0
    on_host: int = 0  # the most that get a copy in pinned host memory

    @property
    def row_bytes(self) -> int:
        return sum(self.sizes)

    @property
    def floor(self) -> int:
        """The fewest that can change places with absent ones: two tokens' worth."""
        return min(2 * self.per_token, self.count - 1)

    def capacity(self, pages: int) -> int:
        """How many stay on the device beside so many pages."""
        return min((self.arena_bytes - pages * self.page_bytes) // self.row_bytes, self.count)

    def host_rows_for(self, absent: int) -> int:
        return min(absent + self.floor, self.count) if absent else 0

    def streaming_rows(self, capacity: int, movable: int) -> int:
        """The rows that a prefill borrows: room for two layers' absent experts, or else half of those that can move."""
        two = 2 * max(self.sizes)
        wanted = -(-two * (self.count - capacity) // max(self.row_bytes - two, 1))
        return min(wanted, movable // 2)

    @property
    def cheap_pages(self) -> int:
        """Pages that put at most a quarter more experts off the device than are off it anyway.

        Further sequences and kept prefixes get only these: past them, misses cost more than they save.
        """
        resident = self.capacity(0)
        return (self.arena_bytes - (resident - (self.count - resident) // 4) * self.row_bytes) // self.page_bytes
