"""Who runs next: admission against the memory plan, reuse of earlier prefills, and making room."""

import time
from bisect import bisect
from collections import deque
from itertools import islice
from operator import attrgetter

from laguna_core.engine.prefill import Chunks
from laguna_core.engine.request import Job
from laguna_core.kv.context import Context
from laguna_core.kv.layout import pages_for
from laguna_core.kv.prefix_cache import PrefixCache, common_length
from laguna_core.kv.rewind import rewind
from laguna_core.kv.storage import Storage
from laguna_core.settings import MAX_DRAFT_TOKENS

HEADROOM = 256  # positions of reply that a request must have room for to start
LEAST_SHARED = 32  # tokens that make a prefix worth keeping
NEIGHBOURS = 64  # waiting requests that are searched for a shared prefix


def _block_end(job: Job) -> int:
    return min(job.context.length + MAX_DRAFT_TOKENS + 1, job.final_length)


class Scheduler:
    """Requests start in the order they came. One prefills at a time, between the decode steps of the others."""

    def __init__(self, storage: Storage, chunks: Chunks, prefix_budget: int, suspend_budget: int) -> None:
        self.waiting: deque[Job] = deque()
        self.prefilling: Job | None = None
        self.decoding: list[Job] = []
        self.suspended: list[Job] = []
        self.prefixes = PrefixCache(storage, prefix_budget)
        self._storage = storage
        self._chunks = chunks
        self._suspend_budget = suspend_budget  # bytes of host memory
        self._idle: list[Context] = []  # chats' contexts between their turns
        self._last_prompt: tuple[int, ...] = ()
        self._blocked = False  # nothing was freed since the next request last failed to fit

    def admit(self) -> None:
        if self._blocked:
            return
        while self.suspended and self._seat(self.suspended[0], self.suspended[0].context, archived=0):
            self.decoding.append(self.suspended.pop(0))
        if self.suspended:
            self._blocked = True
        elif self.waiting and self.prefilling is None:
            self._blocked = not self._start(self.waiting[0])
        assert not self._blocked or self.decoding or self.prefilling, "the plan has room for any one request"

    def reserve(self) -> list[Job]:
        """The jobs that decode now, each with room for a block. When frames run out, the newest waits on the host."""
        ready = [job for job in list(self.decoding) if self._make_room(job)]
        return [job for job in ready if job in self.decoding]

    def steady(self) -> bool:
        """Whether the same jobs decode again, with nobody joining, leaving or giving way. It reserves their room."""
        if self.prefilling is not None or (not self._blocked and (self.waiting or self.suspended)):
            return False
        return all(
            job.reason is None
            and self._storage.reserve(job.context, _block_end(job))
            and self._storage.reserve_entries(job.context, _block_end(job))
            for job in self.decoding
        )

    def prefilled(self) -> None:
        assert self.prefilling is not None
        self.decoding.append(self.prefilling)
        self.prefilling = None

    def retire(self, job: Job) -> None:
        for queue in (self.decoding, self.suspended, self.waiting):
            if job in queue:
                queue.remove(job)
        if job is self.prefilling:
            self.prefilling = None
        if job.request.context is None:
            self._storage.clear(job.context)
        elif job.context not in self._idle:
            self._idle.append(job.context)
        self._blocked = False

    def adopt(self, context: Context, positions: int) -> None:
        """Seats an empty context that is about to be filled from a file. No request may be running."""
        while not self._storage.seat(context, positions, positions):
            freed = self._drop_idle() or self.prefixes.evict(archived_only=True)
            assert freed, "the plan has room for any one context"
            self._storage.clear(context)  # only the first lane is sure to leave a whole pool
        self._idle.append(context)

    def forget(self, context: Context) -> None:
        if context in self._idle:
            self._idle.remove(context)
        self._storage.clear(context)
        self._blocked = False

    def _make_room(self, job: Job) -> bool:
        storage, wanted = self._storage, _block_end(job)
        while job in self.decoding and not storage.reserve(job.context, wanted):
            if not self._drop_idle():
                self._suspend(self.decoding[-1])
        while job in self.decoding and not storage.reserve_entries(job.context, wanted):
            if self.prefixes.evict(archived_only=True) or self._drop_idle():
                continue
            if self.prefilling is not None and self.prefilling.context.entries:
                return False  # the one to give way may be that prompt, once it has been read
            holders = [other for other in (*self.decoding, *self.suspended) if other.context.entries or other is job]
            self._restart(max((other for other in holders if not other.request.context), key=attrgetter("number")))
        return job in self.decoding

    def _suspend(self, job: Job) -> None:
        """A chat's context cannot be computed again from its request, so it alone may pass the budget."""
        size = sum(self._storage.snapshot_bytes(each.context) for each in (job, *self.suspended))
        if size > self._suspend_budget and job.request.context is None:
            self._restart(job)
            return
        self.decoding.remove(job)
        self._storage.suspend(job.context)
        self.suspended.insert(0, job)
        self._blocked = False

    def _restart(self, job: Job) -> None:
        """Frees all that a job has, when the host has no room for it either. It is the next to start."""
        self.retire(job)
        job.restart()
        self.waiting.insert(bisect(self.waiting, job.number, key=attrgetter("number")), job)

    def _start(self, job: Job) -> bool:
        pinned = max(min(pages_for(job.request.prompt.system_tokens), self._storage.layout.pool_pages // 2), 1)
        if job.request.context is None:
            context = self.prefixes.find(job.tokens, self._chunks.reusable(job.prompt_length), pinned)
            if not self._seat(job, context, archived=self._first_room(job)):
                self._storage.clear(context)
                return False
            job.context, job.share_at = context, self._shared_length(job)
            if job.share_at < context.length + LEAST_SHARED:
                job.share_at = 0
        else:
            if job.context in self._idle:
                self._idle.remove(job.context)
            if not self._seat(job, job.context, archived=job.final_length):
                self._idle.append(job.context)  # or the running requests could wait for its frames for ever
                return False
            rewind(self._storage, job.context, self._resume_position(job))
        job.context.pinned, job.cached = pinned, job.context.length
        job.admitted_at = job.admitted_at or time.perf_counter()
        self.prefilling = self.waiting.popleft()
        return True

    def _first_room(self, job: Job) -> int:
        return min(job.prompt_length + job.generated + HEADROOM, job.final_length)

    def _seat(self, job: Job, context: Context, archived: int) -> bool:
        """Archive entries are taken for `archived` positions now, and for the rest as the reply grows."""
        alone = not self.decoding and self.prefilling is None
        while not self._storage.seat(context, self._first_room(job), archived):
            if self._drop_idle() or (alone and self.prefixes.evict(archived_only=True)):
                continue
            if not (alone and context.slot):
                return False
            self._storage.suspend(context)  # only the first lane is sure to leave a whole pool
        return True

    def _drop_idle(self) -> bool:
        """An idle chat gives way to a request that needs its room; its next turn prefills again."""
        if not self._idle:
            return False
        self._storage.clear(self._idle.pop(0))
        return True

    def _resume_position(self, job: Job) -> int:
        context, length = job.context, job.prompt_length
        common = common_length(context.tokens, job.tokens)
        if common < length or length <= self._chunks.pool:
            return min(common, length - 1)
        # The same paged prompt again: its whole last chunk must choose the pages, as it did before.
        return max(
            [self._chunks.question(length), *(mark.position for mark in context.marks if mark.position < length)]
        )

    def _shared_length(self, job: Job) -> int:
        """The longest prefix that the prompt has in common with a request close to it."""
        prompt = job.request.prompt.token_ids
        others = [self._last_prompt, *(other.request.prompt.token_ids for other in islice(self.waiting, 1, NEIGHBOURS))]
        self._last_prompt = prompt
        lengths = [min(common_length(prompt, other), self._chunks.reusable(len(other))) for other in others]
        return self._chunks.floor(min(max(lengths), self._chunks.reusable(len(prompt))))
