"""Shares out RAM, pinned memory and disk among the embedding, the KV and the experts."""

from dataclasses import replace

from laguna_core.checkpoint.shapes import ModelShape
from laguna_core.kv.layout import Layout
from laguna_core.plan.budgets import HostBudget, PinnedBudget
from laguna_core.plan.experts import ExpertPlan
from laguna_core.plan.plan import Plan
from laguna_core.platform.device import GIB, MIB
from laguna_core.platform.machine import Machine
from laguna_core.platform.pinned import pinned_size

RUNTIME = 2 * GIB  # Python, torch and the buffers of loading
PINNED_RUNTIME = 32 * MIB  # a pass's inputs and results
EXPERT_BUFFERS = 48 << 20  # room for the mailbox, through which unpinned experts and the CPU's results reach the device
PINNED_LOADING = 3 * GIB // 2  # the weights that are read ahead, as torch rounds them up
LEAST_SNAPSHOTS = 10  # a chat's rewind points, and two that are being written
LEAST_PAGE_CACHE = GIB
MOST_PAGE_CACHE = 4 * GIB
KEPT_FREE = 2 * GIB  # beside experts that all fit in RAM, or an eighth of their room if that is less
MOST_SNAPSHOTS_FOR_GPU = 8 * GIB
MOST_SNAPSHOTS_FOR_CPU = 2 * GIB


def can_pin_embedding(machine: Machine, shape: ModelShape, element: int, ranks: int) -> bool:
    """A kernel reads it, so where it cannot be pinned it stays on the card."""
    needed = PINNED_RUNTIME + EXPERT_BUFFERS + _embedding_bytes(shape, element)
    return machine.pinned is None or ranks * needed <= machine.pinned


def size_host(plan: Plan, layout: Layout, machine: Machine) -> Plan:
    """The least that the plan needs. Only what kernels must read is pinned."""
    embedding = _embedding_bytes(layout.shape, layout.dtype.itemsize) if plan.host_embedding else 0
    paged = layout.host_bytes(plan.host_pages)
    snapshots = LEAST_SNAPSHOTS * pinned_size(layout.checkpoint_bytes)
    buffers = EXPERT_BUFFERS if plan.experts else 0
    host = HostBudget(runtime=RUNTIME, embedding=embedding, kv=paged + snapshots, expert_buffers=buffers)
    pinned = PinnedBudget(runtime=PINNED_RUNTIME, embedding=embedding, kv=paged, expert_buffers=buffers)
    plan = replace(plan, host=host, pinned=pinned)
    return _with_homes(plan, plan.experts, machine) if plan.experts else plan


def spend_host(plan: Plan, machine: Machine) -> Plan:
    """Half of the spare RAM lets more experts leave the card, and half of the rest holds snapshots."""
    if (experts := plan.experts) and not experts.mapped:
        affordable = _spare_ram(plan, machine) // 2 // _row_cost(experts)
        more = min(affordable, experts.count - experts.on_host)
        plan = _with_rows(plan, replace(experts, pageable=experts.pageable + more))
    most = MOST_SNAPSHOTS_FOR_GPU if plan.on_gpu else MOST_SNAPSHOTS_FOR_CPU
    kv = plan.host.kv + min(_spare_ram(plan, machine) // 2, most)
    plan = replace(plan, host=replace(plan.host, kv=kv))
    return _pin(plan, machine)


def _with_homes(plan: Plan, experts: ExpertPlan, machine: Machine) -> Plan:
    """Every row that leaves the card at the longest context needs a home: in RAM if there is room, or else on disk."""
    absent = experts.count - experts.capacity(plan.pages)
    needed = experts.host_rows_for(absent)
    needed_bytes = needed * _row_cost(experts)
    room = max(_spare_ram(plan, machine), 0)
    if needed_bytes <= room - min(room // 8, KEPT_FREE):
        return _with_rows(plan, replace(experts, pinned=0, pageable=needed, mapped=0))
    page_cache = min(room // 4, MOST_PAGE_CACHE)
    page_cache = max(page_cache, min(needed_bytes, LEAST_PAGE_CACHE))
    in_ram = max(room - page_cache, 0) // _row_cost(experts)
    plan = replace(plan, host=replace(plan.host, page_cache=page_cache))
    return _with_rows(plan, replace(experts, pinned=0, pageable=in_ram, mapped=needed - in_ram))


def _pin(plan: Plan, machine: Machine) -> Plan:
    """Snapshots are sure of an eighth of what may still be pinned. Experts come next, since every token needs some."""
    limit = machine.host if machine.pinned is None else machine.pinned
    spare = limit // plan.ranks - plan.pinned.total
    snapshots = plan.host.kv - plan.pinned.kv
    if experts := plan.experts:
        for_experts = spare - min(spare // 8, snapshots)
        rows = min(for_experts // _row_cost(experts), experts.pageable)
        plan = _with_rows(plan, replace(experts, pinned=rows, pageable=experts.pageable - rows))
        spare -= plan.pinned.experts
    pinned = replace(plan.pinned, kv=plan.pinned.kv + min(spare, snapshots))
    while_loading = spare + plan.pinned.kv  # there is no KV yet
    return replace(plan, pinned=pinned, pins_loading=while_loading >= PINNED_LOADING)


def _with_rows(plan: Plan, experts: ExpertPlan) -> Plan:
    cost = _row_cost(experts)
    return replace(
        plan,
        experts=experts,
        host=replace(plan.host, experts=(experts.pinned + experts.pageable) * cost),
        pinned=replace(plan.pinned, experts=experts.pinned * cost),
    )


def _spare_ram(plan: Plan, machine: Machine) -> int:
    """For each rank."""
    return (machine.host - plan.host_bytes) // plan.ranks


def _row_cost(experts: ExpertPlan) -> int:
    return pinned_size(experts.row_bytes)


def _embedding_bytes(shape: ModelShape, element: int) -> int:
    return pinned_size(shape.vocab * shape.hidden * element)
