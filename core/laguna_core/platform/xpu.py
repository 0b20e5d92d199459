"""What torch does differently on an Intel GPU. Elsewhere `torch.xpu` stands in for `torch.cuda`, name for name."""

import torch

from laguna_core.errors import MachineError
from laguna_core.platform import intel

LEAST_TORCH = "2.13"  # the first that can pin memory without rounding it up to a power of two
_EXACT_PINNING = "pinned_max_cached_size_mb:2"


def build_problem() -> tuple[str, str] | None:
    """Why this torch will not do, and the fix. Neither ends in a full stop."""
    if getattr(torch.version, "xpu", None) is None:
        return "this build of torch has no XPU support", f"Run `{intel.install_torch()}`"
    if torch.__version__ < LEAST_TORCH:
        return f"Intel GPUs need torch {LEAST_TORCH} or newer", f"Run `{intel.install_torch()}`"
    return None


def memory_of(device: torch.device) -> tuple[int, int]:
    try:
        return torch.xpu.mem_get_info(device)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise MachineError(
            f"The free memory of {device} cannot be read ({cause}), and the plan needs it. Integrated GPUs do not "
            "report it. For a card, update Intel's driver. Otherwise use --device cpu."
        ) from error


def pin_exactly() -> None:
    """From now on, torch neither rounds up nor keeps for reuse a pinned block of more than 2 MiB.

    `pinned_max_round_threshold_mb` would keep them, and could then hand one out for a larger size of the same class.
    """
    settings = torch._C._accelerator_getAllocatorSettings()
    if not settings.endswith(_EXACT_PINNING):
        torch._C._accelerator_setAllocatorSettings(f"{settings},{_EXACT_PINNING}".lstrip(","))
