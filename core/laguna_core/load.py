"""From a setup to a running engine."""

from laguna_core.assemble import Folders, assemble, claim_device
from laguna_core.checkpoint.download import fetch_weights
from laguna_core.engine import Engine
from laguna_core.events import OnProgress, no_progress
from laguna_core.parallel.leader import lead
from laguna_core.plan.setup import Setup, plan_only, prepare, prepare_synthetic
from laguna_core.platform.compiler import require_compiler
from laguna_kernels.ops import Ops

__all__ = ["Setup", "load", "plan_only", "prepare", "prepare_synthetic"]


def load(setup: Setup, on_progress: OnProgress = no_progress, ops: Ops | None = None) -> Engine:
    """Downloads what is missing, loads the weights and compiles the kernels. `ops` replaces the back end."""
    if setup.backend == "triton" and ops is None:
        require_compiler()
    target, drafter = (
        fetch_weights(each, on_progress) if each else None for each in (setup.location, setup.drafter_location)
    )
    if setup.plan.ranks > 1:
        return lead(setup, Folders(target, drafter), on_progress, ops)
    claim_device(setup, 0)
    return Engine(setup, assemble(setup, Folders(target, drafter), on_progress, ops))
