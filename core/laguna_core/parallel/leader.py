"""Rank 0: the user's runner, which has the other ranks run each batch with it."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laguna_core.errors import MachineError
from laguna_core.events import OnProgress, Progress
from laguna_core.kv.commands import Place
from laguna_core.parallel.follower import Draw, ReadPages, Start, WritePages, join
from laguna_core.parallel.ranks import Ranks
from laguna_core.plan.setup import Setup
from laguna_core.platform.graphs import Graphs
from laguna_core.platform.group import check_available
from laguna_core.platform.vendor import vendor_of
from laguna_core.runner.batch import Batch, Result, Steer
from laguna_core.runner.runner import Launched, Runner


def lead(setup: Setup, build: Callable[..., Runner], on_progress: OnProgress) -> Runner:
    """Starts the other ranks and loads beside them. The ranks divide this process's CPU threads."""
    kind = setup.device_of(0).type
    check_available(setup.has_card_each, kind)
    all_threads = torch.get_num_threads()
    threads = max(all_threads // setup.plan.ranks, 1)
    try:
        ranks = Ranks(setup.plan.ranks)
    except OSError as error:
        raise MachineError(f"The ranks of --tp cannot be started: {error}. Check TMPDIR and `ulimit -a`.") from error

    def report(progress: Progress) -> None:
        ranks.check()
        on_progress(progress)

    with ranks.in_step():
        torch.set_num_threads(threads)
        setup.claim_device(0)
        ranks.post(Start(setup, build, threads))
        ranks.wait()
        try:
            ranks.group = join(setup, ranks.folder, 0)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            advice = f"Check that loopback is up. {vendor_of(kind).collectives_advice or ''}".strip()
            raise MachineError(f"The ranks cannot connect: {cause}\n{advice}") from error
        runner = build(ranks.group, report, partial(LeadRunner, ranks, all_threads))
        ranks.wait()
        ranks.loaded = True
        return runner


class LeadRunner(Runner):
    """The other ranks end when it is closed or collected, or when this process ends."""

    def __init__(self, ranks: Ranks, all_threads: int, *parts: Any) -> None:
        super().__init__(*parts)
        self.ranks = ranks
        self._threads = torch.get_num_threads()
        self._close = weakref.finalize(self, _close, self.graphs, ranks, all_threads)

    def launch(self, batch: Batch) -> Launched | None:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        with self.ranks.in_step():
            self.ranks.post(batch)
            return super().launch(batch)

    def draw(self, launched: Launched, steers: tuple[Steer, ...]) -> None:
        with self.ranks.in_step():
            self.ranks.post(Draw(steers))
            super().draw(launched, steers)

    def result(self, launched: Launched) -> Result:
        with self.ranks.in_step():
            result = super().result(launched)
            self.ranks.post(result)
        return result

    def read_pages(self, place: Place, numbers: Sequence[int]) -> Tensor:
        with self.ranks.in_step():
            self.ranks.post(ReadPages(place, numbers))
            own = super().read_pages(place, numbers)
            return torch.cat([own, *map(torch.from_numpy, self.ranks.collect())])

    def write_pages(self, numbers: Sequence[int], data: Tensor) -> None:
        own, *others = data.split(1)
        with self.ranks.in_step():
            self.ranks.post_each([WritePages(numbers, share.numpy()) for share in others])
            super().write_pages(numbers, own)

    def close(self) -> None:
        self._close()


def _close(graphs: Graphs | None, ranks: Ranks, all_threads: int) -> None:
    torch.set_num_threads(all_threads)
    if graphs is not None:
        graphs.clear()  # NCCL cannot end while a graph holds its kernels
    ranks.stop()
