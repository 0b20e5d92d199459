"""The sizes of the KV cache's parts. The memory plan and the storage both take them from here."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch

from laguna_core.checkpoint.shapes import DrafterShape, ModelShape
from laguna_core.settings import MAX_DRAFT_TOKENS
from laguna_kernels.layout import PAGE, QUERY_HISTORY, record_length

SLAB_BYTES = 64 << 20  # torch rounds pinned allocations up to a power of two
QUESTION_QUERIES = 16  # of the prompt's last positions; each adds to the cost of every page turn


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


def ring_pages(window: int) -> int:
    """A ring holds the window and a block, so a rejected draft overwrites nothing that is still visible."""
    return pages_for(window + MAX_DRAFT_TOKENS + 1)


@dataclass(frozen=True)
class Part:
    """A tensor that every slot has."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return -(-prod(self.shape) * self.dtype.itemsize // 256) * 256


@dataclass(frozen=True)
class Layout:
    """A slot is one running sequence's windows and page table. A page is 64 positions of every full-attention layer."""

    shape: ModelShape
    drafter: DrafterShape | None
    dtype: torch.dtype
    kv_bits: int
    policy: str
    pool_pages: int  # per sequence
    max_pages: int

    @property
    def pages_out(self) -> bool:
        return self.pool_pages < self.max_pages

    @property
    def scored(self) -> bool:
        return self.pages_out and self.policy == "scored"

    def overflows(self, end: int) -> bool:
        return pages_for(end) > self.pool_pages

    def pinnable(self, pages: int) -> int:
        return max(min(pages, self.pool_pages // 2), 1)

    @property
    def table_length(self) -> int:
        """One more than the pool, for the page that a probe or a block runs into."""
        return self.pool_pages + 1

    @cached_property
    def full_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.shape.layers) if layer.window is None]

    @cached_property
    def windows(self) -> list[tuple[int, ModelShape]]:
        """Every ring's window and model: the target's, then the drafter's."""
        models = [self.shape, *([self.drafter.body] if self.drafter else [])]
        return [(layer.window, model) for model in models for layer in model.layers if layer.window]

    @property
    def rings(self) -> list[Part]:
        return [
            Part((ring_pages(window), model.kv_heads, record_length(model.head_dim, self.dtype)), self.dtype)
            for window, model in self.windows
        ]

    @property
    def histories(self) -> list[Part]:
        heads = [self.shape.layers[index].heads for index in self.full_layers] if self.scored else []
        return [Part((QUERY_HISTORY, count, self.shape.head_dim), self.dtype) for count in heads]

    @property
    def questions(self) -> list[Part]:
        """The queries that ended the prompt, kept for the whole reply."""
        return [Part((QUESTION_QUERIES, *part.shape[1:]), part.dtype) for part in self.histories]

    @property
    def table(self) -> Part:
        return Part((len(self.full_layers), self.shape.kv_heads, self.table_length), torch.int32)

    @cached_property
    def page(self) -> Part:
        dtype = torch.int8 if self.kv_bits == 8 else self.dtype
        return Part((len(self.full_layers), self.shape.kv_heads, record_length(self.shape.head_dim, dtype)), dtype)

    @cached_property
    def checkpoint_bytes(self) -> int:
        """The front of a slot: what a rewind must restore."""
        return sum(part.size for part in (*self.rings, *self.histories, *self.questions))

    @cached_property
    def slot_bytes(self) -> int:
        return self.checkpoint_bytes + 2 * self.table.size

    @cached_property
    def page_bytes(self) -> int:
        return self.page.size

    @property
    def sketch_bytes(self) -> int:
        """Per host page."""
        dim, heads = self.shape.head_dim, len(self.full_layers) * self.shape.kv_heads
        return heads * (PAGE * dim // 4 + (PAGE + dim) * self.dtype.itemsize) if self.scored else 0

    @property
    def slab_pages(self) -> int:
        return max(SLAB_BYTES // self.page_bytes, 1)

    def slot_pages(self, slots: int) -> int:
        """The pages that the first slots lie over."""
        return -(-slots * self.slot_bytes // self.page_bytes)

    def host_bytes(self, pages: int) -> int:
        return -(-pages // self.slab_pages) * max(SLAB_BYTES, self.page_bytes)
