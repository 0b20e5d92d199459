"""The checks that need torch: the install, the plan, the tensors, the card, a Triton kernel and the speed."""

import os
import re
import tempfile
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from laguna_cli.doctor import files
from laguna_cli.doctor.check import Check
from laguna_cli.startup import format_size
from laguna_core.checkpoint.download import fetch_metadata, is_cached, locate
from laguna_core.errors import MachineError
from laguna_core.platform import intel
from laguna_core.platform.compiler import intel_triton_problem, triton_cache
from laguna_core.platform.nvml import reinstall_torch, why_unusable
from laguna_core.settings import Settings

if TYPE_CHECKING:
    from laguna_core.plan.plan import Plan

REINSTALL = f"Reinstall torch: `{reinstall_torch()}`."
REINSTALL_XPU = f"Reinstall torch: `{intel.install_torch()}`."
_PLAN_FIELDS = (
    *("fits", "weights", "dtype", "kv_bits", "prefill_bits", "kv_policy", "kv_pool_tokens", "max_context"),
    *("vram_bytes", "host_bytes", "pinned_bytes", "disk_bytes", "cpu_threads", "dflash", "problem", "ranks"),
)
_PINNED_BYTES = 256 * 2**20


def _parts(plan: "Plan") -> dict[str, dict[str, int]]:
    if plan.on_gpu:
        return {"parts": plan.device.labelled(), "host_parts": plan.host.labelled()}
    on_cpu = {name: size for name, size in plan.device.labelled().items() if size}
    return {"parts": {}, "host_parts": plan.host.labelled() | on_cpu}


class TorchChecks:
    """Any of them may raise, or crash the process."""

    def __init__(self, settings: Settings, has_driver: bool) -> None:
        self._settings, self._has_driver = settings, has_driver
        self._xpu = intel.is_asked(settings.device)
        self._reinstall = REINSTALL_XPU if self._xpu else REINSTALL
        self._card: Any = None  # a torch.device, once one has passed its check
        self._model = settings.model
        self._plan: Plan | None = None
        self.planned: dict[str, Any] | None = None
        self.speed: dict[str, Any] | None = None

    def check_torch(self) -> Check:
        import torch

        from laguna_core.platform.device import built_for

        detail = f"{torch.__version__}, built for {built_for()}"
        if [int(part) for part in re.findall(r"\d+", torch.__version__)[:2]] < [2, 11]:
            return Check("torch", "fail", f"{detail}; laguna needs 2.11 or newer", self._reinstall)
        if (torch.ones(4, 4) @ torch.ones(4)).tolist() != [4.0] * 4:
            return Check("torch", "fail", f"{detail}; it gives a wrong matrix product", self._reinstall)
        return Check("torch", "ok", detail)

    def check_plan(self) -> Check:
        from laguna_core.load import plan_only

        model, plan = plan_only(self._settings)
        self._model, self._plan = model, plan
        self.planned = {"model": model} | {name: getattr(plan, name) for name in _PLAN_FIELDS}
        self.planned |= _parts(plan)
        ends = {"experts_on_gpu": 0, "experts_on_gpu_at_longest": plan.pages}
        self.planned |= {name: plan.experts_on_gpu(pages) for name, pages in ends.items()}
        if plan.fits:
            return Check("plan", "ok", f"{model}: {plan.summary()}")
        return Check("plan", "fail", f"{model} does not fit", plan.problem)

    def check_models(self) -> Check:
        from laguna_cli.doctor.fit import check_fit

        return check_fit(self._settings)

    def check_tensors(self) -> Check:
        """Opens the model as loading does, which reads no weights."""
        from laguna_core.checkpoint.local import open_target
        from laguna_core.checkpoint.reader import open_drafter
        from laguna_core.plan.prepare import shapes_of

        if self._plan is None or not is_cached(target := locate(self._model)):
            return Check(files.NAME, "skip", "the model is not on this machine")
        shape, drafter_shape = shapes_of(self._model, self._settings)
        open_target(files.local_folder(target) or fetch_metadata(target), shape)
        if drafter_shape and (drafter := files.drafter_location(self._model, self._settings.drafter)):
            if not is_cached(drafter):
                return Check(files.NAME, "skip", "the drafter is not on this machine")
            open_drafter(fetch_metadata(drafter), drafter_shape)
        return Check(files.NAME, "ok", f"{self._model} is on this machine, and its headers list every tensor")

    def check_gpu(self) -> Check:
        import torch

        from laguna_core.platform import device as devices

        asked = self._settings.device
        if asked == "cpu":
            return Check("gpu", "skip", "--device is cpu")
        kind = "xpu" if self._xpu else "cuda"
        if not (count := devices.card_count(kind)):
            return self._no_xpu() if self._xpu else self._no_gpu(devices.toolkit_version())
        card = torch.device(kind, 0 if asked == "auto" else torch.device(asked).index or 0)
        if card.index >= count:
            return Check("gpu", "fail", f"there is no {card}", f"Give --device one of {kind}:0 to {kind}:{count - 1}.")
        capability = None if self._xpu else devices.capability(card)
        free, total = devices.memory_of(card)
        detail = f"{card} is {devices.device_name(card)}"
        detail += "" if capability is None else f", compute capability {capability / 10:.1f}"
        detail += f", {format_size(free)} free of {format_size(total)}"
        if capability is not None and capability < 80:
            fix = "The kernels need bfloat16, so capability 8.0 (RTX 30 series) or newer. Otherwise use --device cpu."
            return Check("gpu", "fail", detail, fix)
        devices.activate(card, None)
        torch.ones(8, device=card).sum().item()  # raises if this torch has no code for the card
        self._card = card
        return self._other_cards(detail, count)

    def _other_cards(self, detail: str, count: int) -> Check:
        from laguna_core.platform import device as devices
        from laguna_core.platform.group import check_available

        ranks, kind = self._settings.tp, self._card.type
        if ranks == 1 or self._settings.shares_card:
            return Check("gpu", "ok", detail + f"; --tp can use the {count} cards here" * (count > 1))
        try:
            devices.check_cards(ranks, kind)
            check_available(True, kind)
            others = enumerate(devices.free_on(range(1, ranks), kind), 1)
        except MachineError as error:  # with --vram the plan is for cards that need not be here
            return Check("gpu", "warn" if self._settings.vram else "fail", detail, str(error))
        return Check(
            "gpu", "ok", detail + "".join(f"; card {index}: {format_size(free)} free" for index, free in others)
        )

    def _no_xpu(self) -> Check:
        from laguna_core.platform.device import why_no_card

        cause, fix = why_no_card("xpu")
        return Check("gpu", "fail", cause, f"{fix}.")

    def _no_gpu(self, cuda: str | None) -> Check:
        needed = self._settings.device != "auto"
        if not self._has_driver:
            detail = "torch sees no CUDA device, so it uses the CPU"
            return Check("gpu", "fail" if needed else "warn", detail, "See the driver check, or use --device cpu.")
        cause, fix = why_unusable(cuda)
        chosen = cause.startswith("CUDA_VISIBLE_DEVICES") and not needed
        return Check("gpu", "warn" if chosen else "fail", cause, f"{fix or 'Use --device cpu'}.")

    def check_pinning(self) -> Check:
        from laguna_core.platform.pinned import registered_bytes

        if self._card is None:
            return Check("pinned memory", "skip", "no usable GPU")
        registered_bytes(_PINNED_BYTES, self._card)[:1024].to(self._card).cpu()
        return Check("pinned memory", "ok", f"pinned {format_size(_PINNED_BYTES)} and copied from it")

    def check_triton(self) -> Check:
        import torch

        if self._card is None:
            return Check("triton", "skip", "no usable GPU; the CPU path does not use it")
        if self._xpu and (problem := intel_triton_problem()):
            return Check("triton", "fail", *problem)
        (cache := triton_cache()).mkdir(parents=True, exist_ok=True)
        # An empty cache inside the real one: an earlier build cannot hide a compiler that has since broken.
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as empty:
            os.environ["TRITON_CACHE_DIR"] = empty
            os.environ.pop("TRITON_INTERPRET", None)
            import triton

            from laguna_cli.doctor.kernel import multiplies_correctly, reads_pinned_memory

            if not multiplies_correctly(self._card, torch.bfloat16):
                return Check(
                    "triton", "fail", f"{triton.__version__} ran a kernel with a wrong result", self._reinstall
                )
            if self._xpu and not reads_pinned_memory(self._card):
                detail = f"{triton.__version__} ran a kernel that cannot read pinned host memory"
                return Check("triton", "fail", detail, f"Update Intel's driver. {self._reinstall}")
        return Check("triton", "ok", f"{triton.__version__} compiled and ran a bfloat16 matrix product")

    def check_bandwidth(self) -> Check:
        from laguna_cli.doctor.bandwidth import memory_bandwidth
        from laguna_core.platform.device import link_bandwidth

        if self._card is None:
            return Check("bandwidth", "skip", "no usable GPU")
        (to_card, to_host), memory = link_bandwidth(self._card), memory_bandwidth(self._card)
        self.speed = {
            "memory_bytes_s": memory,
            "to_card_bytes_s": to_card,
            "to_host_bytes_s": to_host,
            "estimate": None,
        }
        link = f"PCIe {to_card / 1e9:.1f} GB/s to the card and {to_host / 1e9:.1f} GB/s back"
        if memory is None:
            fix = "Stop the programs that hold the card's memory."
            return Check("bandwidth", "warn", f"too little memory is free to measure it; {link}", fix)
        return Check("bandwidth", "ok", f"measured: memory {memory / 1e9:,.0f} GB/s; {link}")

    def check_speed(self) -> Check:
        from laguna_core.plan.estimate import estimate_speed
        from laguna_core.plan.prepare import shapes_of

        if self.speed is None or self.speed["memory_bytes_s"] is None:
            return Check("speed estimate", "skip", "it needs a GPU's measured memory bandwidth")
        if self._plan is None or not self._plan.fits or self._plan.dtype != "bfloat16":
            return Check("speed estimate", "skip", "it needs a bfloat16 plan that fits")
        if self._plan.ranks > 1:
            return Check("speed estimate", "skip", "there is none for --tp, whose speed has not been measured")
        estimate = estimate_speed(
            *shapes_of(self._model, self._settings),
            self._plan,
            self.speed["memory_bytes_s"],
            link_bytes_per_second=self.speed["to_card_bytes_s"],
        )
        self.speed["estimate"] = asdict(estimate)
        detail = f"about {estimate.plain_tok_s:,.0f} tok/s in plain decode"
        if estimate.speculative_tok_s is not None:
            detail += f" and {estimate.speculative_tok_s:,.0f} with DFlash at its published acceptance"
        if estimate.miss_rate:
            detail += f", if {estimate.miss_rate:.0%} of the experts that it needs must cross PCIe"
        detail += f", at {estimate.context:,} tokens of context. Estimated from this card's bandwidth, not measured"
        return Check("speed estimate", "ok", f"{detail}: `laguna bench` measures it")
