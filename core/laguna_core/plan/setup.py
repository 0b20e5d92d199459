"""From settings to a model, a device and a memory plan, before any weights are fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from laguna_core.checkpoint.config import read_drafter
from laguna_core.checkpoint.download import (
    Location,
    fetch_build,
    fetch_metadata,
    identity,
    is_cached,
    locate,
    locate_drafter,
    missing_build,
)
from laguna_core.checkpoint.gguf_files import is_gguf
from laguna_core.checkpoint.local import open_target, read_codec, read_shape
from laguna_core.checkpoint.pins import PINS
from laguna_core.checkpoint.shapes import DrafterShape, ModelShape
from laguna_core.errors import ContextError, MachineError, UsageError
from laguna_core.events import OnProgress, no_progress
from laguna_core.kv.paging.policy import SCORED_VERSION
from laguna_core.plan.levels import LEVELS, check_packable, rounded_share
from laguna_core.plan.memory import Machine, Plan, plan_memory
from laguna_core.plan.split import check_size
from laguna_core.platform.device import (
    activate,
    available_ram,
    check_cards,
    choose_device,
    device_name,
    measure,
    shares_card,
    usable_ram,
    usable_vram,
)
from laguna_core.settings import Settings
from laguna_core.text.codec import Codec
from laguna_core.text.synthetic import synthetic_codec
from laguna_kernels.ops import KERNELS_VERSION


@dataclass(frozen=True)
class Setup:
    """Everything that is decided before loading. A synthetic model has no locations."""

    settings: Settings
    name: str
    identity: str  # the model and its exact revision
    codec: Codec
    plan: Plan
    device: str
    drafter: str  # dflash, ngram or none
    notes: tuple[str, ...]  # choices that the user must be told of
    shape: ModelShape
    drafter_shape: DrafterShape | None
    location: Location | None = None
    drafter_location: Location | None = None
    drafter_identity: str = ""
    card: str | None = None  # the GPU's name: kinds of card round differently

    @property
    def backend(self) -> str:
        return "triton" if self.device != "cpu" and self.plan.dtype == "bfloat16" else "torch"

    @property
    def has_card_each(self) -> bool:
        """Every rank has a GPU to itself."""
        return self.device != "cpu" and not shares_card(self.settings.device, self.plan.ranks)

    @property
    def has_graphs(self) -> bool:
        """Of the collectives, only NCCL's can be captured."""
        over_xccl = self.plan.ranks > 1 and torch.device(self.device).type == "xpu"
        return self.settings.graphs and self.has_card_each and not over_xccl

    def device_of(self, rank: int) -> torch.device:
        device = torch.device(self.device)
        return torch.device(device.type, rank) if rank and self.has_card_each else device

    def claim_device(self, rank: int) -> None:
        activate(self.device_of(rank), self.settings.vram, 1 if self.has_card_each else self.plan.ranks)

    @property
    def fingerprint(self) -> dict[str, str | int]:
        """All that can change a request's tokens, apart from the request."""
        plan = self.plan
        values: dict[str, str | int] = {
            "model": self.identity,
            "backend": self.backend,
            "dtype": plan.dtype,
            "weights": plan.weights,
            "kv_bits": plan.kv_bits,
            "max_context": plan.max_context,
            "kv_pool": plan.kv_pool_tokens,
        }
        if self.card is not None:
            values["card"] = self.card
        if self.backend == "triton":
            values["kernels"] = KERNELS_VERSION
        if plan.prefill_bits == 8:
            values["prefill_bits"] = 8
        if plan.ranks > 1:
            values["tp"] = plan.ranks
        if plan.kv_pool_tokens < plan.max_context:
            values |= {"kv_policy": plan.kv_policy, "prefill_chunk": plan.chunk, "lookahead": self.drafter_identity}
            values |= {"page_selection": SCORED_VERSION} if plan.kv_policy == "scored" else {}
        return values

    def check_prompt(self, token_ids: Sequence[int]) -> None:
        vocab, limit = self.shape.vocab, self.plan.max_context
        if not token_ids:
            raise UsageError("The prompt is empty. Give it at least one token.")
        if min(token_ids) < 0 or max(token_ids) >= vocab:
            bad = next(token for token in token_ids if not 0 <= token < vocab)
            raise UsageError(f"Token id {bad} is not in this model's vocabulary. Use ids from 0 to {vocab - 1}.")
        if len(token_ids) >= limit:
            longer = len(token_ids) < self.shape.max_positions
            fix = f", or raise --max-context (the model allows {self.shape.max_positions:,})" if longer else ""
            raise ContextError(len(token_ids), limit, f"Shorten it to leave room for a reply{fix}.")


def prepare(settings: Settings, on_progress: OnProgress = no_progress) -> Setup:
    """Fetches only the model's small files, and refuses a model that cannot fit before even that, if it is pinned.

    A GGUF model has no small files, and is fetched whole.
    """
    device, why_cpu = choose_device(settings.device)
    if build := missing_build(settings.model):
        fetch_build(build, on_progress)
    machine = _measure(device, settings)
    name, notes = _choose_model(settings, machine, why_cpu)
    if name in PINS:
        _fitting(name, _plan(machine, *shapes_of(name, settings), settings))
    location, drafter_location = locate(name), _locate_drafter(name, settings)
    folder = fetch_metadata(location)
    shape = read_shape(folder)
    if is_cached(location):
        shape = open_target(folder, shape).shape  # the headers have the last word on the experts' widths
    drafter_shape, drafter_identity = None, ""
    if drafter_location is not None:
        drafter_folder = fetch_metadata(drafter_location)
        drafter_shape, drafter_identity = (
            read_drafter(drafter_folder, shape),
            identity(drafter_location, drafter_folder),
        )
    plan = _fitting(name, _plan(machine, shape, drafter_shape, settings))
    return Setup(
        settings, location.label, identity(location, folder), read_codec(folder), plan, str(device),
        _drafter_kind(settings, drafter_shape), (*notes, *_plan_notes(settings, device, shape, plan)),
        shape, drafter_shape, location, drafter_location, drafter_identity,
        None if device.type == "cpu" else device_name(device),
    )  # fmt: skip


def prepare_synthetic(settings: Settings) -> Setup:
    """The model's true shapes, to be filled with random weights on the device. "auto" is xs on a GPU."""
    device, why_cpu = choose_device(settings.device)
    machine = _measure(device, settings)
    name, notes = _choose_model(settings, machine, why_cpu)
    shape, drafter_shape = shapes_of(name, settings)
    plan, name = _fitting(name, _plan(machine, shape, drafter_shape, settings)), f"{name} (random weights)"
    return Setup(
        settings, name, name, synthetic_codec(shape.vocab), plan, str(device), _drafter_kind(settings, drafter_shape),
        (*notes, *_plan_notes(settings, device, shape, plan)), shape, drafter_shape,
    )  # fmt: skip


def plan_only(settings: Settings) -> tuple[str, Plan]:
    """The model's name and its plan, which may not fit. `vram` and `ram` describe a machine, present or not."""
    if settings.vram is not None and settings.device != "cpu":
        machine, why_cpu = _shared_out(Machine(usable_vram(settings.vram), available_ram()), settings), None
    else:
        device, why_cpu = choose_device(settings.device)
        machine = _measure(device, settings)
    if settings.ram is not None:
        machine = replace(machine, host=usable_ram(settings.ram))
    name, _ = _choose_model(settings, machine, why_cpu)
    return name, _plan(machine, *shapes_of(name, settings), settings)


def _measure(device: torch.device, settings: Settings) -> Machine:
    """All ranks follow one plan."""
    if device.type == "cpu" or settings.tp == 1 or shares_card(settings.device, settings.tp):
        return _shared_out(measure(device, settings.vram), settings)
    check_cards(settings.tp, device.type)
    return measure(device, settings.vram, settings.tp)


def _shared_out(machine: Machine, settings: Settings) -> Machine:
    if settings.ram is not None:
        machine = replace(machine, host=min(machine.host, usable_ram(settings.ram)))
    if machine.vram is None or not shares_card(settings.device, settings.tp):
        return machine
    return Machine(machine.vram // settings.tp, machine.host)


def _choose_model(settings: Settings, machine: Machine, why_cpu: str | None) -> tuple[str, list[str]]:
    if settings.model != "auto":
        return settings.model, [f"Running on the CPU: {why_cpu}."] if why_cpu else []
    if machine.vram is None:
        reason = f"Laguna XS needs a GPU, and {why_cpu or '--device cpu was given'}."
    elif (plan := _plan(machine, *shapes_of("xs", settings), settings)).fits:
        return "xs", []
    else:
        reason = f"Laguna XS does not fit. {plan.problem}"
    return "smol", [f"Using smol (SmolLM2-360M), a small stand-in. {reason}"]


def _locate_drafter(name: str, settings: Settings) -> Location | None:
    if settings.drafter in ("ngram", "none"):
        return None
    if settings.drafter == "auto":
        return locate_drafter(drafter_pin(name))
    if not (folder := Path(settings.drafter).expanduser()).is_dir():
        raise UsageError(f"There is no drafter {settings.drafter!r:.200}. Give auto, ngram, none or a folder.")
    return Location(settings.drafter, None, folder.resolve())


def drafter_pin(name: str) -> str:
    """Whose drafter `auto` means. XS's GGUF builds are made from its BF16 release."""

    def sizes(shape: ModelShape) -> object:
        return (
            shape.vocab,
            shape.hidden,
            [(layer.heads, layer.experts and layer.experts.count) for layer in shape.layers],
        )

    model = locate(name).folder
    return "xs-bf16" if model and is_gguf(model) and sizes(read_shape(model)) == sizes(PINS["xs-bf16"].shape) else name


def shapes_of(name: str, settings: Settings) -> tuple[ModelShape, DrafterShape | None]:
    """Needs no network for a pinned model."""
    shape = PINS[name].shape if name in PINS else read_shape(fetch_metadata(locate(name)))
    if (drafter := _locate_drafter(name, settings)) is None:
        return shape, None
    return shape, read_drafter(drafter.folder, shape) if drafter.folder else PINS[drafter_pin(name)].drafter_shape


def _drafter_kind(settings: Settings, drafter: DrafterShape | None) -> str:
    if settings.drafter == "none" and settings.draft_tokens:
        raise UsageError("--draft-tokens needs a drafter. Drop it, or drop --drafter none.")
    return "dflash" if drafter else "none" if settings.drafter == "none" else "ngram"


def _plan(machine: Machine, shape: ModelShape, drafter: DrafterShape | None, settings: Settings) -> Plan:
    if (settings.max_context or 0) > shape.max_positions:
        raise UsageError(
            f"--max-context is {settings.max_context:,}, and this model's limit is {shape.max_positions:,}. Lower it."
        )
    if all(layer.window for layer in shape.layers):
        raise UsageError("This model has no full-attention layer. If it is a drafter, give it as --drafter.")
    check_size(shape, drafter, settings.tp)
    if machine.vram is not None and settings.dtype != "float32":
        check_packable(shape, drafter)
    plan = plan_memory(machine, shape, drafter, settings)
    if plan.fits and plan.prefill_bits == 8 and not rounded_share(shape, LEVELS[plan.weights]):
        fix = "Add --weights balanced, or drop it" if rounded_share(shape, LEVELS["balanced"]) else "Drop it"
        raise UsageError(
            f"--prefill-bits 8 needs INT4, INT8 or Q8_0 weights, and these have none that it can use. {fix}."
        )
    return plan


def _fitting(name: str, plan: Plan) -> Plan:
    if not plan.fits:
        raise MachineError(f"{name} does not fit. {plan.problem}")
    return plan


def _plan_notes(settings: Settings, device: torch.device, shape: ModelShape, plan: Plan) -> list[str]:
    notes = []
    if settings.max_context is None and plan.max_context < shape.max_positions:
        notes.append(
            f"Memory limits the context to {plan.max_context:,} of the model's {shape.max_positions:,} tokens."
        )
    if plan.prefill_bits == 8:
        share = rounded_share(shape, LEVELS[plan.weights])
        notes.append(
            f"Prompts are read with 8-bit activations in {share:.0%} of the weight products, which is approximate."
        )
    if device.type != "cpu" and plan.dtype != "bfloat16":
        notes.append("float32 runs on the plain torch back end, which is far slower than the bfloat16 kernels.")
    if device.type == "cpu" and settings.vram is not None:
        notes.append("--vram has no effect on the CPU.")
    if device.type == "xpu":
        notes.append("laguna has never been run on an Intel GPU. `laguna doctor --device xpu --self-test` tests yours.")
    if shares_card(settings.device, settings.tp):
        each = "Give --device xpu" if device.type == "xpu" else "Leave out --device"
        notes.append(
            f"All {settings.tp} ranks share {device}, so their sums go through the host and graphs are off. "
            f"That is far slower than --tp 1. {each} to give each rank a card."
        )
    elif device.type == "xpu" and settings.tp > 1 and settings.graphs:
        notes.append("With --tp on Intel GPUs graphs are off, because torch cannot reliably capture XCCL in one.")
    return notes
