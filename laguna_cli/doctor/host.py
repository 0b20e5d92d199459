"""Checks of the host: the installed versions, Python, memory and the C compiler."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

import psutil

from laguna_cli.doctor.check import Check, Status
from laguna_cli.startup import format_size


def check_versions() -> Check:
    def version(package: str) -> str:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return "(not installed)"

    packages = ("laguna", "triton", "numpy", "safetensors", "tokenizers", "huggingface_hub")
    return Check("versions", "ok", ", ".join(f"{package} {version(package)}" for package in packages))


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
