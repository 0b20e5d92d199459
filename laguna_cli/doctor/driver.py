"""Checks of the driver, and of who holds the cards' memory. They need no torch."""

from laguna_cli.doctor.check import Check
from laguna_cli.startup import format_size
from laguna_core.errors import MachineError
from laguna_core.platform import nvml

_INSTALL = "Install the NVIDIA driver and reboot; in a container, pass the GPU in (docker run --gpus all)."


def check_driver() -> Check:
    """Passes exactly when the driver answers and lists a card."""
    try:
        driver = nvml.driver()
    except MachineError as error:
        return Check("driver", "warn", str(error), _INSTALL)
    if driver is None or not driver.cards:
        fix = f"Without a GPU, laguna runs a small model on the CPU. If there is an NVIDIA card: {_INSTALL}"
        return Check("driver", "warn", "the NVIDIA driver lists no card" if driver else "no NVIDIA driver", fix)
    return Check("driver", "ok", f"{driver.version}, with {', '.join(driver.cards)}")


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
