"""One decode step for every running sequence: page, draft, verify, accept and commit."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from laguna_core.engine.request import Job
from laguna_core.errors import EngineError
from laguna_core.kv.paging.policy import Pager
from laguna_core.runner.batch import Block, Verdict
from laguna_core.runner.runner import Runner, Ticket
from laguna_core.settings import MAX_DRAFT_TOKENS
from laguna_core.speculate.ngram import Proposer
from laguna_core.speculate.width import CONFIDENCE_CUTOFF, WidthControl
from laguna_kernels.layout import BLOCK, PAGE


def checked(sample: int) -> int:
    if sample < 0:
        raise EngineError(
            "The model's logits are not finite, so there is no reply to give. The checkpoint may be damaged: "
            "run `laguna doctor`, or try --dtype float32."
        )
    return sample


@dataclass(frozen=True)
class _Cycle:
    jobs: Sequence[Job]
    blocks: Sequence[Block]
    ticket: Ticket
    began: float | None  # None after a capture or a page turn, which say nothing about the cost of a cycle


class Decoder:
    def __init__(self, runner: Runner, pager: Pager, step_rows: int, draft_tokens: int | None) -> None:
        self.draft_tokens = draft_tokens  # None adapts
        self.always_draft = False  # run DFlash even when a proposer replaces its drafts, to time the whole cycle
        self.lookahead: Proposer | None = None  # replaces DFlash's drafts in the paging probe, for benchmarks
        self.clock: Callable[[], float] = time.perf_counter  # under --tp, every rank reads rank 0's
        self._runner = runner
        self._residency = pager
        self._step_rows = step_rows
        self._widths, self._host_widths = WidthControl(), WidthControl()  # DFlash's drafts, and the host's
        self._cycles: deque[_Cycle] = deque()
        self._finished_at = 0.0
        self._most = min(runner.dflash.shape.block - 1, MAX_DRAFT_TOKENS) if runner.dflash else MAX_DRAFT_TOKENS

    @property
    def running(self) -> bool:
        return bool(self._cycles)

    def start(self, jobs: Sequence[Job]) -> None:
        """Launches a cycle. The jobs must have room for a whole block."""
        overflows = self._residency.overflows
        turning = [job for job in jobs if job.context.length % PAGE == 0 and overflows(job.context.length + 1)]
        for job in turning:
            self.turn_page(job)
        self._launch(jobs, self._draft(jobs, [0] * len(jobs)), timed=not turning)

    def chain(self) -> None:
        """Launches the next cycle behind the running one, before its tokens are known, so that the GPU never waits.

        It does so only if both blocks together fit where one could, whatever the first accepts: then a wasted
        cycle leaves no more behind than a rejected block.
        """
        if len(self._cycles) != 1:
            return
        jobs, ahead = self._cycles[0].jobs, [block.count for block in self._cycles[0].blocks]
        if max(ahead) > BLOCK // 2 or (self._runner.dflash is None and any(job.proposer for job in jobs)):
            return  # n-gram look-up alone needs the very latest tokens
        blocks = self._draft(jobs, ahead)
        if all(b.after + b.count <= min(self._room(job) + 1, BLOCK) for job, b in zip(jobs, blocks, strict=True)):
            self._launch(jobs, blocks)

    def finish(self, everything: bool = False) -> Sequence[Job]:
        """Waits for the oldest cycle, if there is one, and gives its jobs their tokens."""
        if not self._cycles:
            return ()
        jobs = self._cycles[0].jobs
        strayed = self._collect(())
        if self._cycles and (strayed or everything):
            self._collect(strayed)
        return jobs

    def _launch(self, jobs: Sequence[Job], blocks: Sequence[Block], timed: bool = True) -> None:
        runner, began, graphs = self._runner, self.clock(), len(self._runner.graphs or ())
        drafting = any(block.drafts for block in blocks) or (self.always_draft and runner.dflash is not None)
        ticket = runner.start(blocks, drafting, feeding=self.draft_tokens != 0 or runner.storage.layout.scored)
        if graphs != len(runner.graphs or ()):
            self._cycles, timed = deque(replace(cycle, began=None) for cycle in self._cycles), False
        self._cycles.append(_Cycle(jobs, blocks, ticket, began if timed else None))

    def _collect(self, skipped: Sequence[Job]) -> list[Job]:
        """Gives the jobs that did not go where the device expects: they ended, or were made to take another token."""
        cycle, strayed = self._cycles.popleft(), []
        verdicts = self._runner.finish(cycle.ticket)
        before, self._finished_at = self._finished_at, self.clock()
        if cycle.began is not None:
            self._record_cost(cycle.blocks, self._finished_at - max(cycle.began, before))
        for job, block, verdict in zip(cycle.jobs, cycle.blocks, verdicts, strict=True):
            if job in skipped:
                self._runner.storage.commit(job.context, (), min(self._room(job) + 1, MAX_DRAFT_TOKENS))
                continue
            accepted = self._accept(job, verdict)
            if block.count > 1:
                (self._widths if block.drafts else self._host_widths).record_block(block.count - 1, accepted)
            if job.reason is not None or job.tokens[-accepted - 1 :] != verdict.samples[: accepted + 1]:
                strayed.append(job)
        return strayed

    def _record_cost(self, blocks: Sequence[Block], seconds: float) -> None:
        drafts, by_dflash = max(block.count for block in blocks) - 1, any(block.drafts for block in blocks)
        for widths, applies in ((self._widths, by_dflash), (self._host_widths, not by_dflash)):
            if applies or not drafts:
                widths.record_cost(len(blocks), drafts, seconds)

    def _draft(self, jobs: Sequence[Job], ahead: Sequence[int]) -> list[Block]:
        """A sequence's drafts are its proposer's if it has any, and else DFlash's. `ahead` rows are still running."""
        fixed, dflash = self.draft_tokens, self._runner.dflash
        most = min(self._most, self._step_rows // self._runner.padded(len(jobs)) - 1)
        most = most if fixed is None else min(most, fixed)
        offers, proposals = [], []
        for job, after in zip(jobs, ahead, strict=True):
            room = most if after else min(most, self._room(job))
            proposal = job.proposer.propose(job.tokens, after + room) if job.proposer and room else ()
            offers.append(len(proposal[after : after + room]) or (room if dflash else 0))
            proposals.append(proposal if len(proposal) > after else ())
        drafts, cutoff = most, 0.0
        if fixed is None:
            widths = self._widths if dflash and not all(proposals) else self._host_widths
            drafts, cutoff = widths.choose(offers), CONFIDENCE_CUTOFF
        blocks = []
        for job, after, offer, proposal in zip(jobs, ahead, offers, proposals, strict=True):
            count = min(offer, drafts)
            tokens, own = [job.tokens[-1], *proposal[: after + count]], 0 if proposal else count
            blocks.append(Block(job.context, job.sampling, tokens, own, cutoff, after))
        return blocks

    def _room(self, job: Job) -> int:
        """Drafts that fit. No block crosses a boundary where the resident pages change."""
        position, room = job.context.length, job.final_length - len(job.tokens) - 1
        boundary = position - position % PAGE + PAGE
        return min(room, boundary - position - 1) if self._residency.overflows(boundary + 1) else room

    def _accept(self, job: Job, verdict: Verdict) -> int:
        """A draft is accepted when it is the token that the target drew, so drafts cannot change the output."""
        accepted, drafts = 0, verdict.tokens[1:]
        for sample in verdict.samples:
            token = job.take(checked(sample))
            if job.reason is not None or accepted == len(drafts) or not token == sample == drafts[accepted]:
                break
            accepted += 1
        self._runner.storage.commit(job.context, verdict.tokens[: accepted + 1], len(verdict.tokens))
        job.passes += 1
        job.drafted += len(drafts)
        job.accepted += accepted
        return accepted

    def turn_page(self, job: Job) -> None:
        """Chooses the pages for the next 64 positions, whatever the draft width, so it depends on the tokens alone."""
        context, runner, scored = job.context, self._runner, self._runner.storage.layout.scored
        probe = None
        if scored and self.lookahead is not None:
            probe = Block(context, job.sampling, [job.tokens[-1], *self.lookahead.propose(job.tokens, self._most)])
        elif scored and runner.dflash is not None:
            probe = Block(context, job.sampling, job.tokens[-1:], self._most)
        if probe is not None:
            # It leaves the queries of the likely next tokens in the history, beside those of the last committed ones.
            runner.start([probe], drafting=runner.dflash is not None, probing=True)
            runner.storage.commit(context, (), probe.count)
        self._residency.open(context, context.length + 1)
        if scored:
            self._residency.choose_for_reply(context)
