"""Where a prompt's prefill chunks may begin and end."""

from dataclasses import dataclass

from laguna_kernels.flash import LOCAL_PAGES
from laguna_kernels.layout import PAGE


@dataclass(frozen=True)
class Chunks:
    """Past the pool, the rows of a page choose their keys together. So a chunk there ends with a page or the prompt."""

    pool: int
    size: int

    def question(self, prompt_length: int) -> int:
        """Where the last one or two pages of a paged prompt begin. Under `scored`, their rows see everything."""
        return self.floor(max(prompt_length - PAGE, self.pool))

    def end(self, start: int, prompt_length: int) -> int:
        if start < self.pool:
            return min(start + self.size, self.pool, prompt_length)
        room = self.pool + PAGE - LOCAL_PAGES * PAGE  # a page table holds the local pages, and then the chunk
        return min(self.floor(start + min(self.size, room)), prompt_length)

    def floor(self, position: int) -> int:
        """The latest position up to this one where a prefill can pause with no change to the result."""
        return position if position <= self.pool else position // PAGE * PAGE

    def reusable(self, prompt_length: int) -> int:
        """How much of a prompt can come from another request's prefill with no change to the result."""
        return prompt_length - 1 if prompt_length <= self.pool else self.question(prompt_length)
