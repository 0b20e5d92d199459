"""Decides each sequence's block in a cycle: whose drafts it holds, and how many."""

from dataclasses import dataclass
from itertools import takewhile

from laguna_core.engine.sequence import Sequence
from laguna_core.engine.tuning import Tuning
from laguna_core.kv.layout import Layout
from laguna_core.runner.batch import Block, Decode, Result
from laguna_core.settings import DRAFTED_ROWS, MAX_DRAFT_TOKENS
from laguna_core.speculate.ngram import Proposer
from laguna_core.speculate.width import CONFIDENCE_CUTOFF, WidthControl
from laguna_kernels.layout import PAGE, power_of_two


@dataclass(frozen=True)
class _Offer:
    """What one sequence could draft in a cycle."""

    sequence: Sequence
    after: int  # rows of its block that is still running
    proposal: tuple[int, ...]  # the host's drafts, from that block's anchor on; if there are none, DFlash drafts
    count: int


class Drafts:
    def __init__(self, layout: Layout, step_rows: int, tuning: Tuning) -> None:
        self.tuning = tuning
        self._layout = layout
        self._step_rows = step_rows
        self._dflash = layout.drafter is not None
        self._most = min(layout.drafter.block - 1, MAX_DRAFT_TOKENS) if layout.drafter else MAX_DRAFT_TOKENS
        self._dflash_widths = WidthControl()
        self._host_widths = WidthControl()
        self._decoding: set[int] = set()  # the sequences of the last cycle

    def cycle(self, sequences: tuple[Sequence, ...]) -> Decode:
        numbers = {sequence.number for sequence in sequences}
        if numbers.isdisjoint(self._decoding):
            self._dflash_widths.begin_reply()
            self._host_widths.begin_reply()
        self._decoding = numbers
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
        for sequence, block in zip(sequences, cycle.blocks, strict=True):
            if block.after + block.count > min(self.room(sequence) + 1, DRAFTED_ROWS):
                return None
        return cycle

    def room(self, sequence: Sequence) -> int:
        """Drafts that fit. A block lies either within the pool or past it."""
        position = sequence.table.length
        room = sequence.final_length - position - 2
        pool = self._layout.pool_pages * PAGE
        return min(room, pool - position - 1) if position < pool else room

    def record_cost(self, cycle: Decode, result: Result) -> None:
        drafts = max(block.count for block in cycle.blocks) - 1
        seconds = result.seconds if result.typical else None
        miss_seconds = result.experts.nanoseconds / 1e9
        if cycle.drafting or not drafts:
            self._dflash_widths.record_cost(len(cycle.blocks), drafts, seconds, miss_seconds)
        if not cycle.drafting or not drafts:
            self._host_widths.record_cost(len(cycle.blocks), drafts, seconds, miss_seconds)

    def record_block(self, block: Block, accepted: int) -> None:
        if block.count > 1:
            widths = self._dflash_widths if block.drafts or self._standing_in else self._host_widths
            widths.record_block(block.count - 1, accepted)

    @property
    def _standing_in(self) -> bool:
        """Whether the host's drafts count as DFlash's own, which is how a benchmark sets their acceptance."""
        return self._dflash and self.tuning.always_draft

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
        tuning = self.tuning
        fixed = tuning.draft_tokens
        most = min(self._layout.most_drafts, self._step_rows // power_of_two(len(sequences)) - 1)
        if fixed is not None:
            most = min(most, fixed, self._most)
        offers = [self._offer(sequence, after, most) for sequence, after in zip(sequences, ahead, strict=True)]
        counts = [offer.count for offer in offers]
        by_dflash = self._standing_in or (self._dflash and not all(offer.proposal for offer in offers))
        if by_dflash:
            counts = [min(count, self._most) for count in counts]

        cutoff = 0.0
        if fixed is None:
            widths = self._dflash_widths if by_dflash else self._host_widths
            most = widths.choose(counts)
            cutoff = CONFIDENCE_CUTOFF
        blocks = [self._block(offer, min(count, most), cutoff) for offer, count in zip(offers, counts, strict=True)]
        drafting = any(block.drafts for block in blocks) or (self._standing_in and most > 0)
        return Decode(tuple(blocks), drafting, fixed != 0, graphed=tuning.graphs)

    def _offer(self, sequence: Sequence, after: int, most: int) -> _Offer:
        room = most if after else min(most, self.room(sequence))
        proposal = self._proposal(sequence, after + room) if room else ()
        if len(proposal) > after:
            return _Offer(sequence, after, proposal, count=len(proposal[after : after + room]))
        return _Offer(sequence, after, (), count=room if self._dflash else 0)

    def _block(self, offer: _Offer, count: int, cutoff: float) -> Block:
        sequence = offer.sequence
        view = sequence.table.view()
        anchor = sequence.tokens[view.length]
        return Block(
            view=view,
            sampling=sequence.sampling,
            tokens=(anchor, *offer.proposal[: offer.after + count]),
            drafts=0 if offer.proposal else count,
            cutoff=cutoff,
            after=offer.after,
        )

    def _proposal(self, sequence: Sequence, count: int) -> tuple[int, ...]:
        first = sequence.table.length + 1
        if first < len(sequence.tokens) or sequence.proposer is None:
            return tuple(sequence.tokens[first : first + count])
        return self._propose(sequence.proposer, sequence.tokens, count)

    def _propose(self, proposer: Proposer, tokens: list[int], count: int) -> tuple[int, ...]:
        """An id outside the vocabulary would be rejected like any wrong guess, so the block ends before it."""
        vocab = self._layout.shape.vocab
        proposed = proposer.propose(tokens, count)[:count]
        return tuple(takewhile(lambda token: 0 <= token < vocab, proposed))
