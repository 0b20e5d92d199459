"""Checks of the host: Python, memory, the C compiler, the model's files and the disk."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil

from laguna_cli.doctor.check import Check, Status
from laguna_cli.startup import format_size
from laguna_core.checkpoint.download import is_cached, locate, locate_drafter
from laguna_core.checkpoint.pins import PINS
from laguna_core.errors import LagunaError


def check_python() -> Check:
    detail = f"{platform.python_version()} on {platform.system()} {platform.machine()}, at {sys.executable}"
    if sys.platform == "linux":
        return Check("python", "ok", detail)
    return Check("python", "warn", detail, "Only the CPU path runs on this system. For a GPU, use Linux or WSL 2.")


def check_memory(needed: int | None) -> Check:
    memory = psutil.virtual_memory()
    detail = f"{format_size(memory.available)} available of {format_size(memory.total)}"
    if needed is None:
        return Check("host memory", "ok", detail)
    detail += f"; the plan needs {format_size(needed)}"
    if needed <= memory.available:
        return Check("host memory", "ok", detail)
    return Check("host memory", "fail", detail, "Close other programs, or lower --max-context.")


def check_compiler(needed: bool) -> Check:
    """Build a module against Python's headers, as Triton does before its first launch."""
    bad: Status = "fail" if needed else "warn"
    aside = "" if needed else "; only a GPU needs it"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        fix = "Install gcc (Debian, Ubuntu: apt install build-essential), or set CC."
        return Check("compiler", bad, f"no C compiler on PATH{aside}", fix)
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").is_file():
        fix = f"Install Python's headers (Debian, Ubuntu: apt install python{sysconfig.get_python_version()}-dev)."
        return Check("compiler", bad, f"no Python.h in {include}{aside}", fix)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.c").write_text("#include <Python.h>\nint probe(void) { return PY_MAJOR_VERSION; }\n")
            command = [compiler, "probe.c", "-shared", "-fPIC", f"-I{include}", "-o", "probe.so"]
            built = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=60)
        if built.returncode == 0:
            return Check("compiler", "ok", f"{compiler} builds against Python.h")
        reason = built.stderr.strip().partition("\n")[0] or f"exit status {built.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    return Check("compiler", bad, f"{compiler} fails ({reason}){aside}", "Reinstall it, or set CC to one that works.")


def check_files(model: str) -> list[Check]:
    """Whether the model is on this machine and, if not, whether there is room for it. Uses no network."""
    try:
        locations = [locate(model), locate_drafter(model) if model in PINS else None]
        missing = [location.label for location in locations if location and not is_cached(location)]
    except LagunaError as error:
        fix = "Give --model a name from `laguna doctor --help`, a checkpoint folder or OWNER/REPO."
        return [Check("model files", "fail", str(error), fix), check_disk(0)]
    if not missing:
        return [Check("model files", "ok", f"{model} is on this machine"), check_disk(0)]
    fix = f"`laguna pull {model}` downloads it now; otherwise the first use does."
    files = Check("model files", "warn", f"not downloaded: {', '.join(missing)}", fix)
    return [files, check_disk(PINS[model].size if model in PINS else 0)]


def check_disk(needed: int) -> Check:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).absolute()
    existing = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    free = shutil.disk_usage(existing).free
    detail = f"{format_size(free)} free in {cache}"
    if needed:
        detail += f"; the whole download is {format_size(needed)}"
    if needed and not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Check("disk", "fail", f"{cache} is not writable", "Set HF_HOME to a folder that you can write to.")
    if needed > free:
        return Check("disk", "warn", detail, "Free some space, or set HF_HOME to a folder on a larger disk.")
    return Check("disk", "ok", detail)
