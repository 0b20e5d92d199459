"""Who runs: admission against the memory plan, reuse of earlier prefills, and preemption. Integers only."""

from bisect import bisect
from collections import deque
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from laguna_core.engine.sequence import Sequence
from laguna_core.kv.context import Context
from laguna_core.kv.layout import pages_for
from laguna_core.kv.manager import KVManager
from laguna_core.kv.paging.chunks import Chunks
from laguna_core.kv.prefix_cache import PrefixCache, common_length
from laguna_core.plan.memory import Plan
from laguna_kernels.layout import BLOCK

HEADROOM = 256  # positions of reply that a sequence must have room for to start
LEAST_SHARED = 32  # tokens that make a prefix worth keeping
NEIGHBOURS = 64  # waiting sequences that are searched for a shared prefix


@dataclass(frozen=True)
class Admitted:
    sequence: Sequence
    cached: int  # tokens that need no prefill
    share_at: int  # where the prefill pauses to offer its prefix to others; 0 for nowhere


def _block_end(sequence: Sequence) -> int:
    return min(sequence.context.length + BLOCK, sequence.final_length)


def _first_room(sequence: Sequence) -> int:
    return min(len(sequence.tokens) + HEADROOM, sequence.final_length)


class Queues:
    """Sequences start in the order they came. One prefills at a time, between the decode steps of the others."""

    def __init__(self, kv: KVManager, chunks: Chunks, plan: Plan) -> None:
        self.waiting: deque[Sequence] = deque()
        self.prefilling: Admitted | None = None
        self.decoding: list[Sequence] = []
        self.swapped: list[Sequence] = []
        self.prefixes = PrefixCache(kv, plan.host_parts["shared prefixes"])
        self._kv = kv
        self._chunks = chunks
        self._swap_budget = plan.host_parts["suspended rows"]  # bytes
        self._cheap_pages = plan.experts.cheap_pages if plan.experts else plan.pages
        self._idle: list[Context] = []  # chats' contexts between their turns
        self._last_prompt: list[int] = []
        self._blocked = False  # nothing was freed since the next sequence last failed to fit

    def admit(self) -> None:
        if self._blocked:
            return
        while self.swapped and self._allocate(self.swapped[0], final=0):
            self.decoding.append(self.swapped.pop(0))
        if self.swapped:
            self._blocked = True
        elif self.waiting and self.prefilling is None:
            self._blocked = not self._start(self.waiting[0])
        assert not self._blocked or self.decoding or self.prefilling, "the plan has room for any one request"

    def reserve(self) -> tuple[Sequence, ...]:
        """Those that decode now, each with room for a block. When pages run out, the newest gives way."""
        ready = [sequence for sequence in list(self.decoding) if self._make_room(sequence)]
        return tuple(sequence for sequence in ready if sequence in self.decoding)

    def steady(self) -> bool:
        """Whether the same sequences decode again, with nobody joining or giving way. It reserves their room."""
        if self.prefilling is not None or (not self._blocked and (self.waiting or self.swapped)):
            return False
        kv, ends = self._kv, [(each.context, _block_end(each)) for each in self.decoding]
        return bool(ends) and all(kv.reserve(*end) and kv.reserve_host(*end) for end in ends)

    def prefilled(self) -> None:
        assert self.prefilling is not None
        self.decoding.append(self.prefilling.sequence)
        self.prefilling = None

    def retire(self, sequence: Sequence) -> None:
        for queue in (self.decoding, self.swapped, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        if self.prefilling is not None and sequence is self.prefilling.sequence:
            self.prefilling = None
        if not sequence.chat:
            self._kv.free(sequence.context)
        elif sequence.context not in self._idle:
            self._idle.append(sequence.context)
        self._blocked = False

    def adopt(self, context: Context, positions: int) -> None:
        """Allocates for an empty context that is about to be filled from a file. No request may be running."""
        while not self._kv.allocate(context, positions, positions):
            freed = self._drop_idle() or self.prefixes.evict(paged_only=True)
            assert freed, "the plan has room for any one context"
        self._idle.append(context)

    def forget(self, context: Context) -> None:
        if context in self._idle:
            self._idle.remove(context)
        self._kv.free(context)
        self._blocked = False

    def _make_room(self, sequence: Sequence) -> bool:
        kv, wanted = self._kv, _block_end(sequence)
        while sequence in self.decoding and not kv.reserve(sequence.context, wanted):
            if not self._drop_idle():
                self._swap_out(self.decoding[-1])
        while sequence in self.decoding and not kv.reserve_host(sequence.context, wanted):
            if self.prefixes.evict(paged_only=True) or self._drop_idle():
                continue
            if self.prefilling is not None and self.prefilling.sequence.context.host_pages:
                return False  # the one to give way may be that prompt, once it has been read
            holders = [each for each in (*self.decoding, *self.swapped) if each.context.host_pages or each is sequence]
            self._restart(max((each for each in holders if not each.chat), key=attrgetter("number")))
        return sequence in self.decoding

    def _swap_out(self, sequence: Sequence) -> None:
        """A chat's context cannot be computed again from its request, so it alone may pass the budget."""
        size = sum(self._kv.swap_bytes(each.context) for each in (sequence, *self.swapped))
        if size > self._swap_budget and not sequence.chat:
            self._restart(sequence)
            return
        self.decoding.remove(sequence)
        self._kv.swap_out(sequence.context)
        self.swapped.insert(0, sequence)
        self._blocked = False

    def _restart(self, sequence: Sequence) -> None:
        """Frees all that a sequence has, when the host has no room for it either. It is the next to start."""
        self.retire(sequence)
        self.waiting.insert(bisect(self.waiting, sequence.number, key=attrgetter("number")), sequence)

    def _start(self, sequence: Sequence) -> bool:
        kv, context, share_at = self._kv, sequence.context, 0
        pinned = kv.layout.pinnable(pages_for(sequence.system_tokens))
        if sequence.chat:
            if context in self._idle:
                self._idle.remove(context)
            if not self._allocate(sequence, sequence.final_length):
                self._idle.append(context)  # or the running requests could wait for its pages for ever
                return False
            kv.rewind(context, self._resume_position(sequence))
        else:
            self.prefixes.fill(context, sequence.tokens, self._chunks.reusable(sequence.prompt_length), pinned)
            if not self._allocate(sequence, _first_room(sequence)):
                kv.free(context)
                return False
            share_at = self._shared_length(sequence)
        kv.pin(context, pinned)
        share_at *= share_at >= context.length + LEAST_SHARED
        self.prefilling = Admitted(self.waiting.popleft(), context.length, share_at)
        return True

    def _allocate(self, sequence: Sequence, final: int) -> bool:
        """Host pages are taken for `final` positions now, and for the rest as the reply grows."""
        context, alone = sequence.context, not self.decoding and self.prefilling is None
        if not self._affordable(sequence):
            return False
        while not self._kv.allocate(context, _first_room(sequence), final):
            if not (self._drop_idle() or (alone and self.prefixes.evict(paged_only=True))):
                return False
        return True

    def _affordable(self, sequence: Sequence) -> bool:
        """Beside others, it may take only pages that cost few experts, or a quarter of what the longest has."""
        sizes = [len(each.context.pages) + len(each.context.window_pages) for each in self.decoding]
        wanted = sum(sizes) + self._kv.lacking(sequence.context, _first_room(sequence))
        return wanted <= max(self._cheap_pages, 5 * max(sizes, default=wanted) // 4)

    def _drop_idle(self) -> bool:
        """An idle chat gives way to a request that needs its room; its next turn prefills again."""
        if not self._idle:
            return False
        self._kv.free(self._idle.pop(0))
        return True

    def _resume_position(self, sequence: Sequence) -> int:
        context, length = sequence.context, sequence.prompt_length
        common = common_length(context.tokens, sequence.tokens)
        if common < length or length <= self._chunks.pool:
            return min(common, length - 1)
        # The same paged prompt again: its whole last chunk must choose the pages, as it did before.
        earlier = (each.position for each in context.checkpoints if each.position < length)
        return max([self._chunks.question(length), *earlier])

    def _shared_length(self, sequence: Sequence) -> int:
        """The longest prefix that the prompt has in common with one close to it."""
        prompt, reusable = sequence.prompt, self._chunks.reusable
        others = [self._last_prompt, *(other.prompt for other in islice(self.waiting, 1, NEIGHBOURS))]
        self._last_prompt = prompt
        lengths = [min(common_length(prompt, other), reusable(len(other))) for other in others]
        return self._chunks.floor(min(max(lengths), reusable(len(prompt))))
