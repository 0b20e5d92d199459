"""The storage under any order of its operations, with no model: each position's keys are a function of its token."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from laguna_core.checkpoint.config import parse_model
from laguna_core.kv.commands import PagingCommand, Resize
from laguna_core.kv.context import Context
from laguna_core.kv.layout import Layout, pages_for
from laguna_core.kv.manager import KVManager
from laguna_core.kv.paging.chunks import Chunks
from laguna_core.kv.paging.policy import Pager
from laguna_core.kv.prefix_cache import PrefixCache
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
        physical = 2 * layout.sequence_pages + 3
        arena = torch.empty(physical * layout.page_bytes, dtype=torch.uint8)
        sizes = 3, physical, 2 * LIMIT
        self.storage, self.kv = (
            Storage(ReferenceOps(torch.device("cpu"), torch.float32), layout, arena, *sizes),
            KVManager(layout, *sizes),
        )
        self.pager, self.prefixes = Pager(self.storage), PrefixCache(self.kv, 60 * layout.page_bytes, physical - 6)
        self.pool = split_records(self.storage.pool, 16)[0]
        self.ring = split_records(self.storage.caches[1].records, 16)[0]
        # As in the engine, chats rewind and rows share prefixes. Context 0 is the chat.
        self.contexts, self.random, self.seen = [Context() for _ in range(3)], random.Random(0), seen

    def flush(self):
        for command in self.kv.take_commands():
            if isinstance(command, Resize):  # experts take what is past it
                self.storage.pages[command.pages :] = 255
                continue
            (self.pager if isinstance(command, PagingCommand) else self.storage).apply(command)

    def write(self, context, count, kept):
        self.flush()
        end = context.length + count
        if self.kv.layout.overflows(end):
            self.kv.evict(context, end)
            self.flush()
            if self.kv.layout.scored:
                queries = KEYS[self.random.sample(range(1000), 32), 0, :, 0].repeat(1, 3, 1)
                for layer, sign in zip(self.kv.layout.full_layers, (1, -1), strict=True):
                    self.pager.choose_for_chunk(context.view(), True, layer, sign * queries)
            self.seen.add("evict")
        tokens, positions = self.random.choices(range(1000), k=count), torch.arange(context.length, end)
        physical = self.storage.tables[context.slot][..., positions // PAGE - context.dropped]
        self.pool[physical, LAYERS, HEADS, :, positions % PAGE] = KEYS[tokens].permute(1, 2, 0, 3, 4)
        ring = self.storage.caches[1].table[context.slot]
        last = positions[-PAGE * len(ring) :]
        self.ring[ring[last // PAGE % len(ring)], :, :, last % PAGE] = KEYS[tokens[-len(last) :], 0]
        self.kv.commit(context, tokens[:kept], count)

    def allocate(self, context, end):
        before = (context.slot, list(context.pages), list(context.host_pages))
        if end <= LIMIT * PAGE and self.kv.allocate(context, end, end):
            return True
        assert before == (context.slot, context.pages, context.host_pages)
        self.seen.add("refuse")
        return False

    @rule(which=WHICH, count=st.sampled_from((700, 1, 63, 64, 200, 512)))
    def prefill(self, which, count):
        context = self.contexts[which]
        if self.allocate(context, end := context.length + count):
            while context.length < end:
                count = CHUNKS.end(context.length, end) - context.length
                self.write(context, count, count)
            if which == 0:
                self.kv.checkpoint(context)

    @rule(which=WHICH, width=st.integers(1, 16), accepted=st.integers(1, 16))
    def verify_and_roll_back(self, which, width, accepted):
        context = self.contexts[which]
        width = min(width, PAGE - context.length % PAGE)
        if self.allocate(context, context.length + width):
            self.write(context, width, min(accepted, width))

    @rule(back=st.sampled_from((1, 20, 64, 70, 200, 700, 2000)))
    def rewind(self, back):
        context = self.contexts[0]
        if context.length and self.allocate(context, context.length):
            position, dropped = max(context.length - back, 0), context.dropped
            self.kv.rewind(context, position)
            assert context.length <= position
            self.seen.add("recall" if context.length and context.dropped < dropped else "rewind")

    @rule(which=WHICH)
    def swap(self, which):
        if (context := self.contexts[which]).slot is not None:
            self.kv.swap_out(context)
            self.flush()
            assert self.kv.swap_bytes(context) == sum(part.nbytes for part in self.storage.copies[context.swapped.copy])
            self.seen.add("swap paged" if context.dropped else "swap")

    @rule(which=WHICH)
    def resume(self, which):
        self.allocate(self.contexts[which], self.contexts[which].length)

    @rule(source=st.integers(1, 2))
    def share(self, source):
        donor = self.contexts[source]
        if donor.slot is not None and donor.length:
            self.prefixes.offer(donor, "", exact=True)
            self.kv.free(self.contexts[3 - source])
            fork = self.contexts[3 - source]
            match = self.prefixes.find(np.array(donor.tokens + [0] * 32), "", donor.length, 1, exact=True)
            if match.prefix and self.prefixes.fill(fork, match):
                assert fork.tokens == donor.tokens[: match.position]
                self.seen.add("share paged" if fork.host_pages else "share")

    @rule()
    def offload(self):
        self.prefixes.make_room(0, shared_too=True)

    @rule(which=WHICH, prefix=st.booleans())
    def cancel(self, which, prefix):
        if prefix:
            self.prefixes.drop()
        else:
            self.kv.free(self.contexts[which])

    @invariant()
    def ownership(self):
        assert_owned(self.kv, self.contexts, self.prefixes)

    @invariant()
    def contents(self):
        self.flush()
        assert self.storage.copies.keys() == self.kv.copies.keys()
        for context in self.contexts:
            if context.slot is None or not context.length:
                continue
            assert_tables(self.storage, context)
            tokens, pages = torch.tensor(context.tokens), resident_pages(self.storage, context).long()
            positions = (pages[..., None] * PAGE + torch.arange(PAGE)).flatten(2)
            positions = positions[..., : context.length - context.dropped * PAGE]
            physical = self.storage.tables[context.slot][..., torch.arange(positions.shape[-1]) // PAGE]
            stored = self.pool[physical, LAYERS, HEADS, :, positions % PAGE]
            assert torch.equal(stored, KEYS[tokens[positions], LAYERS, HEADS])
            window = torch.arange(max(context.length - CONFIG["sliding_window"] + 1, 0), context.length)
            ring = self.storage.caches[1].table[context.slot]
            ring = self.ring[ring[window // PAGE % len(ring)], :, :, window % PAGE]
            assert torch.equal(ring, KEYS[tokens[window], 0])
            assert len(context.pages) >= pages_for(context.length) - context.dropped

    def teardown(self):
        for context in self.contexts:
            self.kv.free(context)
        while self.prefixes.drop():
            pass
        assert_owned(self.kv, [])


@pytest.mark.parametrize("policy", ["scored", "recent", "exact"])
def test_invariants_hold_in_any_order(policy):
    seen = set()
    options = settings(
        max_examples=15, stateful_step_count=50, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck]
    )
    rare = Operations(policy, seen)  # too rare an order to leave to chance
    for step in (partial(rare.prefill, 0, 700), partial(rare.prefill, 0, 512), partial(rare.rewind, 512)):
        step()
        rare.contents()
    run_state_machine_as_test(lambda: Operations(policy, seen), settings=options)
    assert seen >= {"evict", "recall", "refuse", "swap paged", "share", "share paged"}


def test_a_context_that_was_paged_and_rewound_to_nothing_can_be_swapped_out():
    machine = Operations("scored", set())
    for step in (
        lambda: machine.prefill(which=0, count=1400),
        lambda: machine.rewind(back=2000),
        lambda: machine.prefill(which=0, count=200),
        lambda: machine.swap(which=0),
        lambda: machine.resume(which=0),
    ):
        step()
        machine.contents()


def test_a_new_page_is_blank_whatever_lay_there():
    """The kernels multiply what they cannot see by zero, and an expert's bytes may read as NaN."""
    machine = Operations("recent", set())
    machine.storage.pages.fill_(255)
    machine.allocate(context := machine.contexts[0], 100)
    machine.flush()
    assert context.window_pages and not machine.storage.pages[context.pages + context.window_pages].any()
