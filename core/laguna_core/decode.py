"""One decode step for every running sequence: page, draft, verify, accept and commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from laguna_core.errors import EngineError
from laguna_core.kv.residency import Residency
from laguna_core.request import Job
from laguna_core.runner import Block, Board, Runner, Verdict
from laguna_core.settings import MAX_DRAFT_TOKENS
from laguna_core.speculate.ngram import Proposer
from laguna_core.speculate.width import CONFIDENCE_CUTOFF, WidthControl
from laguna_kernels.layout import PAGE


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
    board: Board
    began: float | None  # None when a graph was captured, which says nothing about the cost of a cycle


class Decoder:
    def __init__(self, runner: Runner, residency: Residency, step_rows: int, draft_tokens: int | None) -> None:
        self.draft_tokens = draft_tokens  # None adapts
        self.always_draft = False  # run DFlash even when a proposer replaces its drafts, to time the whole cycle
        self.lookahead: Proposer | None = None  # replaces DFlash's drafts in the paging probe, for benchmarks
        self._runner = runner
        self._residency = residency
        self._step_rows = step_rows
        self._widths, self._host_widths = WidthControl(), WidthControl()  # DFlash's drafts, and the host's
        self._cycle: _Cycle | None = None
        self._most = min(runner.dflash.shape.block - 1, MAX_DRAFT_TOKENS) if runner.dflash else MAX_DRAFT_TOKENS

    @property
    def running(self) -> bool:
        return self._cycle is not None

    def start(self, jobs: Sequence[Job]) -> None:
        """Launches a cycle. The jobs must have room for a whole block."""
        for job in jobs:
            if job.context.length % PAGE == 0 and self._residency.overflows(job.context.length + 1):
                self._turn_page(job)
        runner, began = self._runner, time.perf_counter()
        blocks, graphs = self._draft(jobs), len(runner.graphs or ())
        drafting = any(block.drafts for block in blocks) or (self.always_draft and runner.dflash is not None)
        board = runner.start(blocks, drafting, feeding=self.draft_tokens != 0 or runner.store.geometry.scored)
        self._cycle = _Cycle(jobs, blocks, board, began if graphs == len(runner.graphs or ()) else None)

    def finish(self) -> Sequence[Job]:
        """Waits for the cycle, if there is one, and gives its jobs their tokens."""
        cycle, self._cycle = self._cycle, None
        if cycle is None:
            return ()
        verdicts = self._runner.finish(cycle.board, len(cycle.jobs))
        if cycle.began is not None:
            drafts, seconds = max(block.count for block in cycle.blocks) - 1, time.perf_counter() - cycle.began
            plain, by_dflash = not drafts, any(block.drafts for block in cycle.blocks)
            for widths, applies in ((self._widths, by_dflash), (self._host_widths, not by_dflash)):
                if plain or applies:
                    widths.record_cost(len(cycle.jobs), drafts, seconds)
        for job, block, verdict in zip(cycle.jobs, cycle.blocks, verdicts, strict=True):
            accepted = self._accept(job, verdict)
            if block.count > 1:
                (self._widths if block.drafts else self._host_widths).record_block(block.count - 1, accepted)
        return cycle.jobs

    def _draft(self, jobs: Sequence[Job]) -> list[Block]:
        """A sequence's drafts are its proposer's if it has any, and else DFlash's."""
        fixed, dflash = self.draft_tokens, self._runner.dflash
        most = min(self._most, self._step_rows // self._runner.padded(len(jobs)) - 1)
        most = most if fixed is None else min(most, fixed)
        offers, proposals = [], []
        for job in jobs:
            room = min(most, self._room(job))
            proposal = job.proposer.propose(job.tokens, room)[:room] if job.proposer and room else ()
            offers.append(len(proposal) or (room if dflash else 0))
            proposals.append(proposal)
        drafts, cutoff = most, 0.0
        if fixed is None:
            widths = self._widths if dflash and not all(proposals) else self._host_widths
            drafts, cutoff = widths.choose(offers), CONFIDENCE_CUTOFF
        blocks = []
        for job, offer, proposal in zip(jobs, offers, proposals, strict=True):
            tokens = [job.tokens[-1], *proposal[:drafts]]
            blocks.append(Block(job.context, job.sampling, tokens, 0 if proposal else min(offer, drafts), cutoff))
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
            if job.reason is not None or accepted == len(drafts) or token != drafts[accepted]:
                break
            accepted += 1
        self._runner.store.commit(job.context, verdict.tokens[: accepted + 1], len(verdict.tokens))
        job.passes += 1
        job.drafted += len(drafts)
        job.accepted += accepted
        return accepted

    def _turn_page(self, job: Job) -> None:
        """Chooses the pages for the next 64 positions, whatever the draft width, so it depends on the tokens alone."""
        context, runner, scored = job.context, self._runner, self._runner.store.geometry.scored
        probe = None
        if scored and self.lookahead is not None:
            probe = Block(context, job.sampling, [job.tokens[-1], *self.lookahead.propose(job.tokens, self._most)])
        elif scored and runner.dflash is not None:
            probe = Block(context, job.sampling, job.tokens[-1:], self._most)
        if probe is not None:
            # It leaves the queries of the likely next tokens in the history, beside those of the last committed ones.
            runner.cycle([probe], drafting=runner.dflash is not None)
            runner.store.commit(context, (), probe.count)
        self._residency.open(context, context.length + 1)
        if scored:
            self._residency.choose_for_reply(context)
