"""Runs the checks that need torch in a child process, because a broken install can crash or hang it.

The child appends one JSON line to a file when a check starts and one when it ends, so that the parent can blame the
right check whatever becomes of it.
"""

import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from laguna_cli.doctor.check import Check, Findings, explain
from laguna_cli.doctor.torch_checks import TorchChecks, reinstall
from laguna_core.errors import DeviceError
from laguna_core.platform.vendor import vendor_of
from laguna_core.settings import Settings

_TIMEOUT_SECONDS = 300
# What to do when a check crashes, in the order they run. The plan comes before anything is allocated on the card.
_FIXES = {
    "torch": "{reinstall}",
    "plan": "Correct the model and memory flags; `laguna doctor --help` lists them.",
    "what fits": "See the plan check.",
    "model files": "Check that config.json belongs to these weights, or fetch the model again.",
    "gpu": "Check that `{monitor}` works, and reboot if the driver was just updated. {reinstall}",
    "pinned memory": "Close other programs that use the GPU, and free some RAM.",
    "triton": "See the compiler check, and make Triton's cache (TRITON_CACHE_DIR) writable. {reinstall}",
    "bandwidth": "Stop other programs that use the card, and check that `{monitor}` works.",
    "experts": "See the compiler check. --cpu-threads 0 leaves the CPU out.",
    "speed estimate": "Report it as a bug, with this output.",
}


def _fix(name: str, settings: Settings) -> str:
    vendor = vendor_of(settings.device)
    return _FIXES[name].format(monitor=vendor.monitor, reinstall=reinstall(vendor))


def probe(settings: Settings, has_driver: bool) -> Findings:
    """Run the child, and account for every check."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        ending = _run_child(json.dumps([dataclasses.asdict(settings), has_driver, str(log)]))
        records = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    done = {record["check"]["name"]: Check(**record["check"]) for record in records if "check" in record}
    started = [record["start"] for record in records if "start" in record] or ["torch"]
    if started[-1] not in done:
        done[started[-1]] = Check(started[-1], "fail", ending, _fix(started[-1], settings))
    skipped = f"not run, because the {started[-1]} check failed"
    checks = [done.get(name) or Check(name, "skip", skipped) for name in _FIXES]
    latest: dict[str, Any] = next((record for record in reversed(records) if "check" in record), {})
    return Findings(checks, latest.get("plan"), latest.get("speed"))


def _run_child(argument: str) -> str:
    """How the child ended. It imports from exactly the places that this process does."""
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import child; child(sys.argv[1])"
    try:
        done = subprocess.run(
            [sys.executable, "-c", code, argument],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer after {_TIMEOUT_SECONDS} seconds"
    how = signal.strsignal(-done.returncode) if done.returncode < 0 else f"exit status {done.returncode}"
    return f"Python crashed ({how}). {done.stderr.strip().rpartition(chr(10))[2]}".strip()


def child(argument: str) -> None:
    values, has_driver, log = json.loads(argument)
    settings = Settings(**values)
    checks = TorchChecks(settings, has_driver)
    steps = (
        checks.check_torch,
        checks.check_plan,
        checks.check_models,
        checks.check_tensors,
        checks.check_gpu,
        checks.check_pinning,
        checks.check_triton,
        checks.check_bandwidth,
        checks.check_experts,
        checks.check_speed,
    )
    with open(log, "a", buffering=1) as file:
        for name, step in zip(_FIXES, steps, strict=True):
            print(json.dumps({"start": name}), file=file)
            try:
                check = step()
            except DeviceError:  # the gpu check fails for it, with the cause and the fix
                check = Check(name, "skip", f"--device {settings.device} cannot be used; see the gpu check")
            except Exception as error:
                check = Check(name, "fail", explain(error), _fix(name, settings))
            record = {"check": dataclasses.asdict(check), "plan": checks.planned, "speed": checks.speed}
            print(json.dumps(record), file=file)
            if check.status == "fail" and name == "torch":
                return
