"""Finding the device, and measuring and limiting its memory."""

import re
from pathlib import Path

import psutil
import torch

from laguna_core.errors import MachineError, UsageError
from laguna_core.memory import CUDA_CONTEXT, GIB, MIB, Machine

LEAST_CAPABILITY = 80  # bf16 tensor cores
KERNEL_CODE = 160 * MIB  # the part of the CUDA context that is loaded after the free memory is read


def choose_device(name: str) -> tuple[torch.device, str | None]:
    """The device, and the reason when "auto" is the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name, re.ASCII):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N; got {name!r:.60}.")
    if name == "cpu":
        return torch.device("cpu"), None
    index = int(name.partition(":")[2] or 0)
    if not torch.cuda.is_available():
        problem = "this build of torch has no CUDA support" if torch.version.cuda is None else "no NVIDIA GPU was found"
    elif index >= (count := torch.cuda.device_count()):
        problem = f"the GPUs here are numbered 0 to {count - 1}"
    elif capability(device := torch.device("cuda", index)) < LEAST_CAPABILITY:
        problem = f"{torch.cuda.get_device_name(index)} is older than the RTX 30 series"
    else:
        return device, None
    if name == "auto":
        return torch.device("cpu"), problem
    raise MachineError(f"--device {name} cannot be used: {problem}. Run `laguna doctor`, or use --device cpu.")


def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def usable_vram(card: int) -> int:
    """What a card of this size leaves a program, after the driver and a desktop."""
    return card - min(GIB, card // 8)


def measure(device: torch.device, vram: int | None) -> Machine:
    if device.type != "cuda":
        return Machine(None, available_ram())
    free = torch.cuda.mem_get_info(device)[0] + CUDA_CONTEXT - KERNEL_CODE
    return Machine(free if vram is None else min(free, usable_vram(vram)), available_ram())


def available_ram() -> int:
    """The machine's, or the container's when that is less."""
    available = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        usage = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        return min(available, limit - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return available


def activate(device: torch.device, vram: int | None) -> None:
    """Makes a GPU the current one. With `vram`, torch refuses to allocate more than such a card would have."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        total = torch.cuda.mem_get_info(device)[1]
        share = 1.0 if vram is None else (usable_vram(vram) - CUDA_CONTEXT - 64 * MIB) / total
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
