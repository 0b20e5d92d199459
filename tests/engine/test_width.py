"""The draft width on a simulated clock: it prices misses, and never loses much to plain decode."""

import random

import pytest

from laguna_core.speculate.width import WidthControl


def time_against_plain(chance_accepted, misses, tokens, seed=0, control=None):
    """`misses` is their time in a plain step, whose pass takes 1. Topics change, and the misses with them."""
    control = control or WidthControl()
    control.begin_reply()
    chance = random.Random(seed)
    spent = plain = made = 0
    while made < tokens:
        missed = misses * (1.6 if made % 64 < 16 else 0.8)
        drafts = control.choose([15])
        accepted = next(depth for depth in range(drafts + 1) if depth == drafts or chance.random() > chance_accepted)
        miss_seconds = missed * (1 + drafts) ** 0.9
        seconds = 1 + 0.1 * drafts + 0.2 * bool(drafts) + miss_seconds
        control.record_cost(1, drafts, seconds, miss_seconds)
        if drafts:
            control.record_block(drafts, accepted)
        spent += seconds
        plain += (1 + missed) * (1 + accepted)
        made += 1 + accepted
    return spent / plain


@pytest.mark.parametrize("misses", [0, 0.3, 1.5, 6])
@pytest.mark.parametrize("chance_accepted", [0, 0.2, 0.5, 0.75])
def test_drafting_is_never_three_percent_slower(chance_accepted, misses):
    assert max(time_against_plain(chance_accepted, misses, 500, seed) for seed in range(3)) < 1.03


@pytest.mark.parametrize(("misses", "share"), [(0, 0.55), (0.3, 0.75)])
def test_it_still_drafts_where_that_pays(misses, share):
    assert time_against_plain(0.75, misses, 1000) < share


@pytest.mark.parametrize("misses", [0, 1.5])
def test_a_reply_cannot_spend_what_an_earlier_one_gained(misses):
    control = WidthControl()
    assert time_against_plain(0.95, misses, 500, control=control) < 0.95
    assert time_against_plain(0, misses, 200, control=control) < 1.03
