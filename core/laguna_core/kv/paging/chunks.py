"""Where a prompt's prefill chunks begin and end."""

from dataclasses import dataclass

from laguna_kernels.layout import PAGE


@dataclass(frozen=True)
class Chunks:
    """Within the pool a row's result does not depend on its chunk. Past it, it does, so those chunks are fixed."""

    pool: int
    size: int

    @property
    def paged_size(self) -> int:
        """A chunk takes at most a quarter of the pool from the pages it attends to."""
        return min(self.size, self.pool // 4 // PAGE * PAGE)

    def question(self, prompt_length: int) -> int:
        """Where the last chunk of a paged prompt begins: it has one or two pages, and all its queries choose."""
        return max((prompt_length - PAGE) // PAGE * PAGE, self.pool)

    def end(self, start: int, prompt_length: int) -> int:
        if start < self.pool:
            return min(start + self.size, self.pool, prompt_length)
        question = self.question(prompt_length)
        return prompt_length if start >= question else min(self.floor(start) + self.paged_size, question)

    def floor(self, position: int) -> int:
        """The latest position up to this one where any longer prompt's prefill can pause."""
        return position if position <= self.pool else position - (position - self.pool) % self.paged_size

    def reusable(self, prompt_length: int) -> int:
        """How much of a prompt can come from another request's prefill with no change to the result."""
        return prompt_length - 1 if prompt_length <= self.pool else self.floor(self.question(prompt_length))
