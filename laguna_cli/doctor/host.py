"""Checks of the host: the installed versions, Python, memory and the C compiler."""

import platform
import sys
from importlib import metadata

import psutil

from laguna_cli.doctor.check import Check
from laguna_cli.startup import format_size
from laguna_core.platform.compiler import compiler_problem, find_compiler
from laguna_core.platform.vendor import NVIDIA, Vendor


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


def check_memory(needed: int | None, ram: int | None = None) -> Check:
    """With `ram`, the plan may be for another machine."""
    memory = psutil.virtual_memory()
    detail = f"{format_size(memory.available)} available of {format_size(memory.total)}"
    if needed is None:
        return Check("host memory", "ok", detail)
    detail += f"; the plan needs {format_size(needed)}"
    if needed <= memory.available:
        return Check("host memory", "ok", detail)
    if ram is not None and ram > memory.total:
        return Check("host memory", "skip", f"{detail}, on the larger machine that --ram describes")
    return Check("host memory", "fail", detail, "Close other programs, or lower --max-context.")


def check_compiler(needed: bool, vendor: Vendor = NVIDIA) -> Check:
    problem = compiler_problem(vendor)
    if problem is None:
        return Check("compiler", "ok", f"{find_compiler(vendor)} builds against the headers that Triton needs")
    aside = "" if needed else "; only a GPU needs it"
    return Check("compiler", "fail" if needed else "warn", problem.cause + aside, problem.fix)
