"""Whether Triton will be able to build its launcher, found out before anything is downloaded. Imports no torch."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from laguna_core.errors import MachineError
from laguna_core.platform import intel
from laguna_core.platform.vendor import INTEL, NVIDIA, Vendor, vendor_of
from laguna_kernels.compiler import c_compiler

_SOURCE = "#include <Python.h>\nint probe(void) { return PY_MAJOR_VERSION; }\n"
_LEVEL_ZERO_SOURCE = "#include <level_zero/ze_api.h>\nint probe() { return zeInit(0); }\n"


class Problem(NamedTuple):
    cause: str
    fix: str


class _Language(NamedTuple):
    name: str
    package: str
    variable: str  # names the compiler
    suffix: str


_C = _Language("C", "gcc", "CC", "c")
_CXX = _Language("C++", "g++", "CXX", "cpp")


def triton_cache() -> Path:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))


def find_compiler(vendor: Vendor = NVIDIA) -> str | None:
    """The one that Triton would choose. Intel's needs C++."""
    if vendor is INTEL:
        return next(filter(None, map(shutil.which, (os.environ.get("CXX", ""), "icpx", "clang++", "g++"))), None)
    return c_compiler()


def compiler_problem(vendor: Vendor = NVIDIA) -> Problem | None:
    """Builds a module against Python's headers, as Triton does before its first launch."""
    language, package, variable, suffix = _CXX if vendor is INTEL else _C
    compiler = find_compiler(vendor)
    if compiler is None:
        fix = f"Install {package} (Debian, Ubuntu: apt install build-essential), or set {variable}."
        return Problem(f"no {language} compiler on PATH", fix)
    include = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (include / "Python.h").is_file():
        fix = f"Install Python's headers (Debian, Ubuntu: apt install python{sysconfig.get_python_version()}-dev)."
        return Problem(f"no Python.h in {include}", fix)
    if reason := _build(compiler, f"probe.{suffix}", _SOURCE, f"-I{include}"):
        return Problem(f"{compiler} fails ({reason})", f"Reinstall it, or set {variable} to one that works.")
    return _level_zero_problem(compiler) if vendor is INTEL else None


def _level_zero_problem(compiler: str) -> Problem | None:
    root = os.environ.get("LEVEL_ZERO_V1_SDK_PATH") or os.environ.get("ZE_PATH", "/usr/local")
    if reason := _build(compiler, "probe.cpp", _LEVEL_ZERO_SOURCE, f"-I{root}/include", "-lze_loader"):
        fix = "Install its headers and loader (Debian, Ubuntu: apt install libze-dev)."
        return Problem(f"{compiler} cannot build against Level Zero ({reason})", fix)
    return None


def _build(compiler: str, name: str, source: str, *flags: str) -> str | None:
    """Why it failed, if it did."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_text(source)
            command = [compiler, name, "-shared", "-fPIC", *flags, "-o", "probe.so"]
            built = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (built.stderr.strip().partition("\n")[0] or f"exit status {built.returncode}") if built.returncode else None


def triton_problem(vendor: Vendor) -> Problem | None:
    """Both Tritons install as `triton`, and only Intel's has a back end for its cards."""
    if vendor is not INTEL:
        return None
    spec = find_spec("triton")
    if spec and spec.origin and Path(spec.origin).with_name("backends").joinpath("intel").is_dir():
        return None
    return Problem("Intel's Triton is not installed", f"Run `{intel.install_torch()}`.")


def require_compiler(device: str) -> None:
    """A cache that Triton has already built into, as in a prepared container, may need no compiler."""
    vendor = vendor_of(device)
    launcher = "*/spirv_utils*.so" if vendor is INTEL else "*/cuda_utils*.so"
    problem = triton_problem(vendor)
    if not problem and not any(triton_cache().glob(launcher)):
        problem = compiler_problem(vendor)
    if problem:
        raise MachineError(f"The GPU kernels cannot be built: {problem.cause}. {problem.fix}")
