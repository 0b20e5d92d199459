"""The memory plan: a pure function from machine, model and flags to what is loaded and how much context fits."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from laguna_core.checkpoint.shapes import DrafterShape, ModelShape
from laguna_core.kv.layout import pages_for
from laguna_core.kv.manager import MAX_CHECKPOINTS
from laguna_core.plan.experts import ExpertPlan
from laguna_core.plan.levels import LEVELS, Scale, requantises
from laguna_core.plan.plan import Plan, layout_of
from laguna_core.plan.split import sizes_for
from laguna_core.platform.device import CUDA_CONTEXT, GIB, MIB, Machine
from laguna_core.platform.pinned import HUGE_PAGE
from laguna_core.settings import MIN_KV_POOL, WEIGHT_LEVELS, Settings
from laguna_kernels.layout import PAGE

MARGIN = 128 * MIB
COLLECTIVES = 384 * MIB  # an allowance for NCCL's code and buffers
HOST_RUNTIME = 2 * GIB  # Python, torch and the buffers of loading
GOOD_POOL = 16384  # a level leaves room when this much of the context stays on the GPU
LEAST_AUTO_POOL = 4096
GPU_CHUNKS, CPU_CHUNK = (8192, 4096, 2048, 1024), 512
FEW_STEP_ROWS, MANY_STEP_ROWS = 64, 256
MOST_HOST_CONTEXTS = 4  # sequences take host pages as they grow, so these serve many more
GPU_ROW, CPU_ROW = 8192, 2048  # positions that each further sequence adds to the arena
STREAMING_CHUNK = 4096  # every chunk reads all absent experts once; a longer one would put more of them off the card
SLOT_ROOM = 64 * MIB  # kept from the experts, so that the number of sequences cannot change the pool
MOST_PREFIX_BYTES = 8 * GIB


def plan_memory(machine: Machine, shape: ModelShape, drafter: DrafterShape | None, settings: Settings) -> Plan:
    """The most faithful plan that fits, or the smallest one with a `problem` that names flags that would."""
    planner = _Planner(machine, shape, drafter, settings)
    plans = list(planner.candidates())
    if fitting := next((plan for plan in plans if planner.holds(plan)), None):
        return planner.share(planner.widen(fitting))
    smallest = min(plans, key=lambda plan: (max(plan.vram_bytes, machine.vram or 0), plan.host_bytes))
    if machine.vram is not None and smallest.vram_bytes > machine.vram:
        each = f" for each of {settings.tp} ranks" if settings.tp > 1 else ""
        cause = f"needs {smallest.vram_bytes / GIB:.1f} GiB of VRAM{each} and {machine.vram / GIB:.1f} GiB is available"
    else:
        cause = f"needs {smallest.host_bytes / GIB:.1f} GiB of RAM and {machine.host / GIB:.1f} GiB is available"
    return replace(smallest, problem=f"With these settings the model {cause}. {_more_cards(planner)}{_fix(planner)}")


@lru_cache
def _weight_bytes(scale: Scale, shape: ModelShape) -> tuple[int, tuple[int, ...]]:
    """The whole target, and one expert of each layer. A search for flags that fit asks hundreds of times."""
    return scale.target(shape), scale.experts(shape)


_drafter_bytes, _requantises = lru_cache(Scale.drafter), lru_cache(requantises)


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
        """One-sequence plans, best first: context counts most, then weights, then exact attention, then KV width.

        Left to itself, it quantises dense weights before it sends experts to the host or pages the context.
        """
        settings = self.settings
        auto_levels: tuple[str, ...] = WEIGHT_LEVELS if self.on_gpu else WEIGHT_LEVELS[:1]
        if self.shape.keeps_precision:
            auto_levels = tuple(level for level in auto_levels if not _requantises(self.shape, LEVELS[level]))
        levels = auto_levels if settings.weights == "auto" else (settings.weights,)
        sparse = self.on_gpu and any(layer.experts for layer in self.shape.layers)
        context = settings.max_context or self.shape.max_positions
        while True:
            for pools in [(settings.kv_pool,)] if settings.kv_pool else [(context, GOOD_POOL), (LEAST_AUTO_POOL,)]:
                for level in levels:
                    whole = self._plan(level, settings.kv_bits or 16, context, context)
                    bits = settings.kv_bits or (8 if self.on_gpu and self._spare(whole) < 0 else 16)
                    resident_only = sparse and len(levels) > 1 and level == WEIGHT_LEVELS[0]
                    for pool in pools[:1] if resident_only else pools:
                        if not resident_only or pool == (settings.kv_pool or context):
                            yield (plan := self._plan(level, bits, pool, context))
                        if sparse and not resident_only:
                            yield self._sized(plan, cached=True)
            if settings.max_context or context <= LEAST_AUTO_POOL:
                return
            context //= 2

    def widen(self, plan: Plan) -> Plan:
        """Spends what is left: a little on larger passes, the rest on the pool, and some RAM on more host experts."""
        for chunk in GPU_CHUNKS if self.on_gpu else ():
            rows = MANY_STEP_ROWS if chunk > 2048 and not plan.experts else FEW_STEP_ROWS
            larger = self._sized(replace(plan, chunk=chunk, step_rows=rows))
            cheap = larger.vram_bytes - plan.vram_bytes <= self._spare(plan) // 4
            if chunk <= STREAMING_CHUNK and self.holds(larger) if plan.experts else cheap:
                plan = larger
                break
        if plan.kv_pool_tokens < plan.max_context and not self.settings.kv_pool:
            # Whole steps of 1,024 keep the pool the same when the free memory differs a little between runs.
            pools, least = range(plan.kv_pool_tokens, plan.max_context, 1024), plan
            fitting = bisect(pools, False, key=lambda pool: not self.holds(self._with_pool(least, pool)))
            plan = self._with_pool(plan, pools[fitting - 1])
        if experts := plan.experts:
            wanted = experts.host_rows_for(3 * (experts.count - experts.capacity(plan.pages)))
            affordable = experts.on_host + (self.machine.host - plan.host_bytes) // (3 * plan.ranks * experts.row_bytes)
            plan = self._sized(replace(plan, experts=replace(experts, on_host=min(wanted, affordable))))
        return plan

    def share(self, plan: Plan) -> Plan:
        """Adds room for more sequences: what they can use of the GPU, and at most a third of what the host has left.

        Another third may hold prefixes.
        """
        layout = layout_of(plan, self.shape, self.drafter)
        limit = plan.host_bytes + (self.machine.host - plan.host_bytes) // 3
        spare = self._spare(plan) if self.on_gpu else (limit - plan.host_bytes) // (2 * plan.ranks)
        room = plan.parts["page tables"] if plan.experts else layout.slot_bytes + spare // 2
        slots = min(self.settings.concurrency, plan.step_rows, room // layout.slot_bytes)
        positions = GPU_ROW if self.on_gpu else CPU_ROW
        each = min(layout.sequence_pages, pages_for(positions) + layout.window_pages(positions))
        more = (spare - (slots - 1) * layout.slot_bytes) // layout.page_bytes
        if plan.experts:
            more = max(plan.experts.cheap_pages - plan.pages, 0)
        plan = self._sized(replace(plan, slots=slots))
        larger = self._sized(replace(plan, pages=plan.pages + min(more, (slots - 1) * each)))
        plan = larger if self.holds(larger) and larger.host_bytes <= limit else plan

        left, contended = (limit - plan.host_bytes) // plan.ranks, plan.pages < slots * layout.sequence_pages
        swapped = min(left // 2, plan.pages * layout.page_bytes // 2) if contended else 0
        for sequences in range(min(slots, MOST_HOST_CONTEXTS), 1, -1) if not plan.experts else ():
            larger = self._sized(replace(plan, host_pages=plan.host_pages * sequences))
            if self.holds(larger) and larger.host_bytes + plan.ranks * swapped <= limit:
                plan = larger
                break
        prefixes = min((self.machine.host - limit) // (2 * plan.ranks), MOST_PREFIX_BYTES if self.on_gpu else GIB)
        return replace(plan, host_parts=plan.host_parts | {"shared prefixes": prefixes, "suspended rows": swapped})

    def _spare(self, plan: Plan) -> int:
        """Left on the device. On the CPU the engine takes at most half of what the machine has left."""
        if self.machine.vram is None:
            return (self.machine.host - plan.host_bytes) // (2 * plan.ranks)
        return self.machine.vram - plan.vram_bytes

    def _plan(self, level: str, bits: int, pool: int, context: int) -> Plan:
        dtype = self.settings.dtype if self.settings.dtype != "auto" else "bfloat16" if self.on_gpu else "float32"
        chunk, policy = GPU_CHUNKS[-1] if self.on_gpu else CPU_CHUNK, self.settings.kv_policy
        plan = Plan(
            level, dtype, bits, policy, 0, context, chunk, FEW_STEP_ROWS, 1, 0, 0, {}, {}, ranks=self.settings.tp
        )
        # 8 bits cost a drafter no acceptance, and on a GPU every cycle pays for its bytes.
        drafter = "balanced" if self.on_gpu and dtype == "bfloat16" else level
        plan = replace(plan, prefill_bits=self.settings.prefill_bits, drafter_weights=drafter)
        return self._with_pool(replace(plan, requantised=_requantises(self.shape, LEVELS[level])), pool)

    def _with_pool(self, plan: Plan, pool: int) -> Plan:
        plan = replace(plan, kv_pool_tokens=min(pages_for(max(pool, MIN_KV_POOL)) * PAGE, plan.max_context))
        layout = layout_of(plan, self.shape, self.drafter)
        return self._sized(replace(plan, pages=layout.sequence_pages, host_pages=layout.max_pages * layout.pages_out))

    def _sized(self, plan: Plan, cached: bool = False) -> Plan:
        """Counts the bytes. With `cached`, or if it has them already, its experts share the arena with its pages."""
        shape, layout = self.shape, layout_of(plan, self.shape, self.drafter)
        element = layout.dtype.itemsize
        scale = Scale(LEVELS[plan.weights], element, plan.ranks)
        (weights, sizes), windows = _weight_bytes(scale, layout.shape), layout.sequence_pages - layout.table_length
        queries = max(layer.heads for layer in shape.layers) * shape.head_dim
        # Attention holds a row's queries, output and carried state; staged keys and page scores do not grow with it.
        row = (4 * queries + 10 * shape.hidden) * element
        if plan.prefill_bits == 8:  # the codes and scales of one product's inputs
            row += max(queries, *(layer.mlp_width for layer in shape.layers)) * 9 // 8
        workspace = plan.chunk * row + 64 * MIB * element
        if plan.ranks > 1:  # a rank's own float32 sum, and those of all ranks
            workspace += plan.chunk * (plan.ranks + 1) * shape.hidden * 4
        narrow = replace(scale, level=LEVELS[plan.drafter_weights])
        parts = {
            "weights": weights,
            "drafter": _drafter_bytes(narrow, layout.drafter) if layout.drafter else 0,
            "rings": windows * layout.page_bytes,
            "pool": (plan.pages - windows) * layout.page_bytes,
            "page tables": plan.slots * layout.slot_bytes,
            "sketch": plan.host_pages * layout.sketch_bytes,
            "workspace": workspace,
        }
        host = {
            "runtime": HOST_RUNTIME,
            "embedding": scale.embedding(shape) if scale.level.host_embedding else 0,
            "paged KV": layout.host_bytes(plan.host_pages),
            "ring copies": (MAX_CHECKPOINTS + 2) * (layout.checkpoint_bytes + HUGE_PAGE),
        }
        if self.machine.vram is None:
            return replace(plan, parts={}, host_parts=parts | host)
        if plan.ranks > 1:
            parts["collectives"] = COLLECTIVES
        graphs = 64 * MIB + max(plan.step_rows * (12 * shape.vocab + 64 * queries), 1024 * row + 128 * MIB)
        parts |= {"graphs": graphs, "CUDA context": CUDA_CONTEXT, "margin": MARGIN}
        if not (cached or plan.experts):
            return replace(plan, parts=parts, host_parts=host)

        moe = next(layer.experts for layer in layout.shape.layers if layer.experts)
        experts = plan.experts or ExpertPlan(moe.count, moe.per_token, sizes, layout.page_bytes)
        parts["weights"] -= moe.count * experts.row_bytes
        parts["page tables"] = max(min(SLOT_ROOM, FEW_STEP_ROWS * layout.slot_bytes), layout.slot_bytes)
        room = self.machine.vram - sum(parts.values())
        parts["experts"] = min(max(room // 256 * 256, experts.floor * experts.row_bytes), moe.count * experts.row_bytes)
        experts = replace(experts, arena_bytes=parts["experts"] + plan.pages * layout.page_bytes)
        needed = experts.host_rows_for(moe.count - experts.capacity(plan.pages))
        experts = replace(experts, on_host=max(needed, experts.on_host))
        host["experts"] = experts.on_host * (experts.row_bytes + HUGE_PAGE)
        return replace(plan, parts=parts, host_parts=host, experts=experts)
