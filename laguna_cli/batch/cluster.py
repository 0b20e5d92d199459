"""The connection to Ray: a private instance on loopback, or the user's cluster."""

import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any
from unittest.mock import patch

import psutil

from laguna_cli.batch.progress import count
from laguna_core.errors import MachineError, UsageError

_CONNECT_SECONDS = 5
_LONGEST_TMPDIR = 24  # Ray's socket paths add up to 83 bytes to it, and may have 107
_OBJECT_STORE_BYTES = 256 * 2**20  # only prompts and events pass through it
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it answers SIGTERM with a native stack trace and an abort
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working folder
}


@contextmanager
def connect(address: str | None, replicas: int, device: str) -> Iterator[int]:
    """Gives the GPUs for each worker, 0 or 1. Ray reads its environment on import, so this must import it first."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"With --replicas, --device must be auto, cpu or cuda; got {device!r:.60}. "
            "Choose among the GPUs with CUDA_VISIBLE_DEVICES."
        )
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _ENVIRONMENT))
        # Ray prints its notices to stdout, where results go. The output holds the real stream already.
        stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        if address is None:
            stack.enter_context(private_ray(replicas, 0 if device == "cpu" else None))
        else:
            stack.enter_context(_joined(address))
        # These unwind like Ctrl-C, so that Ray is stopped. Under nohup, SIGHUP stays ignored.
        ending = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
        stack.enter_context(_handling(ending, lambda number, frame: sys.exit(128 + number)))
        yield _gpus_each(replicas, device, shared=address is not None)


@contextmanager
def private_ray(cpus: int, gpus: int | None) -> Iterator[str]:
    """Starts a Ray that leaves no process or file behind, and gives its address. `None` offers every GPU."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray's servers on loopback
        "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max((psutil.cpu_count(False) or 1) // cpus, 1)),
    }
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR else "/tmp"
    with patch.dict(os.environ, environment):
        ray = _import_ray()
        others = set(psutil.Process().children(recursive=True))
        folder = tempfile.TemporaryDirectory(prefix="laguna-", dir=parent, ignore_cleanup_errors=True)
        try:
            yield _start(ray, cpus, gpus, folder.name)
        finally:
            with _uninterrupted():
                _stop(ray, others)
                folder.cleanup()


def _start(ray: Any, cpus: int, gpus: int | None, folder: str) -> str:
    try:
        # With the dashboard and usage statistics off, Ray still starts their process, and it queries the cloud
        # providers' metadata addresses. No option prevents that.
        with patch("ray._private.node.Node.start_api_server"):
            context = ray.init(
                address="local",  # a new instance, whatever RAY_ADDRESS says
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=folder,
                **_QUIET,
            )
    except Exception as error:
        raise MachineError(f"Ray did not start: {cause(error)} Run without --replicas to use one process.") from error
    return context.address_info["gcs_address"]


def _stop(ray: Any, others: set[psutil.Process]) -> None:
    """Ray does not wait for its workers to end, and forgets the processes of a start that was interrupted."""
    started = set(psutil.Process().children(recursive=True))
    try:
        ray.shutdown()
    finally:
        started = (started | set(psutil.Process().children(recursive=True))) - others
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=2)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    match = re.fullmatch(r"(?:\[([\da-fA-F:]+)\]|([\w.-]+)):(\d{1,5})", address, re.ASCII)
    if address != "auto" and not (match and int(match[3]) < 2**16):
        raise UsageError(
            f"--ray must be auto or the HOST:PORT that `ray start --head` printed; got {address!r:.60}. "
            "Run laguna on a node of that cluster."
        )
    ray = _import_ray()
    try:
        try:
            if match:  # Ray would try a dead address for minutes
                socket.create_connection((match[1] or match[2], int(match[3])), _CONNECT_SECONDS).close()
            ray.init(address=address, **_QUIET)
        except Exception as error:
            raise MachineError(
                f"Cannot join the Ray cluster at {address}: {cause(error)} "
                "Check it with `ray status`, and run laguna on one of its nodes."
            ) from error
        yield
    finally:
        with _uninterrupted():
            ray.shutdown()  # ends this run's workers, and leaves the cluster running


def _gpus_each(replicas: int, device: str, shared: bool) -> int:
    """Ray would wait for ever for a resource that it lacks."""
    import ray

    total = ray.cluster_resources()
    free = ray.available_resources() if shared else total
    gpus = int(device == "cuda" or (device == "auto" and total.get("GPU", 0) > 0))
    for kind in ("GPU", "CPU") if gpus else ("CPU",):
        if (have := int(free.get(kind, 0))) < replicas:
            found = f"the cluster has {have} free of {total.get(kind, 0):g}" if shared else f"this machine has {have}"
            fix = "Lower --replicas" if have else f"Free or add a {kind}"
            raise MachineError(
                f"--replicas {replicas} needs {count(replicas, kind)}, and {found}. "
                f"{fix}{', or use --device cpu' if kind == 'GPU' else ''}."
            )
    return gpus


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise MachineError(
            f"--replicas needs Ray, which cannot be imported ({error}). Install it with `pip install 'ray>=2.61'`."
        ) from None
    return ray


def cause(error: BaseException) -> str:
    """The end of an error's text as a sentence, since Ray puts whole tracebacks before it."""
    return (str(error).strip().rpartition("\n")[2] or type(error).__name__).rstrip(".") + "."


def _uninterrupted() -> AbstractContextManager[None]:
    return _handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), signal.SIG_IGN)


@contextmanager
def _handling(numbers: Iterable[signal.Signals], handler: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
