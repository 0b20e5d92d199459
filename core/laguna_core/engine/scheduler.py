"""Turns the queues into one frozen batch, and keeps the contexts in step with what the batch did. Integers only."""

from dataclasses import dataclass

from laguna_core.engine.drafts import Drafts, Tuning
from laguna_core.engine.queues import PACKED_ROWS, Admitted, Queues
from laguna_core.engine.sequence import Sequence
from laguna_core.kv.commands import Command
from laguna_core.kv.layout import Layout
from laguna_core.kv.manager import KVManager
from laguna_core.kv.paging.chunks import Chunks
from laguna_core.plan.plan import Plan
from laguna_core.runner.batch import Batch, Block, Decode, Prefill
from laguna_core.runner.packing import most_staged
from laguna_kernels.chunks import SEGMENT
from laguna_kernels.layout import PAGE, Chunk

BRIEF_ROWS = 2048  # the most in a pass that running replies wait for
EVEN_CONTEXT = 20_000  # where a row's attention takes as long as the rest of its work
LONGEST_QUESTION = 1024  # tokens at the end of a long message that can change without it all being prefilled again


@dataclass(frozen=True)
class Scheduled:
    """A batch, and whose its blocks are."""

    batch: Batch
    decoding: tuple[Sequence, ...] = ()
    prefilling: tuple[Admitted, ...] = ()


class Scheduler:
    def __init__(self, layout: Layout, plan: Plan, tuning: Tuning) -> None:
        self._plan = plan
        self._prompted: list[Sequence] = []  # their prompts are kept by the next batch, so that no first token waits
        self.kv = KVManager(layout, plan.slots, plan.pages, plan.host_pages)
        self.chunks = Chunks(plan.kv_pool_tokens, plan.chunk)
        self.queues = Queues(self.kv, self.chunks, plan)
        self.drafts = Drafts(layout, plan.step_rows, tuning)

    def schedule(self) -> Scheduled:
        """One cycle for all running sequences, and one pass over prompts. Nothing may be running on the device."""
        while self._prompted:
            self.queues.keep(self._prompted.pop())
        self.queues.admit()
        decoding = self.queues.reserve()
        commands = [command for sequence in decoding for command in self.turn_page(sequence)]
        decode = self.drafts.cycle(decoding) if decoding else None
        ends = self._chunk_ends(bool(decoding))
        admitted = tuple(self.queues.prefilling[: len(ends)])
        prefill = tuple(map(self._chunk, admitted, ends))
        return Scheduled(Batch((*commands, *self.kv.take_commands()), decode, prefill), decoding, admitted)

    def schedule_after(self, running: Scheduled) -> Scheduled | None:
        """The cycle that can be queued behind a running one, if there is one."""
        if running.batch.decode is None or not self.queues.steady():
            return None
        decode = self.drafts.cycle_after(running.decoding, running.batch.decode)
        return Scheduled(Batch(tuple(self.kv.take_commands()), decode), running.decoding) if decode else None

    def turn_page(self, sequence: Sequence) -> list[Command | Decode]:
        """At a page boundary past the pool, chooses the pages for the next 64 positions, from the tokens alone."""
        kv, context = self.kv, sequence.context
        if context.length % PAGE or not kv.layout.overflows(context.length + 1):
            return []
        commands: list[Command | Decode] = [*kv.take_commands()]
        if probe := self.drafts.probe(sequence):
            commands.append(probe)
            kv.commit(context, (), probe.blocks[0].count)
        kv.choose_for_reply(context, context.length + 1)
        return commands

    def commit_wasted(self, sequence: Sequence) -> None:
        """For a block that was queued behind one that ended otherwise than the device assumed."""
        self.kv.commit(sequence.context, (), min(self.drafts.room(sequence) + 1, self.kv.layout.most_drafts))

    def commit_chunk(self, admitted: Admitted, chunk: Prefill) -> None:
        kv, sequence, context = self.kv, admitted.sequence, admitted.sequence.context
        kv.commit(context, chunk.block.tokens, chunk.block.count)
        paged = kv.layout.overflows(context.length)
        if chunk.last and kv.layout.scored:
            # A reply that goes on in its own context keeps its question.
            if not sequence.reply_tokens or admitted.cached < sequence.prompt_length - sequence.reply_tokens:
                kv.keep_question(context)
            # Choose once more, now that every layer has seen the question. At a boundary, decoding turns the page.
            if paged and context.length % PAGE:
                kv.choose_for_reply(context, context.length)
        if context.length in admitted.pauses:
            self.queues.keep(sequence, branch=True)
        elif chunk.last and not paged:
            self._prompted.append(sequence)
        if chunk.last:
            if sequence.chat and not paged:
                kv.checkpoint(context)
            self.queues.prefilled(admitted)

    def _chunk_ends(self, replies_wait: bool) -> list[int]:
        """For as many prompts, from the first, as share the next pass."""
        layout, chunks, room = self.kv.layout, list[Chunk](), min(self.chunks.size, PACKED_ROWS)
        # Where experts stream, every pass reads them all, so short ones would cost more than the wait.
        if brief := replies_wait and self._plan.experts_on_gpu(self.kv.pages.extent) == 1:
            room = min(room, BRIEF_ROWS)
        for admitted in self.queues.prefilling:
            sequence, view = admitted.sequence, admitted.sequence.context.view()
            start = view.length
            end = min([self.chunks.end(start, sequence.prompt_length), *(at for at in admitted.pauses if at > start)])
            paged = layout.overflows(end)
            if chunks or (brief and not paged):
                end = min(end, start + max(room * EVEN_CONTEXT // (EVEN_CONTEXT + start * brief), PAGE))
            chunk, alone = Chunk(view.slot, start, end - start, view.shift), paged or sequence.sampling.steered
            if chunks and (alone or most_staged([*chunks, chunk], layout) > SEGMENT):
                break
            chunks.append(chunk)
            room -= chunk.count
            if alone or room < PAGE or end < sequence.prompt_length:
                break
        return [chunk.start + chunk.count for chunk in chunks]

    def _chunk(self, admitted: Admitted, end: int) -> Prefill:
        kv, sequence, context = self.kv, admitted.sequence, admitted.sequence.context
        start, length = context.length, sequence.prompt_length
        paged = kv.layout.overflows(end)
        retry_starts_here = paged and end == length  # it must choose its pages with this whole chunk again
        another_question_starts_here = admitted.cached < start <= length - LONGEST_QUESTION < end
        if sequence.chat and (retry_starts_here or another_question_starts_here):
            kv.checkpoint(context)
        if paged:
            kv.evict(context, end)
            kv.expect_queries(context, end)
        block = Block(context.view(), sequence.sampling, tuple(sequence.tokens[start:end]))
        return Prefill(
            block, last=end == length, choosing=paged and kv.layout.scored, graphed=self.drafts.tuning.graphs
        )
