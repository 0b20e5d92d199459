"""Who runs: admission against the memory plan, reuse of earlier prefills, and preemption. Integers only."""

from bisect import bisect
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from laguna_core.engine.sequence import Sequence
from laguna_core.kv.context import Context
from laguna_core.kv.layout import pages_for
from laguna_core.kv.manager import KVManager
from laguna_core.kv.paging.chunks import Chunks
from laguna_core.kv.prefix_cache import Match, PrefixCache, common_length
from laguna_core.plan.plan import Plan
from laguna_kernels.layout import BLOCK, MAX_CHUNKS

HEADROOM = 256  # positions of reply that a sequence must have room for to start
LEAST_SHARED = 32  # tokens that make a prefix worth keeping
PACKED_ROWS = 4096  # the most in a pass that several prompts share
NEIGHBOURS = 64  # waiting sequences that are searched for a shared prefix


@dataclass(frozen=True)
class Admitted:
    sequence: Sequence
    cached: int  # tokens that need no prefill
    pauses: tuple[int, ...] = ()  # where its prefill stops to offer a prefix that others share


def _block_end(sequence: Sequence) -> int:
    return min(sequence.context.length + BLOCK, sequence.final_length)


def _first_room(sequence: Sequence) -> int:
    return min(len(sequence.tokens) + HEADROOM, sequence.final_length)


class Queues:
    """Sequences start in the order they came. Prompts are prefilled between the decode steps of the others."""

    def __init__(self, kv: KVManager, chunks: Chunks, plan: Plan) -> None:
        self.waiting: deque[Sequence] = deque()
        self.prefilling: list[Admitted] = []
        self.decoding: list[Sequence] = []
        self.swapped: list[Sequence] = []
        self._kv = kv
        self._chunks = chunks
        self._swap_budget = plan.host.kv // 4  # bytes
        self._cheap_pages = plan.experts.cheap_pages if plan.experts else plan.pages
        self.prefixes = PrefixCache(kv, plan.host.kv // 2, min(self._cheap_pages, plan.pages))
        self._idle: list[Context] = []  # chats' contexts between their turns
        self._last_started: list[Sequence] = []
        self._blocked = False  # nothing was freed since the next sequence last failed to fit

    def admit(self) -> None:
        if self._blocked:
            return
        while self.swapped and self._affordable(self.swapped[0]) and self._allocate(self.swapped[0], final=0):
            self.decoding.append(self.swapped.pop(0))
        self._blocked = bool(self.swapped)
        while self.waiting and not self._blocked and self._pass_has_room(self.waiting[0].cache_salt):
            self._blocked = not self._start(self.waiting[0])
        assert not self._blocked or self.decoding or self.prefilling, "the plan has room for any one request"

    def reserve(self) -> tuple[Sequence, ...]:
        """Those that decode now, each with room for a block. When pages run out, the newest gives way."""
        ready = [sequence for sequence in list(self.decoding) if self._make_room(sequence)]
        return tuple(sequence for sequence in ready if sequence in self.decoding)

    def steady(self) -> bool:
        """Whether the same sequences decode again, with nobody joining or giving way. It reserves their room."""
        if self.prefilling or (not self._blocked and (self.waiting or self.swapped)):
            return False
        kv, ends = self._kv, [(each.context, _block_end(each)) for each in self.decoding]
        return bool(ends) and all(self._reserve(*end) and kv.reserve_host(*end) for end in ends)

    def prefilled(self, admitted: Admitted) -> None:
        self.prefilling.remove(admitted)
        self.decoding.append(admitted.sequence)

    def keep(self, sequence: Sequence, branch: bool = False, final: bool = False) -> None:
        """Offers its context to the prefix cache, if the request asks for that much to be kept."""
        context, length = sequence.context, sequence.context.length
        exact = context.exact and length <= sequence.prompt_length
        if context.shuffled:  # past the pool, only the ends of the fixed chunks are the same in any longer prompt
            exact &= length == min(self._chunks.floor(length), self._chunks.reusable(sequence.prompt_length))
        wanted = branch or sequence.cache == "replies" or (sequence.cache == "prompts" and exact)
        if wanted and context.slot is not None and length >= LEAST_SHARED and not sequence.chat:
            self.prefixes.offer(context, sequence.cache_salt, exact, branch, final)

    def retire(self, sequence: Sequence) -> None:
        for queue in (self.decoding, self.swapped, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self.prefilling = [each for each in self.prefilling if each.sequence is not sequence]
        if not sequence.chat:
            self.keep(sequence, final=True)
            self._kv.free(sequence.context)
        elif sequence.context not in self._idle:
            self._idle.append(sequence.context)
        self._blocked = False

    def adopt(self, context: Context, positions: int) -> None:
        """Allocates for an empty context that is about to be filled from a file. No request may be running."""
        while not self._kv.allocate(context, positions, positions):
            freed = self._give_way() or self.prefixes.drop(paged_only=True)
            assert freed, "the plan has room for any one context"
        self._idle.append(context)

    def forget(self, context: Context) -> None:
        if context in self._idle:
            self._idle.remove(context)
        self._kv.free(context)
        self._blocked = False

    def _running(self) -> list[Sequence]:
        return [*self.decoding, *(each.sequence for each in self.prefilling)]

    def _pass_has_room(self, salt: str) -> bool:
        """For one more prompt, which must also wait for any prefix that is about to be offered."""
        unread = sum(each.sequence.prompt_length - each.sequence.context.length for each in self.prefilling)
        sharing = [each for each in self.prefilling if each.sequence.cache_salt == salt]
        offers = any(pause > each.sequence.context.length for each in sharing for pause in each.pauses)
        return unread < min(self._chunks.size, PACKED_ROWS) and len(self.prefilling) < MAX_CHUNKS and not offers

    def _reserve(self, context: Context, positions: int) -> bool:
        if lacking := self._kv.lacking(context, positions):
            self.prefixes.make_room(lacking)
        return not lacking or self._kv.reserve(context, positions)

    def _give_way(self) -> bool:
        """Frees pages that no running sequence needs."""
        return self.prefixes.make_room(0, shared_too=True) or self._drop_idle()

    def _make_room(self, sequence: Sequence) -> bool:
        kv, wanted = self._kv, _block_end(sequence)
        while sequence in self.decoding and not self._reserve(sequence.context, wanted):
            if not self._give_way():
                self._swap_out(self.decoding[-1])
        while sequence in self.decoding and not kv.reserve_host(sequence.context, wanted):
            if self.prefixes.drop(paged_only=True) or self._drop_idle():
                continue
            if any(each.sequence.context.host_pages for each in self.prefilling):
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
        kv, context, match = self._kv, sequence.context, Match()
        pinned, exact = kv.layout.pinnable(pages_for(sequence.system_tokens)), sequence.cache != "replies"
        if context.slot is None and not kv.slots.free and not self._idle:
            return False
        if empty := context.slot is None and not context.length:
            limit = self._chunks.reusable(sequence.prompt_length) if exact else sequence.prompt_length - 1
            match = self.prefixes.find(sequence.prompt, sequence.cache_salt, limit * sequence.reuses, pinned, exact)
        if not self._affordable(sequence, match.shared_pages):
            return False
        if idle := context in self._idle:
            self._idle.remove(context)
        while match.prefix and not self.prefixes.fill(context, match) and self._drop_idle():
            pass
        context.rewinds, waits = sequence.chat, match.prefix and not context.length and self._running()
        if waits or not self._allocate(sequence, sequence.final_length if sequence.chat else _first_room(sequence)):
            if empty:
                kv.free(context)
            if idle:
                self._idle.append(context)  # or the running requests could wait for its pages for ever
            return False
        if not empty:
            kv.rewind(context, self._resume_position(sequence) * sequence.reuses)
        kv.pin(context, pinned)
        pauses = () if sequence.chat else self._pauses(sequence, match.common)
        self.prefilling.append(Admitted(self.waiting.popleft(), context.length, pauses))
        return True

    def _allocate(self, sequence: Sequence, final: int) -> bool:
        """Host pages are taken for `final` positions now, and for the rest as the reply grows."""
        context, room, alone = sequence.context, _first_room(sequence), not self._running()
        self.prefixes.make_room(self._kv.lacking(context, room))
        while not self._kv.allocate(context, room, final):
            short = self._kv.lacking(context, room) > self._kv.pages.free
            if not (
                (self._give_way() if short else self._drop_idle()) or (alone and self.prefixes.drop(paged_only=True))
            ):
                return False
        return True

    def _affordable(self, sequence: Sequence, shared: Iterable[int] = ()) -> bool:
        """Beside others, it may take only pages that cost few experts, or a quarter of what the longest has."""
        if not self._running() or self._cheap_pages >= self._kv.pages.count:
            return True
        running = [[*each.context.pages, *each.context.window_pages] for each in self._running()]
        taken = set[int]().union(*running)
        wanted = len(taken) + self._kv.lacking(sequence.context, _first_room(sequence)) - len(taken & {*shared})
        return wanted <= max(self._cheap_pages, 5 * max(map(len, running)) // 4)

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

    def _pauses(self, sequence: Sequence, common: int) -> tuple[int, ...]:
        """The end of what the prompt has in common with a kept prefix or a prompt near it, and of its system prompt."""
        prompt, reusable = sequence.prompt, self._chunks.reusable
        near = [*self._last_started, *islice(self.waiting, 1, NEIGHBOURS)]
        others = [other.prompt for other in near if other.cache_salt == sequence.cache_salt]
        self._last_started = [sequence]
        wanted = [max([common, *(min(common_length(prompt, other), reusable(len(other))) for other in others)])]
        if sequence.cache != "shared":
            wanted.append(sequence.system_tokens)
        if sequence.cache == "prompts" and len(prompt) > self._chunks.pool:
            wanted.append(len(prompt))
        pauses = [sequence.context.length]
        for position in sorted(self._chunks.floor(min(each, reusable(len(prompt)))) for each in wanted):
            pauses += [position] * (position >= pauses[-1] + LEAST_SHARED)
        return tuple(pauses[1:])
