"""Saves a chat's context to a KV file and restores it, so that the chat goes on with no prefill."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from laguna_core.errors import MachineError, UsageError
from laguna_core.events import Restored
from laguna_core.kv.context import Context
from laguna_core.kv.file import KVFile, write_file
from laguna_core.plan.setup import Setup
from laguna_core.platform.device import current

if TYPE_CHECKING:
    from laguna_core.engine.engine import Engine


def save_context(engine: Engine, context: Context, path: Path, ids: Sequence[int] = ()) -> int:
    """Gives the number of tokens saved. `ids` are kept for the caller. Raises OSError."""
    _check_idle(engine)
    if context.slot is None or not context.length:
        raise UsageError("This context holds no KV state. Run a request in it first.")
    with current(engine.runner.ops.device):
        _settle(engine)
        state = {"basis": _basis(engine.setup), "paging": _paging(engine.setup)}
        write_file(path, engine.runner.storage, context, state, ids)
    return context.length


def restore_context(engine: Engine, context: Context, path: Path) -> Restored:
    """Replaces what `context` holds. Raises UsageError for a stale or damaged file, of which nothing is then kept."""
    _check_idle(engine)
    try:
        with path.open("rb") as source, current(engine.runner.ops.device):
            file = KVFile(source)
            note = _compare(engine.setup, file.state, len(file.tokens))
            engine.close_context(context)
            try:
                engine.scheduler.queues.adopt(context, len(file.tokens))
                file.fill(context, engine.scheduler.kv, engine.runner.storage, lambda: _settle(engine))
            except BaseException:
                engine.close_context(context)
                raise
    except (OSError, MachineError) as error:
        raise UsageError(f"The saved KV state cannot be loaded: {str(error).rstrip('.')}.") from None
    except (ValueError, KeyError) as error:
        raise UsageError(f"The saved KV state is damaged: {error}.") from None
    return Restored(len(file.tokens), tuple(file.ids), note)


def _settle(engine: Engine) -> None:
    engine.flush()
    engine.runner.wait()


def _check_idle(engine: Engine) -> None:
    if engine.setup.plan.ranks > 1:
        raise UsageError("A KV state cannot be saved or restored under --tp, where each rank holds its own heads.")
    if engine.busy:
        raise UsageError("A KV state can be saved or restored only while no request runs. Wait for them to finish.")


def _basis(setup: Setup) -> dict[str, str | int]:
    """What the stored bytes depend on."""
    plan = setup.plan
    return {
        "the model": setup.identity,
        "the DFlash drafter": setup.drafter_identity or "none",
        "the back end": setup.backend,
        "--dtype": plan.dtype,
        "--weights": plan.weights,
        "--kv-bits": plan.kv_bits,
        "--prefill-bits": plan.prefill_bits,
    }


def _paging(setup: Setup) -> dict[str, Any]:
    return {"pool": setup.plan.kv_pool_tokens, "policy": setup.plan.kv_policy}


def _compare(setup: Setup, state: dict[str, Any], length: int) -> str | None:
    """Refuses a state that does not suit this engine, and gives a note for one that suits it only nearly."""
    then, now = state["paging"], _paging(setup)
    basis = {"--prefill-bits": 16} | state["basis"]  # the first release had no other
    pairs = {name: (basis[name], value) for name, value in _basis(setup).items()}
    if length > then["pool"] and then["policy"] != "exact":  # it has that policy's approximation in it
        pairs["--kv-policy"] = then["policy"], now["policy"]
    if changes := [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]:
        raise UsageError(f"The saved KV state is stale: {'; '.join(changes)}.")
    if length >= setup.plan.max_context:
        raise UsageError(f"The saved KV state has {length:,} tokens, and --max-context is {setup.plan.max_context:,}.")
    if then["pool"] == now["pool"] or length <= min(then["pool"], now["pool"]):
        return None
    return (
        f"The KV pool was {then['pool']:,} tokens and is now {now['pool']:,}, so replies may differ from those of an "
        f"unbroken chat. --kv-pool {then['pool']} keeps them the same."
    )
