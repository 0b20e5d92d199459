"""What the memory plan decides."""

from dataclasses import dataclass

import torch

from laguna_core.checkpoint.shapes import DrafterShape, ModelShape
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.plan.experts import ExpertPlan
from laguna_core.plan.split import drafter_share, model_share
from laguna_core.platform.device import GIB


@dataclass(frozen=True)
class Plan:
    """Only `slots`, `pages`, `host_pages`, `experts` and the sizes depend on the concurrency. They change no token."""

    weights: str
    dtype: str
    kv_bits: int
    kv_policy: str
    kv_pool_tokens: int
    max_context: int
    chunk: int  # positions in a prefill pass
    step_rows: int  # the most rows in a decode pass
    slots: int
    pages: int
    host_pages: int
    parts: dict[str, int]  # bytes on the GPU, for each rank
    host_parts: dict[str, int]  # for each rank
    problem: str | None = None
    ranks: int = 1
    experts: ExpertPlan | None = None  # when they cannot all stay on the device
    prefill_bits: int = 16
    drafter_weights: str = "shipped"
    requantised: bool = False  # the level changes some of the target's weights

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def vram_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def host_bytes(self) -> int:
        """For all ranks together, since they share the host."""
        return self.ranks * sum(self.host_parts.values())

    def experts_on_gpu(self, pages: int) -> float:
        """Their share, beside so many pages."""
        return self.experts.capacity(pages) / self.experts.count if self.experts else 1.0

    def summary(self) -> str:
        kv = "8-bit" if self.kv_bits == 8 else self.dtype
        whole = "all resident" if self.experts is None else "never paged"
        paging = f"paged past {self.kv_pool_tokens:,} ({self.kv_policy})"
        context = f"context {self.max_context:,}, {paging if self.kv_pool_tokens < self.max_context else whole}"
        if self.experts is not None:
            most, least = map(self.experts_on_gpu, (0, self.pages))
            context += f"; {most:.0%} of the experts on the GPU, falling to {least:.0%} as it fills"
        memory = f"{self.ranks} ranks, " if self.ranks > 1 else ""
        memory += f"{self.vram_bytes / GIB:.1f} GiB VRAM{' each' * (self.ranks > 1)}, " if self.parts else ""
        as_stored = self.weights != "shipped" and not self.requantised
        weights = "weights as stored, embedding in RAM" if as_stored else f"{self.weights} weights"
        widths = f"{weights}, {kv} KV" + ", 8-bit prefill" * (self.prefill_bits == 8)
        return f"{widths}, {context}; {memory}up to {self.host_bytes / GIB:.1f} GiB RAM"


def layout_of(plan: Plan, shape: ModelShape, drafter: DrafterShape | None) -> Layout:
    """One rank's, from the whole model's shapes."""
    pool, context = pages_for(plan.kv_pool_tokens), pages_for(plan.max_context)
    if plan.ranks > 1:
        shape, drafter = model_share(shape, plan.ranks), drafter_share(drafter, plan.ranks)
    return Layout(shape, drafter, getattr(torch, plan.dtype), plan.kv_bits, plan.kv_policy, pool, context)
