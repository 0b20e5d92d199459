"""Builds the workers' library at first use, for this processor, and keeps it with Triton's kernels."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from laguna_kernels import layout
from laguna_kernels.compiler import c_compiler

FOLDER = Path(__file__).parent
SOURCES = ("workers.c", "products.h", "vectors.h")
# The instructions that each path needs, the widest first, under their names in /proc/cpuinfo.
PATHS = {
    "AVX-512": ("avx512f", "avx512bw", "avx512vl", "avx512_vnni", "fma"),
    "AVX2": ("avx2", "fma"),
    "portable": (),
}
SHARED_CONSTANTS = (
    "OFFSET_UNIT",
    "CHANNELS",
    "PIECE_BYTES",
    "PIECE_SHIFT",
    "ASKED",
    "LAYER",
    "ROWS",
    "ANSWERED",
    "EXTRA_ROW",
    "COST_MEMORY",
)
# Contraction would fuse operations that the GPU rounds one by one.
FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread")


class BuildError(RuntimeError):
    """The compiler is missing or failed."""


def usable_paths() -> list[str]:
    """Those that this processor can run, the widest first."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needed in PATHS.items() if features.issuperset(needed)]


@cache
def library(path: str) -> ctypes.CDLL:
    from triton.runtime.cache import get_cache_manager

    flags = [*FLAGS, *(f"-m{feature.replace('_', '')}" for feature in PATHS[path])]
    flags += [f"-D{name}={getattr(layout, name)}" for name in SHARED_CONSTANTS]
    recipe = repr((os.uname().machine, flags, [(FOLDER / name).read_text() for name in SOURCES]))
    kept = get_cache_manager(hashlib.sha256(recipe.encode()).hexdigest())
    built = ctypes.CDLL(kept.get_file("workers.so") or kept.put(_compile(flags), "workers.so"))
    built.workers_start.restype = ctypes.c_void_p
    built.workers_wake.argtypes = [ctypes.c_void_p]
    built.workers_stop.argtypes = [ctypes.c_void_p]
    return built


def _compile(flags: list[str]) -> bytes:
    compiler = c_compiler()
    if compiler is None:
        raise BuildError("there is no C compiler on PATH")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "workers.so")
        command = [compiler, *flags, str(FOLDER / SOURCES[0]), "-lm", "-o", str(out)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise BuildError(str(error)) from error
        if done.returncode:
            reason = next((line for line in done.stderr.splitlines() if "error" in line), f"status {done.returncode}")
            raise BuildError(f"{compiler} failed ({reason})")
        return out.read_bytes()
