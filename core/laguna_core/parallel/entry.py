"""Where a rank other than 0 starts. It imports no torch until it is sure to end when rank 0 does."""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from laguna_core.errors import LagunaError

LINGER_SECONDS = 0.4  # if this rank failed because another died, that one must be seen to end first


def main() -> None:
    rank, channel, folder = int(sys.argv[1]), Connection(int(sys.argv[2])), Path(sys.argv[3])
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    try:
        from laguna_core.parallel.follower import follow

        follow(rank, channel, folder)
    except Exception as error:
        cause = str(error).strip()
        if not isinstance(error, LagunaError):
            cause = f"{type(error).__name__}: {cause.partition(chr(10))[0]}\nRun `laguna doctor` to check the machine."
        with suppress(OSError):
            (folder / f"{rank}.error").write_text(cause)
        time.sleep(LINGER_SECONDS)
    os._exit(LagunaError.exit_status)  # tearing down a collective would wait for the other ranks


def _end_with_parent(folder: Path) -> None:
    """Rank 0 holds the other end of stdin and never writes, so a read returns when it is gone, however it went."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(LagunaError.exit_status)
