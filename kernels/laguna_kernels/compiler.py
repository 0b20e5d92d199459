"""Finds the C compiler that Triton would choose. Imports no torch."""

import os
import shutil


def c_compiler() -> str | None:
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
