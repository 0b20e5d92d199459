"""Where the checkout is, and how a new process finds its code."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_FOLDERS = (ROOT, ROOT / "core", ROOT / "kernels", os.environ.get("PYTHONPATH"))
PYTHONPATH = os.pathsep.join(str(folder) for folder in _FOLDERS if folder)
