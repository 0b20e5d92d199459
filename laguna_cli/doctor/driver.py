"""Asks nvidia-smi about the driver, the cards and who holds their memory. Needs no torch."""

import shutil
import subprocess

from laguna_cli.doctor.check import Check

_INSTALL = "Install the NVIDIA driver and reboot; in a container, pass the GPU in (docker run --gpus all)."


def check_driver() -> Check:
    """Passes exactly when the driver answers and lists a card."""
    if shutil.which("nvidia-smi") is None:
        fix = f"Without a GPU, laguna runs a small model on the CPU. If there is an NVIDIA card: {_INSTALL}"
        return Check("driver", "warn", "no NVIDIA driver (nvidia-smi is not on PATH)", fix)
    try:
        cards = _query("gpu=driver_version,name", 2)
    except RuntimeError as error:
        return Check("driver", "warn", f"nvidia-smi fails: {error}", _INSTALL)
    if not cards:
        return Check("driver", "warn", "nvidia-smi lists no card", _INSTALL)
    return Check("driver", "ok", f"{cards[0][0]}, with {', '.join(card[1] for card in cards)}")


def check_holders() -> Check:
    try:
        holders = _query("compute-apps=pid,used_memory,process_name", 3)
    except RuntimeError as error:
        return Check("gpu processes", "skip", f"nvidia-smi cannot list them: {error}")
    if not holders:
        return Check("gpu processes", "ok", "no compute process holds GPU memory")
    detail = "; ".join(f"{name} (pid {pid}) holds {memory}" for pid, memory, name in holders)
    return Check("gpu processes", "warn", detail, "The plan starts from free memory. Stop them to give it more.")


def _query(query: str, columns: int) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(str(error)) from None
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr).strip().partition("\n")[0] or f"exit status {done.returncode}")
    rows = [[cell.strip() for cell in line.split(",", columns - 1)] for line in done.stdout.splitlines()]
    return [row for row in rows if len(row) == columns]
