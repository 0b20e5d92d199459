"""Starting the Ray workers, and getting one setup that they all agree on."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from laguna_cli import startup
from laguna_cli.batch.cluster import cause
from laguna_cli.batch.pool import Pool, Replica
from laguna_cli.batch.progress import count
from laguna_cli.batch.worker import Prepared, Worker
from laguna_core.checkpoint.pins import PINS
from laguna_core.errors import LagunaError, MachineError
from laguna_core.settings import Settings
from laguna_core.text.codec import Codec

if TYPE_CHECKING:
    from laguna_core.load import Setup

_PLACEMENT_SECONDS = 60


class Replicas:
    """Needs a connection to Ray, and the workers end with it. Any failure before the first row stops the run."""

    def __init__(self, number: int, gpus_each: int, say: Callable[[str], None]) -> None:
        self._say = say
        kind = ray.remote(num_cpus=1, num_gpus=gpus_each, max_restarts=0)(Worker)
        actors = [kind.remote() for _ in range(number)]
        places = _gather([actor.place.remote() for actor in actors], _PLACEMENT_SECONDS)
        self._hosts = [host for host, _ in places]
        self._replicas = [
            Replica(f"worker {index} (pid {pid} on {host})", actor)
            for index, (actor, (host, pid)) in enumerate(zip(actors, places, strict=True), 1)
        ]

    def prepare(self, settings: Settings) -> Setup:
        """The workers choose the model and make the plan, since this process may have no GPU."""
        from laguna_core.load import Setup

        sent = replace(
            settings,
            model=_absolute(settings.model, tuple(PINS)),
            drafter=_absolute(settings.drafter, ("ngram", "none")),
        )
        prepared: list[Prepared] = _gather([replica.actor.prepare.remote(sent) for replica in self._replicas])
        check_agreement({each.name: its.fingerprint for each, its in zip(self._replicas, prepared, strict=True)})
        [files] = _gather([self._replicas[0].actor.text_files.remote()])
        setup = Setup(**prepared[0].setup, codec=_codec(files))
        notes = dict.fromkeys(note for each in prepared for note in each.setup["notes"])
        return replace(
            setup,
            name=setup.name if sent.model == settings.model else settings.model,
            device=count(len(prepared), f"{'CPU' if setup.device == 'cpu' else 'GPU'} worker"),
            notes=(*notes, *memory_notes(self._hosts, prepared)),
        )

    def start(self, setup: Setup) -> Pool:
        """Loads the model in every worker at once, and shows the progress of the first."""
        loading, shown = self._replicas, None
        with startup.progress_display() as on_progress:
            while loading:
                states = _gather([replica.actor.load.remote() for replica in loading])
                if loading[0] is self._replicas[0] and states[0][1] != shown:
                    on_progress(shown := states[0][1])
                loading = [replica for replica, (done, _) in zip(loading, states, strict=True) if not done]
        self._say(f"Ready: {', '.join(replica.name for replica in self._replicas)}.")
        return Pool(self._replicas, 2 * setup.settings.concurrency, self._say)


def check_agreement(fingerprints: dict[str, dict[str, str | int]]) -> None:
    """A row's tokens must not depend on which worker gets it."""
    (first, expected), *others = fingerprints.items()
    for name, found in others:
        if differences := [key for key in expected | found if expected.get(key) != found.get(key)]:
            listed = "; ".join(
                f"{key}: {expected.get(key, 'none')} and {found.get(key, 'none')}" for key in differences
            )
            fix = "Give them alike GPUs, or set --model, --weights, --kv-bits, --kv-pool and --max-context to suit all."
            if differences == ["model"]:
                fix = "Give every node the same revision, or the same folder with the same file times."
            raise MachineError(
                f"The results would depend on the worker, as {first} and {name} differ in {listed}. {fix}"
            )


def memory_notes(hosts: list[str], prepared: list[Prepared]) -> list[str]:
    """Each worker plans as if its machine's RAM were its own."""
    notes = []
    for host in dict.fromkeys(hosts):
        there = [each for name, each in zip(hosts, prepared, strict=True) if name == host]
        need, free = sum(each.setup["plan"].host_bytes for each in there), min(each.free_ram for each in there)
        if len(there) > 1 and need > free:
            notes.append(
                f"The {len(there)} workers on {host} may use {startup.format_size(need)} of RAM together, and "
                f"{startup.format_size(free)} is free. If workers are lost, lower --max-context or --replicas."
            )
    return notes


def _absolute(name: str, reserved: tuple[str, ...]) -> str:
    """A worker on a cluster has another working folder."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if name != "auto" and name not in reserved and os.path.isdir(path) else name


def _codec(files: dict[str, bytes]) -> Codec:
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            return Codec.load(Path(folder))
    except OSError as error:
        raise MachineError(f"Cannot keep a copy of the tokenizer: {error.strerror}. Set TMPDIR.") from None


def _gather(calls: list[Any], seconds: float | None = None) -> list[Any]:
    try:
        return ray.get(calls, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise MachineError(
            f"Ray did not start every worker in {seconds} seconds. "
            "See what is free with `ray status`, or lower --replicas."
        ) from None
    except ray.exceptions.RayError as error:
        if isinstance(known := getattr(error, "cause", None), LagunaError):
            raise known from None
        raise MachineError(
            f"A worker failed to start: {cause(error)} "
            "Check that every node has this version of laguna, and run `laguna doctor` there."
        ) from error
