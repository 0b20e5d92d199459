"""What the host offers: RAM, cores and disk space. Imports no torch."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

WSL_RAM_ADVICE = "WSL2 gets half of the PC's RAM. `memory` in .wslconfig gives it more, though no more pinned memory."
_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_MOST_FOR_THE_SYSTEM = 3 << 30
_IN_MEMORY = ("tmpfs", "ramfs")


def is_wsl() -> bool:
    return "microsoft" in os.uname().release.lower()


def usable_ram(installed: int) -> int:
    """What a machine with this much leaves a program, after the system and a desktop."""
    return installed - min(_MOST_FOR_THE_SYSTEM, installed // 4)


def available_ram() -> int:
    """The machine's, or the container's when that is less."""
    available = psutil.virtual_memory().available
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, limit - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return available


def physical_cores() -> int:
    """Those that this process may use, by its affinity and its container's quota. Two threads of a core count once."""
    try:
        cpus = os.sched_getaffinity(0)
        cores = len({(_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})
    except OSError:  # a sandbox that hides the topology
        cores = min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))
    except AttributeError:  # not Linux
        cores = psutil.cpu_count(logical=False) or 1
    with suppress(OSError, ValueError):  # with no quota, the file says "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def cache_folder() -> Path:
    """laguna's own, which may not exist yet. Models are in the Hugging Face cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "laguna"


def nearest_existing(path: Path) -> Path:
    """The path itself, or the folder in which it would be made."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def free_disk(folder: Path) -> int:
    """Bytes that can be written there. A folder that is read-only, or is itself held in RAM, has none."""
    existing = nearest_existing(folder).resolve()
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return 0
    mounts = [mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if innermost is not None and innermost.fstype in _IN_MEMORY:
        return 0
    return shutil.disk_usage(existing).free
