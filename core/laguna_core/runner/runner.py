"""Launches a batch on the device and later gives its result. It knows nothing of requests."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from laguna_core.kv.commands import PagingCommand, Resize, TableCommand
from laguna_core.kv.paging.policy import Pager
from laguna_core.kv.storage import Storage
from laguna_core.model.forward import LayerHook, Target
from laguna_core.platform.device import Timeline
from laguna_core.platform.graphs import Graphs
from laguna_core.runner.batch import Batch, Decode, Misses, Prefill, Result, Verified
from laguna_core.runner.buffers import Buffers
from laguna_core.runner.packing import GRAPH_ROWS, Packer, final_rows
from laguna_core.runner.steering import Scores, Steering
from laguna_core.settings import MAX_CONCURRENCY
from laguna_core.speculate.dflash import DFlash
from laguna_kernels.layout import MAX_CHUNKS, PAGE, CycleBuffers, Rows, power_of_two


@dataclass(frozen=True)
class _Launched:
    verified: Callable[[], tuple[Verified, ...]]
    next_tokens: Tensor | None
    began: float
    typical: bool
    scores: Scores = list


class Runner:
    def __init__(self, target: Target, dflash: DFlash | None, storage: Storage, graphs: Graphs | None) -> None:
        self.target = target
        self.dflash = dflash
        self.storage = storage
        self.graphs = graphs
        self.ops = storage.ops
        self.experts = target.stack.experts
        self.counts = Misses()  # since the start
        self.pager = Pager(storage, target.stack.group)
        self._timeline = Timeline(self.ops.device)
        self._buffers: dict[tuple[int, int], Buffers] = {}
        self._carry = torch.zeros(MAX_CONCURRENCY, 2, dtype=torch.int32, device=self.ops.device)
        self.steering = Steering(target, self._carry)
        self._scores: Scores = list  # of the latest chunk
        self._launched: deque[_Launched] = deque()
        self.packer = Packer(storage.layout, len(storage.slots), self.ops.device)
        self._next_tokens = torch.zeros(MAX_CHUNKS, dtype=torch.int32, device=self.ops.device)
        self._last_chunk = self._timeline.mark()
        self._ended = 0.0

    def launch(self, batch: Batch) -> None:
        """Queues the batch's work. One that has a cycle or a chunk needs one call of `result`, in order."""
        if batch.draw:
            return self.steering.draw(batch.draw)
        began, graphs, self._scores = time.perf_counter(), len(self.graphs or ()), list
        for command in batch.commands:
            if isinstance(command, Decode):
                self.decode(command)
            elif isinstance(command, Resize):
                if self.experts is not None:
                    self.experts.make_room(command.pages)
            elif isinstance(command, PagingCommand):
                self.pager.apply(command)
            else:
                self.storage.apply(command)
        if batch.decode or batch.prefill:
            verified = self.decode(batch.decode) if batch.decode else tuple
            tokens = self.prefill(*batch.prefill)[1] if batch.prefill else None
            quick = all(isinstance(each, TableCommand) for each in batch.commands)
            typical = quick and tokens is None and graphs == len(self.graphs or ())
            wanted = tokens if batch.decode or any(chunk.last for chunk in batch.prefill) else None
            self._launched.append(_Launched(verified, wanted, began, typical, self._scores))
        elif self.experts is not None:
            self.experts.hot_set.save(self.experts.uses)

    def result(self) -> Result:
        """The one host sync of a step. It does not wait for a chunk that more of its prompt follows, unless replies
        run beside it: their next tokens would wait for that pass and for the prompt's last."""
        launched = self._launched.popleft()
        verified = launched.verified()
        tokens = () if launched.next_tokens is None else tuple(launched.next_tokens.tolist())
        scores = tuple(launched.scores())
        before, self._ended = self._ended, time.perf_counter()
        earlier, self.counts = self.counts, Misses(*self.experts.read_counts()) if self.experts else self.counts
        misses = self.counts.since(earlier)
        seconds = self._ended - max(launched.began, before)
        return Result(verified, tokens, seconds, launched.typical, misses, scores)

    def wait(self) -> None:
        self._timeline.mark()()

    def close(self) -> None:
        """Ends any other processes that it stands for."""

    def decode(self, cycle: Decode) -> Callable[[], tuple[Verified, ...]]:
        """Launches a cycle, and gives a function that waits for its tokens. Graphs exist for powers of two."""
        graphs = self.graphs if cycle.graphed else None
        size = len(cycle.blocks), max(block.count for block in cycle.blocks)
        if graphs is not None:
            size = power_of_two(size[0]), power_of_two(size[1])
        if size not in self._buffers:
            self._buffers[size] = Buffers(*size, self.ops.device)
        buffers = self._buffers[size]
        turn, work = buffers.write(cycle.blocks), partial(self.run_cycle, buffers.device, cycle)

        def run(part: str, work: Callable[[], object]) -> None:
            if graphs is None:
                work()
            else:
                graphs.run((size, cycle.drafting and part != "verify", cycle.feeding, cycle.probing, part), work)

        if cycle.steered:
            draft, verify = partial(self._draft, buffers.device, cycle), partial(self._verify, buffers.device, cycle)
            return self.steering.begin(buffers, turn, len(cycle.blocks), run, draft, verify)
        run("whole", work)
        buffers.waits.append(wait := self._timeline.mark())

        def verified() -> tuple[Verified, ...]:
            wait()
            return buffers.read(turn, len(cycle.blocks))

        return verified

    def run_cycle(self, buffers: CycleBuffers, cycle: Decode) -> None:
        """What a graph holds."""
        ops, rows, storage = self.ops, buffers.rows, self.storage
        self._draft(buffers, cycle)
        if cycle.probing:
            caches = storage.caches[: storage.layout.full_layers[-1] + 1]
            self.target.stack.forward(self.target.embed(buffers.tokens), rows, caches)
        else:
            ops.sample(self.target.logits(self.forward(buffers.tokens, rows, cycle.feeding)), rows, buffers.samples)
        ops.end_cycle(buffers, self._carry)
        if self.experts is not None:
            self.experts.publish_counts()

    def _draft(self, buffers: CycleBuffers, cycle: Decode) -> None:
        self.ops.begin_cycle(buffers, self._carry, self.dflash.shape.mask_token if self.dflash else 0)
        if cycle.drafting:
            assert self.dflash is not None
            logits = self.dflash.logits(self.target, buffers.masked, buffers.rows, self.storage.drafter_caches)
            self.ops.propose(logits, buffers.rows, buffers.tokens)

    def _verify(self, buffers: CycleBuffers, cycle: Decode) -> Tensor:
        """A steered cycle's pass, up to its hidden states."""
        hidden = self.forward(buffers.tokens, buffers.rows, cycle.feeding)
        if self.experts is not None:
            self.experts.publish_counts()
        return hidden

    def prefill(self, *chunks: Prefill) -> tuple[Tensor | None, Tensor]:
        """Launches one pass over the chunks. Gives its hidden states, unless a graph ran it, and each next token.

        It waits only for the pass before this one, so the host prepares the next while this one runs.
        """
        first, blocks, hidden = chunks[0], [chunk.block for chunk in chunks], None
        on_queries = partial(self.pager.choose_for_chunk, first.block.view, first.last) if first.choosing else None

        def work() -> Tensor:
            hidden, out = self.forward(packed.tokens, packed.rows, True, on_queries), self._next_tokens
            if first.steer is None:
                self.ops.sample(self.target.logits(hidden.index_select(0, packed.ends)), packed.last, out)
            else:
                self._scores = self.steering.chunk(hidden, packed.last, first.steer, out[:1])
            return hidden

        rows = sum(block.count for block in blocks)
        with self.experts.prefilling(rows, chunks[-1].last) if self.experts else nullcontext(False) as streaming:
            plain = first.graphed and not (streaming or first.choosing or first.steer)
            room = self.packer.room_for(blocks) if plain and self.graphs is not None else None
            packed = self.packer.pack(blocks, room)
            if room is None or self.graphs is None:
                hidden = work()
            else:
                self.graphs.run(room, work)
        before, self._last_chunk = self._last_chunk, self._timeline.mark()
        before()
        return hidden, self._next_tokens[: len(chunks)]

    def forward(self, tokens: Tensor, rows: Rows, feeding: bool, on_queries: LayerHook | None = None) -> Tensor:
        residual, stack, windows = self.target.embed(tokens), self.target.stack, self.storage.drafter_caches
        if self.dflash is None or not feeding:
            return stack.forward(residual, rows, self.storage.caches, on_queries)
        tapped = rows
        if len(rows.chunks) == 1 and rows.total > GRAPH_ROWS[-1]:  # the drafter's windows keep only its end
            tapped = final_rows(rows, max(window.table.shape[1] for window in windows) * PAGE)
        taps, on_output = self.dflash.tap(tapped.total)
        hidden = stack.forward(residual, rows, self.storage.caches, on_queries, on_output)
        self.dflash.extend(taps, tapped, windows)
        return hidden
