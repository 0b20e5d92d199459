"""Rank 0: the user's engine, which has the other ranks repeat each call."""

import secrets
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import torch

from laguna_core.assemble import Folders, assemble, claim_device
from laguna_core.engine import Context, Engine, Request
from laguna_core.errors import MachineError
from laguna_core.events import Event, OnProgress, Progress
from laguna_core.parallel.orders import Cancel, CloseContext, OpenContext, Start, Step, Submit, digest, join
from laguna_core.parallel.ranks import Ranks
from laguna_core.plan.setup import Setup
from laguna_core.platform.group import check_available
from laguna_core.runner.runner import Runner
from laguna_core.speculate.ngram import Proposer
from laguna_kernels.ops import Ops


def lead(setup: Setup, folders: Folders, on_progress: OnProgress, ops: Ops | None) -> "Leader":
    """Starts the other ranks and loads beside them. The ranks divide this process's CPU threads."""
    check_available(setup.has_card_each)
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
        claim_device(setup, 0)
        ranks.post(Start(replace(setup, codec=None), folders, threads, ops))  # type: ignore[arg-type]
        ranks.wait()
        try:
            ranks.group = join(setup, ranks.folder, 0)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise MachineError(
                f"The ranks cannot connect: {cause}\nCheck that loopback is up. Between cards, try NCCL_P2P_DISABLE=1."
            ) from error
        runner = assemble(setup, folders, report, ops, ranks.group)
        ranks.wait()
        return Leader(setup, runner, ranks, all_threads)


class _Announced:
    """A proposer runs on rank 0 alone, and the others are told its drafts."""

    def __init__(self, proposer: Proposer, ranks: Ranks) -> None:
        self._proposer = proposer
        self._ranks = ranks

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        drafts = list(self._proposer.propose(tokens, count))
        self._ranks.post(drafts)
        return drafts


class Leader(Engine):
    """The other ranks end when it is closed or collected, or when this process ends."""

    def __init__(self, setup: Setup, runner: Runner, ranks: Ranks, all_threads: int) -> None:
        super().__init__(setup, runner)
        self.ranks = ranks
        self.close = weakref.finalize(self, _close, runner, ranks, all_threads)
        self._threads = torch.get_num_threads()
        self._contexts: weakref.WeakKeyDictionary[Context, int] = weakref.WeakKeyDictionary()
        self._context_numbers = count()
        self._last_tokens = digest([])

        def clock() -> float:  # the draft width follows measured costs, and all ranks must choose the same
            ranks.post(now := time.perf_counter())
            return now

        self.decoder.clock = clock

    def open_context(self) -> Context:
        context = super().open_context()
        self._order(OpenContext(self._number(context)))
        return context

    def close_context(self, context: Context) -> None:
        super().close_context(context)
        self._order(CloseContext(self._number(context)))

    def submit(self, request: Request) -> int:
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(64)))
        context, proposer = request.context, request.proposer and _Announced(request.proposer, self.ranks)
        number = super().submit(replace(request, proposer=proposer))  # a bad request goes no further
        plain = replace(request, context=None, proposer=None)
        self._order(Submit(plain, None if context is None else self._number(context), proposer is not None))
        return number

    def cancel(self, request: int) -> None:
        super().cancel(request)
        self._order(Cancel(request))

    def step(self) -> list[Event]:
        decoder, lookahead, graphs = self.decoder, self.decoder.lookahead, self.runner.graphs is not None
        knobs = (decoder.draft_tokens, decoder.always_draft, lookahead is not None, self.overlaps, graphs)
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        with self.ranks.in_step():
            self.ranks.post(Step(self._last_tokens, *knobs))
            decoder.lookahead = lookahead and _Announced(lookahead, self.ranks)
            try:
                events = super().step()
            finally:
                decoder.lookahead = lookahead
            self._last_tokens = digest(events)
        return events

    def _order(self, order: object) -> None:
        with self.ranks.in_step():
            self.ranks.post(order)

    def _number(self, context: Context) -> int:
        if context not in self._contexts:
            self._contexts[context] = next(self._context_numbers)
        return self._contexts[context]


def _close(runner: Runner, ranks: Ranks, all_threads: int) -> None:
    torch.set_num_threads(all_threads)
    runner.graphs = None  # NCCL cannot end while a graph holds its kernels
    ranks.stop()
