"""Decides each sequence's block in a cycle: whose drafts it holds, and how many."""

from itertools import takewhile

from laguna_core.engine.sequence import Sequence
from laguna_core.engine.tuning import Tuning
from laguna_core.kv.layout import Layout
from laguna_core.runner.batch import Block, Decode, Result
from laguna_core.settings import DRAFTED_ROWS, MAX_DRAFT_TOKENS, Sampling
from laguna_core.speculate.ngram import Proposer
from laguna_core.speculate.width import CONFIDENCE_CUTOFF, WidthControl
from laguna_kernels.layout import PAGE, power_of_two


class Drafts:
    def __init__(self, layout: Layout, step_rows: int, tuning: Tuning) -> None:
        self.tuning = tuning
        self._layout = layout
        self._step_rows = step_rows
        self._dflash = layout.drafter is not None
        self._most = min(layout.drafter.block - 1, MAX_DRAFT_TOKENS) if layout.drafter else MAX_DRAFT_TOKENS
        self._widths, self._host_widths = WidthControl(), WidthControl()  # DFlash's drafts, and the host's

    def cycle(self, sequences: tuple[Sequence, ...]) -> Decode:
        return self._cycle(sequences, [0] * len(sequences))

    def cycle_after(self, sequences: tuple[Sequence, ...], running: Decode) -> Decode | None:
        """The cycle to queue behind one whose tokens are not known yet, so that the device never waits.

        There is one only if both blocks together fit where one could, whatever the first accepts: then a wasted
        cycle leaves no more behind than a rejected block.
        """
        ahead = [block.count for block in running.blocks]
        if max(ahead) > DRAFTED_ROWS // 2 or self._needs_latest_tokens(sequences):
            return None
        cycle = self._cycle(sequences, ahead)
        pairs = zip(sequences, cycle.blocks, strict=True)
        fits = all(block.after + block.count <= min(self.room(each) + 1, DRAFTED_ROWS) for each, block in pairs)
        return cycle if fits else None

    def probe(self, sequence: Sequence) -> Decode | None:
        """A pass over the likely next tokens, which leaves their queries beside those of the last committed ones."""
        view, lookahead = sequence.table.view(), self.tuning.lookahead
        if not self._layout.scored or not (lookahead or self._dflash):
            return None
        drafts = self._propose(lookahead, sequence.tokens[: view.length + 1], self._most) if lookahead else ()
        block = Block(view, Sampling(), (sequence.tokens[view.length], *drafts), 0 if lookahead else self._most)
        return Decode((block,), self._dflash, probing=True, graphed=self.tuning.graphs)

    def room(self, sequence: Sequence) -> int:
        """Drafts that fit. No block crosses a boundary where the resident pages change."""
        position = sequence.table.length
        room, boundary = sequence.final_length - position - 2, position - position % PAGE + PAGE
        return min(room, boundary - position - 1) if self._layout.overflows(boundary + 1) else room

    def record_cost(self, cycle: Decode, result: Result) -> None:
        drafts, by_dflash = max(b.count for b in cycle.blocks) - 1, any(b.drafts for b in cycle.blocks)
        missed = result.experts.nanoseconds / 1e9
        for widths, applies in ((self._widths, by_dflash), (self._host_widths, not by_dflash)):
            if applies or not drafts:
                widths.record_cost(len(cycle.blocks), drafts, result.seconds if result.typical else None, missed)

    def record_block(self, block: Block, accepted: int) -> None:
        if block.count > 1:
            (self._widths if block.drafts else self._host_widths).record_block(block.count - 1, accepted)

    def _needs_latest_tokens(self, sequences: tuple[Sequence, ...]) -> bool:
        """Look-up alone does, unless no match could be worth a draft, as when missed experts make rows dear."""
        if self._dflash or not any(sequence.proposer for sequence in sequences):
            return False
        if self.tuning.draft_tokens is not None:
            return self.tuning.draft_tokens > 0
        best_offers = [self._layout.most_drafts if sequence.proposer else 0 for sequence in sequences]
        return self._host_widths.choose(best_offers) > 0

    def _cycle(self, sequences: tuple[Sequence, ...], ahead: list[int]) -> Decode:
        """A sequence's drafts are the host's if it has any, and else DFlash's. `ahead` rows are still running."""
        tuning, fixed = self.tuning, self.tuning.draft_tokens
        most = min(self._layout.most_drafts, self._step_rows // power_of_two(len(sequences)) - 1)
        most = most if fixed is None else min(most, fixed, self._most)
        offers, proposals = [], []
        for sequence, after in zip(sequences, ahead, strict=True):
            room = most if after else min(most, self.room(sequence))
            proposal = self._proposal(sequence, after + room) if room else ()
            offers.append(len(proposal[after : after + room]) or (room if self._dflash else 0))
            proposals.append(proposal if len(proposal) > after else ())
        if by_dflash := self._dflash and (tuning.always_draft or not all(proposals)):
            offers = [min(offer, self._most) for offer in offers]
        drafts, cutoff = most, 0.0
        if fixed is None:
            drafts, cutoff = (self._widths if by_dflash else self._host_widths).choose(offers), CONFIDENCE_CUTOFF
        blocks = []
        for sequence, after, offer, proposal in zip(sequences, ahead, offers, proposals, strict=True):
            view, count = sequence.table.view(), min(offer, drafts)
            tokens = (sequence.tokens[view.length], *proposal[: after + count])
            blocks.append(Block(view, sequence.sampling, tokens, 0 if proposal else count, cutoff, after))
        drafting = any(block.drafts for block in blocks) or (tuning.always_draft and self._dflash)
        return Decode(tuple(blocks), drafting, fixed != 0 or self._layout.scored, graphed=tuning.graphs)

    def _proposal(self, sequence: Sequence, count: int) -> tuple[int, ...]:
        first = sequence.table.length + 1
        if first < len(sequence.tokens) or sequence.proposer is None:
            return tuple(sequence.tokens[first : first + count])
        return self._propose(sequence.proposer, sequence.tokens, count)

    def _propose(self, proposer: Proposer, tokens: list[int], count: int) -> tuple[int, ...]:
        """An id outside the vocabulary would be rejected like any wrong guess, so the block ends before it."""
        return tuple(takewhile(range(self._layout.shape.vocab).__contains__, proposer.propose(tokens, count)[:count]))
