"""Finds how much memory the driver will pin. Windows caps it, at about half of the PC's RAM or far less.

A program that reaches the cap cannot pin even a few bytes afterwards, so a child process tries. It runs this file as
a script, which therefore imports only the standard library.
"""

import ctypes
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_STEP = 128 << 20
_TIMEOUT_SECONDS = 120
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostAlloc
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_VERSION = 1


def find_cap(card: int, most: int, record: Path) -> int | None:
    """Up to `most`, or None if the driver cannot be asked. A GiB takes about 0.7 s, so it is kept until a restart."""
    key = {"version": _VERSION, "boot": _boot_id()}
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(record.read_bytes())
        if key["boot"] and kept["key"] == key:
            return int(kept["bytes"])
    cap = _try_in_child(card, most)
    if cap is not None:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps({"key": key, "bytes": cap}))
    return cap


def _boot_id() -> str | None:
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return None


def _try_in_child(card: int, most: int) -> int | None:
    """The child prints its total after every step, so one that crashes or hangs has still answered."""
    command = [sys.executable, "-I", __file__, str(card), str(most)]
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS).stdout
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
    return max((int(line) for line in output.splitlines() if line.isdigit()), default=None)


def _pin_until_refused(card: int, most: int) -> None:
    """Every call of the driver gives 0 for success."""
    driver = ctypes.CDLL("libcuda.so.1")
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), card):
        return
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) or driver.cuCtxSetCurrent(context):
        return
    print(0, flush=True)
    for total in range(_STEP, most + 1, _STEP):
        address = ctypes.c_void_p()
        if driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(_STEP), _PORTABLE_AND_MAPPED):
            return
        print(total, flush=True)


if __name__ == "__main__":
    _pin_until_refused(card=int(sys.argv[1]), most=int(sys.argv[2]))
