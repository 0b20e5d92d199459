"""Whether Triton will be able to build its launcher, found out before anything is downloaded. Imports no torch."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from laguna_core.errors import MachineError


class Problem(NamedTuple):
    cause: str
    fix: str


def triton_cache() -> Path:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))


def find_compiler() -> str | None:
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def compiler_problem() -> Problem | None:
    """Builds a module against Python's headers, as Triton does before its first launch."""
    if (compiler := find_compiler()) is None:
        return Problem("no C compiler on PATH", "Install gcc (Debian, Ubuntu: apt install build-essential), or set CC.")
    include = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (include / "Python.h").is_file():
        fix = f"Install Python's headers (Debian, Ubuntu: apt install python{sysconfig.get_python_version()}-dev)."
        return Problem(f"no Python.h in {include}", fix)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.c").write_text("#include <Python.h>\nint probe(void) { return PY_MAJOR_VERSION; }\n")
            command = [compiler, "probe.c", "-shared", "-fPIC", f"-I{include}", "-o", "probe.so"]
            built = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=60)
        if built.returncode == 0:
            return None
        reason = built.stderr.strip().partition("\n")[0] or f"exit status {built.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    return Problem(f"{compiler} fails ({reason})", "Reinstall it, or set CC to one that works.")


def require_compiler() -> None:
    """A cache that Triton has already built into, as in a prepared container, may need no compiler."""
    if not any(triton_cache().glob("*/cuda_utils*.so")) and (problem := compiler_problem()):
        raise MachineError(f"The GPU kernels cannot be built: {problem.cause}. {problem.fix}")
