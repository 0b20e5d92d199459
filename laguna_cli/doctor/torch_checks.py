"""The checks that need torch: the install, the plan, the card, pinned memory and a Triton kernel."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from laguna_cli.doctor.check import Check
from laguna_cli.startup import format_size
from laguna_core.settings import Settings

REINSTALL = (
    "Reinstall torch: `pip install --force-reinstall torch`, or the build that pytorch.org names for your driver."
)
_PLAN_FIELDS = (
    *("fits", "weights", "dtype", "kv_bits", "kv_policy", "kv_pool_tokens", "max_context"),
    *("vram_bytes", "host_bytes", "parts", "host_parts", "problem"),
)
_PINNED_BYTES = 256 * 2**20


class TorchChecks:
    """Any of them may raise, or crash the process."""

    def __init__(self, settings: Settings, has_driver: bool) -> None:
        self._settings, self._has_driver = settings, has_driver
        self._card: Any = None  # a torch.device, once one has passed its check
        self.planned: dict[str, Any] | None = None

    def check_torch(self) -> Check:
        import torch

        detail = f"{torch.__version__}, built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'}"
        if [int(part) for part in re.findall(r"\d+", torch.__version__)[:2]] < [2, 11]:
            return Check("torch", "fail", f"{detail}; laguna needs 2.11 or newer", "Run `pip install --upgrade torch`.")
        if (torch.ones(4, 4) @ torch.ones(4)).tolist() != [4.0] * 4:
            return Check("torch", "fail", f"{detail}; it gives a wrong matrix product", REINSTALL)
        return Check("torch", "ok", detail)

    def check_plan(self) -> Check:
        from laguna_core.load import plan_only

        model, plan = plan_only(self._settings)
        self.planned = {"model": model} | {name: getattr(plan, name) for name in _PLAN_FIELDS}
        if plan.fits:
            return Check("plan", "ok", f"{model}: {plan.summary()}")
        return Check("plan", "fail", f"{model} does not fit", plan.problem)

    def check_gpu(self) -> Check:
        import torch

        asked = self._settings.device
        if asked == "cpu":
            return Check("gpu", "skip", "--device is cpu")
        if not torch.cuda.is_available():
            return self._no_gpu(torch.version.cuda)
        card = torch.device("cuda", 0 if asked == "auto" else torch.device(asked).index or 0)
        if card.index >= (count := torch.cuda.device_count()):
            return Check("gpu", "fail", f"there is no {card}", f"Give --device one of cuda:0 to cuda:{count - 1}.")
        torch.cuda.set_device(card)
        major, minor = torch.cuda.get_device_capability(card)
        free, total = torch.cuda.mem_get_info(card)
        detail = f"{card} is {torch.cuda.get_device_name(card)}, compute capability {major}.{minor}"
        detail += f", {format_size(free)} free of {format_size(total)}"
        if major < 8:
            fix = "The kernels need bfloat16, so capability 8.0 (RTX 30 series) or newer. Otherwise use --device cpu."
            return Check("gpu", "fail", detail, fix)
        torch.ones(8, device=card).sum().item()  # raises if this torch has no code for the card
        self._card = card
        return Check("gpu", "ok", detail)

    def _no_gpu(self, cuda: str | None) -> Check:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        needed = self._settings.device != "auto"
        if not self._has_driver:
            fix = "See the driver check, or use --device cpu."
            return Check("gpu", "fail" if needed else "warn", "torch sees no CUDA device, so it uses the CPU", fix)
        if cuda is None:
            return Check("gpu", "fail", "there is a card, but this torch was built without CUDA", REINSTALL)
        if hidden is not None:
            detail = f"torch sees no card with CUDA_VISIBLE_DEVICES={hidden!r}"
            return Check("gpu", "fail" if needed else "warn", detail, "Unset CUDA_VISIBLE_DEVICES.")
        fix = f"Update the NVIDIA driver to one that supports CUDA {cuda}, or install a torch built for an older CUDA."
        return Check("gpu", "fail", "there is a card, but torch cannot start CUDA on it", fix)

    def check_pinning(self) -> Check:
        import torch

        if self._card is None:
            return Check("pinned memory", "skip", "no usable GPU")
        torch.zeros(_PINNED_BYTES, dtype=torch.uint8, pin_memory=True)[:1024].to(self._card).cpu()
        return Check("pinned memory", "ok", f"pinned {format_size(_PINNED_BYTES)} and copied from it")

    def check_triton(self) -> Check:
        import torch

        if self._card is None:
            return Check("triton", "skip", "no usable GPU; the CPU path does not use it")
        home = Path(os.environ.get("TRITON_HOME") or Path.home())
        cache = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
        cache.mkdir(parents=True, exist_ok=True)
        # An empty cache inside the real one: an earlier build cannot hide a compiler that has since broken.
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as empty:
            os.environ["TRITON_CACHE_DIR"] = empty
            os.environ.pop("TRITON_INTERPRET", None)
            import triton

            from laguna_cli.doctor.kernel import multiplies_correctly

            if not multiplies_correctly(self._card, torch.bfloat16):
                return Check("triton", "fail", f"{triton.__version__} ran a kernel with a wrong result", REINSTALL)
        return Check("triton", "ok", f"{triton.__version__} compiled and ran a bfloat16 matrix product")
