"""What the memory plan decides. It is plain data, and imports torch only to give a level or a layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from laguna_core.checkpoint.shapes import DrafterShape, ModelShape
from laguna_core.plan.budgets import DeviceBudget, HostBudget, PinnedBudget
from laguna_core.plan.experts import ExpertPlan
from laguna_core.plan.split import drafter_share, model_share

if TYPE_CHECKING:
    from laguna_core.kv.layout import Layout
    from laguna_core.plan.levels import Level

GIB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The concurrency changes only `slots` and the fields after it, and none of those changes a token."""

    on_gpu: bool
    ranks: int
    dtype: str
    weights: str
    requantised: bool  # the level changes some of the target's weights
    host_embedding: bool
    dflash: bool  # the drafter is loaded
    drafter_weights: str
    prefill_bits: int
    kv_bits: int
    kv_policy: str
    max_context: int
    kv_pool_tokens: int
    chunk: int  # positions in a prefill pass
    step_rows: int  # the most rows in a decode pass
    cpu_threads: int  # of each rank, for the experts that are not on the device

    slots: int = 1
    pages: int = 0
    host_pages: int = 0
    experts: ExpertPlan | None = None  # when they cannot all stay on the device
    device: DeviceBudget = DeviceBudget()
    host: HostBudget = HostBudget()
    pinned: PinnedBudget = PinnedBudget()
    pins_loading: bool = False  # weights are read into pinned memory, which is quicker
    problem: str | None = None

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def level(self) -> Level:
        from laguna_core.plan.levels import LEVELS

        return replace(LEVELS[self.weights], host_embedding=self.host_embedding)

    @property
    def paged(self) -> bool:
        """Whether KVFlash is on: a context can outgrow the pool."""
        return self.kv_pool_tokens < self.max_context

    @property
    def vram_bytes(self) -> int:
        """For each rank."""
        return self.device.total if self.on_gpu else 0

    @property
    def host_bytes(self) -> int:
        """For all ranks together, since they share the host. So are `pinned_bytes` and `disk_bytes`."""
        each = self.host.total if self.on_gpu else self.host.total + self.device.total
        return self.ranks * each

    @property
    def pinned_bytes(self) -> int:
        return self.ranks * self.pinned.total if self.on_gpu else 0

    @property
    def disk_bytes(self) -> int:
        return self.ranks * self.experts.mapped * self.experts.row_bytes if self.experts else 0

    def experts_on_gpu(self, pages: int) -> float:
        """Their share, beside so many pages."""
        return self.experts.capacity(pages) / self.experts.count if self.experts else 1.0

    def summary(self) -> str:
        return f"{self._precision()}, {self._context()}; {self._memory()}"

    def _precision(self) -> str:
        if self.weights == "shipped" or self.requantised:
            parts = [f"{self.weights} weights"]
        else:
            parts = ["weights as stored, embedding in RAM" if self.host_embedding else "weights as stored"]
        parts.append("8-bit KV" if self.kv_bits == 8 else f"{self.dtype} KV")
        if self.prefill_bits == 8:
            parts.append("8-bit prefill")
        return ", ".join(parts)

    def _context(self) -> str:
        text = f"context {self.max_context:,}, "
        if self.paged:
            text += f"paged past {self.kv_pool_tokens:,} ({self.kv_policy})"
        else:
            text += "all resident" if self.experts is None else "never paged"
        if self.experts is not None:
            most = self.experts_on_gpu(0)
            least = self.experts_on_gpu(self.pages)
            text += f"; {most:.0%} of the experts on the GPU, falling to {least:.0%} as it fills"
        return text

    def _memory(self) -> str:
        parts = []
        if self.ranks > 1:
            parts.append(f"{self.ranks} ranks")
        if self.on_gpu:
            each = " each" if self.ranks > 1 else ""
            parts.append(f"{self.vram_bytes / GIB:.1f} GiB VRAM{each}")
        parts.append(f"up to {self.host_bytes / GIB:.1f} GiB RAM")
        if self.disk_bytes:
            parts.append(f"{self.disk_bytes / GIB:.1f} GiB of disk")
        return ", ".join(parts)


def layout_of(plan: Plan, shape: ModelShape, drafter: DrafterShape | None) -> Layout:
    """One rank's, from the whole model's shapes."""
    import torch

    from laguna_core.kv.layout import Layout, pages_for

    if not plan.dflash:
        drafter = None
    if plan.ranks > 1:
        shape = model_share(shape, plan.ranks)
        drafter = drafter_share(drafter, plan.ranks)
    return Layout(
        shape=shape,
        drafter=drafter,
        dtype=getattr(torch, plan.dtype),
        kv_bits=plan.kv_bits,
        policy=plan.kv_policy,
        pool_pages=pages_for(plan.kv_pool_tokens),
        max_pages=pages_for(plan.max_context),
    )
