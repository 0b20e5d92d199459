"""The storage under any order of its operations, with no model: each position's keys are a function of its token."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from laguna_core.checkpoint.config import parse_model
from laguna_core.engine.prefill import Chunks
from laguna_core.kv.context import Context
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.kv.paging.policy import Pager
from laguna_core.kv.prefix_cache import PrefixCache
from laguna_core.kv.rewind import mark, rewind
from laguna_core.kv.storage import Storage
from laguna_kernels.layout import PAGE, split_records
from laguna_kernels.reference import ReferenceOps
from tests.support.stores import assert_owned, assert_tables, resident_pages
from tests.support.tiny import CONFIG

SHAPE = replace(parse_model(CONFIG), head_dim=16)
POOL, LIMIT = 8, 24  # pages
CHUNKS = Chunks(POOL * PAGE, 512)
KEYS = torch.randn(1000, 2, 2, 2, 16, generator=torch.Generator().manual_seed(0))  # token, layer, head, k or v, dim
LAYERS, HEADS = torch.arange(2)[:, None, None], torch.arange(2)[:, None]
WHICH = st.integers(0, 2)


class Operations(RuleBasedStateMachine):
    def __init__(self, policy, seen):
        super().__init__()
        layout = Layout(SHAPE, None, torch.float32, 16, policy, POOL, LIMIT)
        frames = layout.slot_pages(2) + 2 * POOL + 5
        self.storage = Storage(ReferenceOps(torch.device("cpu"), torch.float32), layout, 3, frames, 2 * LIMIT)
        self.pager, self.prefixes = Pager(self.storage), PrefixCache(self.storage, 1 << 30)
        self.pool = split_records(self.storage.pool, 16)[0]
        self.ring = split_records(self.storage.caches[1].records, 16)[0]
        # As in the engine, chats rewind and rows share prefixes. Context 0 is the chat.
        self.contexts, self.random, self.seen = [Context() for _ in range(3)], random.Random(0), seen

    def write(self, context, count, kept):
        end = context.length + count
        if self.pager.overflows(end):
            self.pager.open(context, end)
            if self.storage.layout.scored:
                queries = KEYS[self.random.sample(range(1000), 4), 0, :, 0].repeat(1, 3, 1)
                self.pager.choose(context, [queries, -queries])
            self.seen.add("evict")
        tokens, positions = self.random.choices(range(1000), k=count), torch.arange(context.length, end)
        frames = self.storage.tables[context.slot][..., positions // PAGE - context.dropped]
        self.pool[frames, LAYERS, HEADS, :, positions % PAGE] = KEYS[tokens].permute(1, 2, 0, 3, 4)
        last = positions[-PAGE * self.ring.shape[1] :]
        self.ring[context.slot, last // PAGE % self.ring.shape[1], :, :, last % PAGE] = KEYS[tokens[-len(last) :], 0]
        self.storage.commit(context, tokens[:kept], count)

    def seat(self, context, end):
        before = (context.slot, list(context.frames), list(context.entries))
        if end <= LIMIT * PAGE and self.storage.seat(context, end, end):
            return True
        assert before == (context.slot, context.frames, context.entries)
        self.seen.add("refuse")
        return False

    @rule(which=WHICH, count=st.sampled_from((700, 1, 63, 64, 200, 512)))
    def prefill(self, which, count):
        context = self.contexts[which]
        if self.seat(context, end := context.length + count):
            while context.length < end:
                count = CHUNKS.end(context.length, end) - context.length
                self.write(context, count, count)
            if which == 0:
                mark(self.storage, context)

    @rule(which=WHICH, width=st.integers(1, 16), accepted=st.integers(1, 16))
    def verify_and_roll_back(self, which, width, accepted):
        context = self.contexts[which]
        width = min(width, PAGE - context.length % PAGE)
        if self.seat(context, context.length + width):
            self.write(context, width, min(accepted, width))

    @rule(back=st.sampled_from((1, 20, 64, 70, 200, 700, 2000)))
    def rewind(self, back):
        context = self.contexts[0]
        if context.length and self.seat(context, context.length):
            position, dropped = max(context.length - back, 0), context.dropped
            rewind(self.storage, context, position)
            assert context.length <= position
            self.seen.add("recall" if context.length and context.dropped < dropped else "rewind")

    @rule(which=WHICH)
    def suspend(self, which):
        if (context := self.contexts[which]).slot is not None:
            self.storage.suspend(context)
            assert self.storage.snapshot_bytes(context) == context.snapshot.slot.nbytes + context.snapshot.frames.nbytes
            self.seen.add("suspend paged" if context.dropped else "suspend")

    @rule(which=WHICH)
    def resume(self, which):
        self.seat(self.contexts[which], self.contexts[which].length)

    @rule(source=st.integers(1, 2))
    def share(self, source):
        donor = self.contexts[source]
        if donor.slot is not None and donor.length:
            self.prefixes.offer(donor)
            self.storage.clear(self.contexts[3 - source])
            fork = self.contexts[3 - source] = self.prefixes.find(donor.tokens, donor.length, 1)
            assert fork.tokens == donor.tokens
            self.seen.add("share paged" if fork.entries else "share")

    @rule(which=WHICH, prefix=st.booleans())
    def cancel(self, which, prefix):
        if prefix:
            self.prefixes.evict()
        else:
            self.storage.clear(self.contexts[which])

    @invariant()
    def ownership(self):
        assert_owned(self.storage, [*self.contexts, *self.prefixes._kept])

    @invariant()
    def contents(self):
        for context in self.contexts:
            if context.slot is None or not context.length:
                continue
            assert_tables(self.storage, context)
            tokens, pages = torch.tensor(context.tokens), resident_pages(self.storage, context).long()
            positions = (pages[..., None] * PAGE + torch.arange(PAGE)).flatten(2)
            positions = positions[..., : context.length - context.shift]
            frames = self.storage.tables[context.slot][..., torch.arange(positions.shape[-1]) // PAGE]
            stored = self.pool[frames, LAYERS, HEADS, :, positions % PAGE]
            assert torch.equal(stored, KEYS[tokens[positions], LAYERS, HEADS])
            window = torch.arange(max(context.length - CONFIG["sliding_window"] + 1, 0), context.length)
            ring = self.ring[context.slot, window // PAGE % self.ring.shape[1], :, :, window % PAGE]
            assert torch.equal(ring, KEYS[tokens[window], 0])
            assert len(context.frames) >= pages_for(context.length) - context.dropped

    def teardown(self):
        for context in self.contexts:
            self.storage.clear(context)
        while self.prefixes.evict():
            pass
        assert_owned(self.storage, [])


@pytest.mark.parametrize("policy", ["scored", "recent", "exact"])
def test_invariants_hold_in_any_order(policy):
    seen = set()
    options = settings(
        max_examples=15, stateful_step_count=50, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck]
    )
    run_state_machine_as_test(lambda: Operations(policy, seen), settings=options)
    assert seen >= {"evict", "recall", "refuse", "suspend paged", "share paged"}


def test_a_context_that_was_paged_and_rewound_to_nothing_can_be_suspended():
    machine = Operations("scored", set())
    for step in (
        lambda: machine.prefill(which=0, count=1400),
        lambda: machine.rewind(back=2000),
        lambda: machine.prefill(which=0, count=200),
        lambda: machine.suspend(which=0),
        lambda: machine.resume(which=0),
    ):
        step()
        machine.contents()
