"""Checks of the driver, and of who holds the cards' memory. They need no torch."""

from laguna_cli.doctor.check import Check
from laguna_cli.startup import format_size
from laguna_core.errors import MachineError
from laguna_core.platform import intel, nvml
from laguna_core.platform.host import is_wsl
from laguna_core.platform.vendor import INTEL, Vendor

_INSTALL = "Install the NVIDIA driver and reboot; in a container, pass the GPU in (docker run --gpus all)."
_INSTALL_FOR_WSL = "Install the NVIDIA driver in Windows, and none inside WSL2. Then run `wsl --shutdown`."


def _install() -> str:
    return _INSTALL_FOR_WSL if is_wsl() else _INSTALL


def check_drivers(vendor: Vendor) -> list[Check]:
    """NVIDIA's, and then Intel's if there is such a card or one was asked for."""
    wants_intel = vendor is INTEL
    nvidia = Check("driver", "skip", "--device xpu needs no NVIDIA driver") if wants_intel else check_driver()
    return [nvidia, *filter(None, [check_intel(wants_intel)])]


def check_driver() -> Check:
    """Passes exactly when the driver answers and lists a card."""
    try:
        driver = nvml.driver()
    except MachineError as error:
        return Check("driver", "warn", str(error), _install())
    if driver is None or not driver.cards:
        fix = f"Without a GPU, laguna runs a small model on the CPU. If there is an NVIDIA card: {_install()}"
        return Check("driver", "warn", "the NVIDIA driver lists no card" if driver else "no NVIDIA driver", fix)
    return Check("driver", "ok", f"{driver.version}, with {', '.join(driver.cards)}")


def check_intel(asked: bool) -> Check | None:
    """None when there is no Intel card and none was asked for."""
    if not (cards := intel.cards()):
        return Check("intel gpu", "skip", "no Intel card is on the PCI bus; WSL never shows one") if asked else None
    detail = "; ".join(f"{card.device_id} at {card.address}, driver {card.driver or 'none'}" for card in cards)
    if not asked:
        fix = "It is used only with --device xpu. `laguna doctor --device xpu` checks it, and says what to install."
        return Check("intel gpu", "warn", detail, fix)
    if not any(card.driver in ("xe", "i915") for card in cards):
        return Check("intel gpu", "fail", detail, "Install a Linux kernel whose xe driver knows this card, and reboot.")
    return Check("intel gpu", "ok", detail)


def check_holders() -> Check:
    try:
        holders = nvml.holders()
    except MachineError as error:
        return Check("gpu processes", "skip", str(error))
    if not holders:
        return Check("gpu processes", "ok", "no compute process holds GPU memory")
    detail = "; ".join(
        f"{name} (pid {pid}) holds {format_size(size) if size else 'some'}" for pid, name, size in holders
    )
    return Check("gpu processes", "warn", detail, "The plan starts from free memory. Stop them to give it more.")
