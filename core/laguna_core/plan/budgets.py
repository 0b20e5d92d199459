"""The bytes that a plan gives to each use. All are for one rank."""

from dataclasses import dataclass

_LABELS = {"cuda_context": "CUDA context", "kv": "KV"}


@dataclass(frozen=True)
class Budget:
    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def labelled(self) -> dict[str, int]:
        """For display."""
        return {_LABELS.get(name, name.replace("_", " ")): size for name, size in vars(self).items()}


@dataclass(frozen=True)
class DeviceBudget(Budget):
    """VRAM, or with `--device cpu` more RAM. Experts that share the arena are counted at the longest context."""

    weights: int = 0
    drafter: int = 0
    rings: int = 0
    pool: int = 0
    page_tables: int = 0
    sketch: int = 0
    workspace: int = 0
    collectives: int = 0
    graphs: int = 0
    cuda_context: int = 0
    margin: int = 0
    experts: int = 0


@dataclass(frozen=True)
class HostBudget(Budget):
    """RAM, pinned or not."""

    runtime: int = 0
    embedding: int = 0
    kv: int = 0  # all that is on the host: paged contexts, snapshots and swapped-out sequences
    experts: int = 0  # pinned and pageable rows
    expert_buffers: int = 0  # staging, and the CPU's mailbox
    page_cache: int = 0  # left to the system, which serves the mapped rows from it


@dataclass(frozen=True)
class PinnedBudget(Budget):
    """How much of each part of `HostBudget` may be pinned."""

    runtime: int = 0
    embedding: int = 0
    kv: int = 0  # never less than the paged contexts, which kernels read
    experts: int = 0
    expert_buffers: int = 0
