"""From a setup to a running engine: the one place where a back end is chosen."""

from collections.abc import Callable
from itertools import count

import torch

from laguna_core import device as devices
from laguna_core.checkpoint.download import fetch_weights
from laguna_core.checkpoint.reader import open_drafter, open_model
from laguna_core.checkpoint.source import TensorSource
from laguna_core.checkpoint.synthetic import RandomSource
from laguna_core.engine import Engine
from laguna_core.errors import LagunaError, MachineError
from laguna_core.events import OnProgress, Progress, no_progress
from laguna_core.graphs import Graphs
from laguna_core.kv.store import Store
from laguna_core.memory import geometry_of
from laguna_core.model.levels import LEVELS, Scale
from laguna_core.model.weights import Builder
from laguna_core.runner import Runner
from laguna_core.setup import Setup, plan_only, prepare, prepare_synthetic
from laguna_core.speculate.dflash import DFlash
from laguna_core.warmup import warm_up
from laguna_kernels.ops import Ops
from laguna_kernels.reference import ReferenceOps

__all__ = ["Setup", "load", "plan_only", "prepare", "prepare_synthetic"]


def load(setup: Setup, on_progress: OnProgress = no_progress, ops: Ops | None = None) -> Engine:
    """Downloads what is missing, loads the weights and compiles the kernels. `ops` replaces the back end."""
    device = torch.device(setup.device)
    target, drafter = _sources(setup, device, on_progress)
    try:
        devices.activate(device, setup.settings.vram)
        if ops is not None or setup.backend == "torch":
            ops = ops or ReferenceOps(device, getattr(torch, setup.plan.dtype))
            return Engine(setup, _runner(setup, ops, target, drafter, None, on_progress))
        ops, precompile = _triton(device)
        runner = _runner(setup, ops, target, drafter, Graphs() if setup.settings.graphs else None, on_progress)
    except torch.OutOfMemoryError as error:
        raise MachineError(
            "The GPU ran out of memory while loading; another program may have taken some since the plan was made. "
            "Run `laguna doctor` to see who holds it, or plan for less with --vram."
        ) from error
    try:
        warm_up(runner, setup.plan, precompile, on_progress)
    except LagunaError:
        raise
    except Exception as error:  # Triton, ptxas and the C compiler each fail in their own way
        cause = str(error).strip().rpartition("\n")[2]
        raise MachineError(f"The GPU kernels could not be built: {cause}\nRun `laguna doctor` for the fix.") from error
    return Engine(setup, runner)


def _triton(device: torch.device) -> tuple[Ops, Callable[[Callable[[], object]], None]]:
    try:
        from laguna_kernels.triton_ops import TritonOps
        from laguna_kernels.triton_ops.tiles import Card
    except ImportError as error:
        raise MachineError(f"Triton cannot be imported ({error}). Install it with `pip install triton`.") from error
    ops = TritonOps(device, torch.bfloat16, Card(devices.capability(device)))
    return ops, ops.precompile


def _sources(setup: Setup, device: torch.device, on_progress: OnProgress) -> tuple[TensorSource, TensorSource | None]:
    if setup.location is None:
        return RandomSource(setup.shape, device), RandomSource(
            setup.drafter_shape, device
        ) if setup.drafter_shape else None
    target = open_model(fetch_weights(setup.location, on_progress), setup.shape)
    if target.shape.layers != setup.shape.layers:
        raise MachineError(
            f"The experts of {setup.name} are not stored as its config says, so the memory plan must be made again. "
            "The download is complete: run the same command once more."
        )
    if setup.drafter_location is None or setup.drafter_shape is None:
        return target, None
    return target, open_drafter(fetch_weights(setup.drafter_location, on_progress), setup.drafter_shape)


def _runner(
    setup: Setup,
    ops: Ops,
    target: TensorSource,
    drafter: TensorSource | None,
    graphs: Graphs | None,
    on_progress: OnProgress,
) -> Runner:
    plan, shape, drafter_shape, done = setup.plan, setup.shape, setup.drafter_shape, count()
    layers = len(shape.layers) + (len(drafter_shape.body.layers) if drafter_shape else 0)

    def on_layer() -> None:
        on_progress(Progress("load", setup.name, next(done), layers))

    on_layer()
    scale = Scale(LEVELS[plan.weights], ops.dtype.itemsize)
    builder = Builder(
        ops, scale.level, scale.target(shape) + (scale.drafter(drafter_shape) if drafter_shape else 0), on_layer
    )
    model = builder.target(target, shape)
    dflash = DFlash.build(builder, drafter, drafter_shape) if drafter and drafter_shape else None
    if ops.device.type == "cuda":
        torch.cuda.empty_cache()
    store = Store(ops, geometry_of(plan, shape, drafter_shape), plan.lanes, plan.frames, plan.archive_pages)
    return Runner(model, dflash, store, graphs)
