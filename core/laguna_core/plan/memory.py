"""The memory plan: a pure function from machine, model and flags to what is loaded and how much context fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

import torch

from laguna_core.checkpoint.shapes import DrafterShape, ModelShape
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.kv.manager import MAX_CHECKPOINTS
from laguna_core.kv.prefix_cache import MAX_PREFIXES
from laguna_core.plan.levels import LEVELS, Scale
from laguna_core.plan.split import drafter_share, model_share, sizes_for
from laguna_core.platform.device import CUDA_CONTEXT, GIB, MIB, Machine
from laguna_core.settings import MIN_KV_POOL, WEIGHT_LEVELS, Settings
from laguna_kernels.layout import PAGE, power_of_two

MARGIN = 96 * MIB
COLLECTIVES = 384 * MIB  # an allowance for NCCL's code and buffers
HOST_RUNTIME = 2 * GIB  # Python, torch and the buffers of loading
GOOD_POOL = 16384  # a level leaves room when this much of the context stays on the GPU
LEAST_AUTO_POOL = 4096
GPU_CHUNKS, CPU_CHUNK = (8192, 4096, 2048, 1024), 512
FEW_STEP_ROWS, MANY_STEP_ROWS = 64, 256
MOST_HOST_CONTEXTS = 4  # sequences take host pages as they grow, so these serve many more
CPU_ROW = 2048  # positions that each further sequence adds to the pool on the CPU, where the pool is the host's RAM


@dataclass(frozen=True)
class Plan:
    """Only `slots`, `pages`, `host_pages` and the byte counts depend on the concurrency. They change no token."""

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

    def summary(self) -> str:
        kv = "8-bit" if self.kv_bits == 8 else self.dtype
        paging = f"paged past {self.kv_pool_tokens:,} ({self.kv_policy})"
        context = (
            f"context {self.max_context:,}, {paging if self.kv_pool_tokens < self.max_context else 'all resident'}"
        )
        memory = f"{self.ranks} ranks, " if self.ranks > 1 else ""
        memory += f"{self.vram_bytes / GIB:.1f} GiB VRAM{' each' * (self.ranks > 1)}, " if self.parts else ""
        return f"{self.weights} weights, {kv} KV, {context}; {memory}up to {self.host_bytes / GIB:.1f} GiB RAM"


def plan_memory(machine: Machine, shape: ModelShape, drafter: DrafterShape | None, settings: Settings) -> Plan:
    """The most faithful plan that fits, or the smallest one with a `problem` that names flags that would."""
    planner = _Planner(machine, shape, drafter, settings)
    plans = list(planner.candidates())
    if fitting := next((plan for plan in plans if planner.holds(plan)), None):
        return planner.share(planner.widen(fitting))
    smallest = min(plans, key=lambda plan: (plan.vram_bytes, plan.host_bytes))
    if machine.vram is not None and smallest.vram_bytes > machine.vram:
        each = f" for each of {settings.tp} ranks" if settings.tp > 1 else ""
        cause = f"needs {smallest.vram_bytes / GIB:.1f} GiB of VRAM{each} and {machine.vram / GIB:.1f} GiB is available"
    else:
        cause = f"needs {smallest.host_bytes / GIB:.1f} GiB of RAM and {machine.host / GIB:.1f} GiB is available"
    return replace(smallest, problem=f"With these settings the model {cause}. {_more_cards(planner)}{_fix(planner)}")


def layout_of(plan: Plan, shape: ModelShape, drafter: DrafterShape | None) -> Layout:
    """One rank's, from the whole model's shapes."""
    pool, context = pages_for(plan.kv_pool_tokens), pages_for(plan.max_context)
    if plan.ranks > 1:
        shape, drafter = model_share(shape, plan.ranks), drafter_share(drafter, plan.ranks)
    return Layout(shape, drafter, getattr(torch, plan.dtype), plan.kv_bits, plan.kv_policy, pool, context)


@lru_cache
def _target_bytes(scale: Scale, shape: ModelShape) -> int:
    """A search for flags that fit asks for this hundreds of times."""
    return scale.target(shape)


def _more_cards(planner: "_Planner") -> str:
    for ranks in sizes_for(planner.shape, planner.drafter) if planner.on_gpu else ():
        other = replace(planner, settings=replace(planner.settings, tp=ranks))
        if ranks > planner.settings.tp and any(other.holds(plan) for plan in other.candidates()):
            return f"{ranks} such cards would hold it, with --tp {ranks}. "
    return ""


def _fix(planner: "_Planner") -> str:
    settings = planner.settings
    relaxed = replace(settings, weights="auto", kv_pool=None, kv_bits=None, max_context=None, dtype="auto")
    every_flag = "--weights {weights} --kv-bits auto --kv-pool auto --max-context {context} --dtype auto"
    attempts = [
        ("--kv-pool auto", replace(settings, kv_pool=None), planner.drafter),
        ("--kv-bits 8", replace(settings, kv_bits=8), planner.drafter),
        *((f"--weights {level}", replace(settings, weights=level), planner.drafter) for level in WEIGHT_LEVELS),
        ("--max-context {context}", replace(settings, max_context=None), planner.drafter),
        ("--dtype bfloat16", replace(settings, dtype="bfloat16"), planner.drafter),
        (every_flag, relaxed, planner.drafter),
        ("--drafter ngram", settings, None),
        (f"{every_flag} --drafter ngram", relaxed, None),
    ]
    for flags, changed, drafter in attempts:
        other = replace(planner, settings=changed, drafter=drafter)
        if plan := next((plan for plan in other.candidates() if other.holds(plan)), None):
            return f"It would fit with {flags.format(context=plan.max_context, weights=plan.weights)}."
    return "Free some memory, or choose a smaller model: --model smol-135m is the smallest."


@dataclass(frozen=True)
class _Planner:
    machine: Machine
    shape: ModelShape
    drafter: DrafterShape | None
    settings: Settings

    @property
    def on_gpu(self) -> bool:
        return self.machine.vram is not None

    def holds(self, plan: Plan) -> bool:
        return self._spare(plan) >= 0 and plan.host_bytes <= self.machine.host

    def candidates(self) -> Iterator[Plan]:
        """One-sequence plans, best first: context counts most, then a good pool, then weights, then KV width."""
        settings = self.settings
        auto_levels = WEIGHT_LEVELS if self.on_gpu else WEIGHT_LEVELS[:1]
        levels = auto_levels if settings.weights == "auto" else (settings.weights,)
        context = settings.max_context or self.shape.max_positions
        while True:
            for level in levels:
                whole = self._plan(level, settings.kv_bits or 16, context, context)
                bits = settings.kv_bits or (8 if self.on_gpu and self._spare(whole) < 0 else 16)
                if not settings.kv_pool:
                    yield self._plan(level, bits, context, context)
                yield self._plan(level, bits, settings.kv_pool or GOOD_POOL, context)
            if not settings.kv_pool:
                for level in levels:
                    yield self._plan(level, settings.kv_bits or (8 if self.on_gpu else 16), LEAST_AUTO_POOL, context)
            if settings.max_context or context <= LEAST_AUTO_POOL:
                return
            context //= 2

    def widen(self, plan: Plan) -> Plan:
        """Spends what is left: a little on larger passes, and the rest on the pool."""
        if self.on_gpu:
            for chunk in GPU_CHUNKS:
                rows = MANY_STEP_ROWS if chunk > 2048 else FEW_STEP_ROWS
                larger = self._sized(replace(plan, chunk=chunk, step_rows=rows))
                if larger.vram_bytes - plan.vram_bytes <= self._spare(plan) // 4:
                    plan = larger
                    break
        layout = layout_of(plan, self.shape, self.drafter)
        if layout.pages_out and not self.settings.kv_pool:
            # Whole steps of 1,024 keep the pool the same when the free memory differs a little between runs.
            more = self._spare(plan) // (layout.page_bytes + 8 * prod(layout.page.shape[:2])) - 1
            pool = min(plan.kv_pool_tokens + max(more, 0) * PAGE // 1024 * 1024, plan.max_context)
            plan = self._plan(plan.weights, plan.kv_bits, pool, plan.max_context, plan.chunk, plan.step_rows)
        return plan

    def share(self, plan: Plan) -> Plan:
        """Adds room for more sequences: what the GPU has left, and at most a third of what the host has left."""
        layout = layout_of(plan, self.shape, self.drafter)
        limit = plan.host_bytes + (self.machine.host - plan.host_bytes) // 3
        wanted = min(self.settings.concurrency, plan.step_rows)
        each = layout.table_length if self.on_gpu else min(layout.table_length, pages_for(CPU_ROW))
        pages = layout.slot_pages(wanted) + layout.table_length + (wanted - 1) * each
        spare = self._spare(plan) if self.on_gpu else (limit - plan.host_bytes) // (2 * plan.ranks)
        pages = min(pages, plan.pages + spare // layout.page_bytes)
        slots = max(slots for slots in range(1, wanted + 1) if layout.slot_pages(slots) + slots <= pages)
        plan = self._sized(replace(plan, slots=slots, pages=pages))

        sequence = layout.slot_bytes + layout.table_length * layout.page_bytes
        contended = pages < layout.slot_pages(slots) + slots * layout.table_length
        third = (limit - plan.host_bytes) // (3 * plan.ranks)
        copies = {
            "shared prefixes": min(third, max(sequence, MAX_PREFIXES * layout.slot_bytes * 2)),
            "suspended rows": min(third, pages * layout.page_bytes // 2) if contended else 0,
        }
        for sequences in range(min(slots, MOST_HOST_CONTEXTS), 1, -1):
            larger = self._sized(replace(plan, host_pages=plan.host_pages * sequences))
            if self.holds(larger) and larger.host_bytes + plan.ranks * sum(copies.values()) <= limit:
                plan = larger
                break
        return replace(plan, host_parts=plan.host_parts | copies)

    def _spare(self, plan: Plan) -> int:
        """Left on the device. On the CPU the engine takes at most half of what the machine has left."""
        if self.machine.vram is None:
            return (self.machine.host - plan.host_bytes) // (2 * plan.ranks)
        return self.machine.vram - plan.vram_bytes

    def _plan(self, level: str, bits: int, pool: int, context: int, chunk: int = 0, rows: int = FEW_STEP_ROWS) -> Plan:
        dtype = self.settings.dtype if self.settings.dtype != "auto" else "bfloat16" if self.on_gpu else "float32"
        pool = min(pages_for(max(pool, MIN_KV_POOL)) * PAGE, context)
        chunk = chunk or (GPU_CHUNKS[-1] if self.on_gpu else CPU_CHUNK)
        policy, ranks = self.settings.kv_policy, self.settings.tp
        plan = Plan(level, dtype, bits, policy, pool, context, chunk, rows, 1, 0, 0, {}, {}, ranks=ranks)
        layout = layout_of(plan, self.shape, self.drafter)
        pages = layout.slot_pages(1) + layout.table_length
        return self._sized(replace(plan, pages=pages, host_pages=layout.max_pages * layout.pages_out))

    def _sized(self, plan: Plan) -> Plan:
        shape, layout = self.shape, layout_of(plan, self.shape, self.drafter)
        element = layout.dtype.itemsize
        scale = Scale(LEVELS[plan.weights], element, plan.ranks)
        rings = layout.slot_pages(1) * layout.page_bytes
        queries = max(layer.heads for layer in shape.layers) * shape.head_dim
        # Attention holds a row's queries, output and carried state; staged keys and page scores do not grow with it.
        workspace = plan.chunk * (4 * queries + 10 * shape.hidden) * element + 64 * MIB * element
        if plan.ranks > 1:  # a rank's own float32 sum, and those of all ranks
            workspace += plan.chunk * (plan.ranks + 1) * shape.hidden * 4
        parts = {
            "weights": _target_bytes(scale, layout.shape),
            "drafter": scale.drafter(layout.drafter) if layout.drafter else 0,
            "rings": rings,
            "pool": plan.pages * layout.page_bytes - rings,
            "sketch": plan.host_pages * layout.sketch_bytes,
            "workspace": workspace,
        }
        host = {
            "runtime": HOST_RUNTIME,
            "embedding": scale.embedding(shape) if scale.level.host_embedding else 0,
            "paged KV": layout.host_bytes(plan.host_pages),
            "ring copies": (MAX_CHECKPOINTS + 2) * power_of_two(layout.checkpoint_bytes),  # as pinning rounds
        }
        if not self.on_gpu:
            return replace(plan, parts={}, host_parts=parts | host)
        if plan.ranks > 1:
            parts["collectives"] = COLLECTIVES
        graphs = 64 * MIB + plan.step_rows * (12 * shape.vocab + 64 * queries)
        return replace(
            plan, parts=parts | {"graphs": graphs, "CUDA context": CUDA_CONTEXT, "margin": MARGIN}, host_parts=host
        )
