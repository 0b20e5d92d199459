"""Moving experts between the host and the device, in plain torch."""

from torch import Tensor

from laguna_kernels.layout import OFFSET_UNIT, ExpertMemory, ExpertTable, Routing


def _copy(memory: ExpertMemory, span: Tensor, source: int, target: int) -> None:
    start, size = (OFFSET_UNIT * units for units in span.tolist())
    expert = memory.first_row[start : start + size]
    memory.at(expert, target).copy_(memory.at(expert, source))


class ExpertCacheOps:
    def fetch_experts(self, routing: Routing, table: ExpertTable) -> None:
        table.state[0] += 1
        places, homes, stamps = (each.tolist() for each in (table.places, table.homes, table.stamps))
        if min(places) >= 0:
            return
        needed = set(routing.experts.flatten().tolist()) - {-1}
        missing = sorted(expert for expert in needed if places[expert] < 0)
        idle = [expert for expert, place in enumerate(places) if place >= 0 and homes[expert] and expert not in needed]
        table.counts.add_(table.counts.new_tensor([len(needed), len(missing), len(missing) * int(table.span[1])]))
        for expert, victim in zip(missing, sorted(idle, key=stamps.__getitem__), strict=False):
            _copy(table.memory, table.span, homes[expert], int(table.offsets[victim]))
            table.places[expert], table.offsets[expert] = places[victim], table.offsets[victim]
            table.places[victim], table.offsets[victim] = -1, homes[victim]

    def move_experts(self, memory: ExpertMemory, spans: Tensor, sources: Tensor, targets: Tensor) -> None:
        for layer, expert in (sources != targets).nonzero().tolist():
            _copy(memory, spans[layer], int(sources[layer, expert]), int(targets[layer, expert]))
