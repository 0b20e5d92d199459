"""How NVIDIA's and Intel's cards differ, for code outside this folder. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from laguna_core.platform import intel, nvml


@dataclass(frozen=True, kw_only=True)
class Vendor:
    name: str
    kind: str  # torch's type of device
    visible: str  # the variable that chooses among the cards
    monitor: str  # the command that lists them
    doctor: str  # the command that checks one
    install_torch: Callable[[], str]  # gives the command for its build of torch
    collectives: str  # the library that joins the ranks of --tp
    collectives_advice: str | None  # for ranks that cannot connect
    captures_collectives: bool  # in a graph
    has_profiler: bool
    runs_on_ray: bool
    caution: str | None  # what its user is told at every start


NVIDIA = Vendor(
    name="NVIDIA",
    kind="cuda",
    visible="CUDA_VISIBLE_DEVICES",
    monitor="nvidia-smi",
    doctor="laguna doctor",
    install_torch=nvml.reinstall_torch,
    collectives="NCCL",
    collectives_advice="Between cards, try NCCL_P2P_DISABLE=1.",
    captures_collectives=True,
    has_profiler=True,
    runs_on_ray=True,
    caution=None,
)
INTEL = Vendor(
    name="Intel",
    kind="xpu",
    visible="ZE_AFFINITY_MASK",
    monitor="xpu-smi discovery",
    doctor="laguna doctor --device xpu",
    install_torch=intel.install_torch,
    collectives="XCCL",
    collectives_advice=None,
    captures_collectives=False,
    has_profiler=False,
    runs_on_ray=False,
    caution="laguna has never been run on an Intel GPU. `laguna doctor --device xpu --self-test` tests yours.",
)
VENDORS = (NVIDIA, INTEL)
GPU_KINDS = tuple(vendor.kind for vendor in VENDORS)


def vendor_of(device: object) -> Vendor:
    """Of a torch device or a value of --device. One that names no card gives NVIDIA, which `auto` looks for."""
    return INTEL if str(device).partition(":")[0] == INTEL.kind else NVIDIA


def may_have_gpu(device: str) -> bool:
    """A quick guess for this value of --device, which needs no torch."""
    if device == "cpu":
        return False
    return vendor_of(device) is INTEL or nvml.driver() is not None
