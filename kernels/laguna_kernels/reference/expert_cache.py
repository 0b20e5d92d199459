"""Moving experts between the host and the device, in plain torch."""

import torch
from torch import Tensor

from laguna_kernels.layout import (
    EXTRA_ROW,
    FUTURE_HITS,
    HAND_OFF,
    OFFSET_UNIT,
    ON_CPU,
    SCORE_DECAY,
    STAGING,
    ExpertMemory,
    ExpertTable,
    Routing,
    power_of_two,
)


def _copy(memory: ExpertMemory, span: Tensor, source: int, target: int) -> None:
    start, size = (OFFSET_UNIT * units for units in span.tolist())
    expert = memory.first_row[start : start + size]
    memory.at(expert, target).copy_(memory.at(expert, source))


def _distinct(scores: Tensor) -> list[float]:
    """The scores with each expert's number in place of their last bits, so that there are no ties."""
    numbers = torch.arange(len(scores), dtype=torch.int32, device=scores.device)
    return (scores.view(torch.int32) & -power_of_two(len(scores)) | numbers).view(torch.float32).tolist()


class ExpertCacheOps:
    def fetch_experts(self, x: Tensor, routing: Routing, table: ExpertTable, prefill: bool, exact: bool) -> None:
        traffic = table.memory.traffic
        if not traffic.absent:
            return
        start, size = table.span.tolist()
        places, homes, pinned = (each.tolist() for each in (table.places, table.homes, table.pinned))
        scores = _distinct(table.scores)
        rows = torch.bincount(routing.experts[routing.experts >= 0], minlength=len(places))
        needed = set(rows.nonzero().flatten().tolist())
        missing = sorted((expert for expert in needed if places[expert] < 0), key=scores.__getitem__, reverse=True)
        movable = [expert for expert, place in enumerate(places) if place >= 0 and homes[expert]]
        victims = [] if prefill else sorted(set(movable) - needed, key=scores.__getitem__)

        cpu_cost = float(traffic.cpu_cost) * size if exact and not prefill else 0.0
        link_cost = float(traffic.link_cost) * size
        on_cpu = {expert: cpu_cost * (1 + EXTRA_ROW * (int(rows[expert]) - 1)) for expert in missing}
        cpu_time = HAND_OFF + sum(on_cpu.values())
        link_time = 0.0
        spill = int(traffic.spill)
        only_pinned = False
        table.sources.copy_(table.offsets)
        for expert in missing:
            if only_pinned and not pinned[expert]:
                continue
            lead = max(scores[expert] - scores[victims[0]], 0) if victims else 0
            rest = cpu_time - on_cpu[expert] if len(on_cpu) > 1 else 0.0
            if not pinned[expert]:
                rest += STAGING * cpu_cost
            sooner = max(link_time + link_cost, rest) < max(link_time, cpu_time) + FUTURE_HITS * lead * cpu_cost
            if cpu_cost and not (sooner and (victims or spill or pinned[expert])):
                if pinned[expert]:
                    break
                only_pinned = True
                continue
            del on_cpu[expert]
            cpu_time = rest
            link_time += link_cost
            if victims:
                table.sources[expert] = self._replace(table, victims.pop(0), expert)
            elif spill:
                _copy(table.memory, table.span, homes[expert], spill - start)
                table.sources[expert] = spill - start
                spill += size
        table.sources[list(on_cpu)] = ON_CPU
        if not prefill:
            table.scores.mul_(SCORE_DECAY).add_(rows > 0)
            expected = max(link_time, cpu_time if on_cpu else 0.0)
            counts = [len(needed), len(missing), len(missing) * size, int(1000 * expected)]
            traffic.counts.add_(traffic.counts.new_tensor(counts))

    def move_experts(
        self, memory: ExpertMemory, spans: Tensor, sources: Tensor, targets: Tensor, pinned: Tensor
    ) -> None:
        for layer, expert in (sources != targets).nonzero().tolist():
            _copy(memory, spans[layer], int(sources[layer, expert]), int(targets[layer, expert]))

    def _replace(self, table: ExpertTable, victim: int, expert: int) -> int:
        """Gives the victim's row to the expert, and returns its offset."""
        offset = int(table.offsets[victim])
        _copy(table.memory, table.span, int(table.homes[expert]), offset)
        table.places[expert] = table.places[victim]
        table.offsets[expert] = offset
        table.places[victim] = -1
        table.offsets[victim] = table.homes[victim]
        return offset
