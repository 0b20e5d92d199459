"""A chat's context across turns, retries, undos and cancels."""

import pytest

from laguna_core.events import Finished, Prefilled
from tests.support.engines import engine_for, random_tokens, request, right_up_to, run_all
from tests.support.stores import assert_owned, assert_tables, resident_pages

POOL = 512
QUESTION = 128  # the longest last chunk of a paged prompt


def ask(engine, context, prompt, tokens=12, **options):
    reply = engine.generate(request(prompt, tokens, context, temperature=1.0, **options))
    assert_tables(engine.runner.storage, context)
    return reply


def cancel_after(engine, each, steps):
    number = engine.submit(each)
    events = [event for _ in range(steps) for event in engine.step()]
    engine.cancel(number)
    (finished,) = [event for event in engine.step() if isinstance(event, Finished)]
    assert finished.finish_reason == "cancelled" and finished.request == number
    return finished, events


@pytest.fixture(params=["scored", "recent", "exact"])
def engine(request, tiny, drafter):
    """Without overlap, the steps before a cancel count its tokens."""
    return engine_for(tiny, drafter=drafter, draft_tokens=0, overlap=False, kv_pool=POOL, kv_policy=request.param)


def test_a_cancelled_prefill_goes_on_where_it_stopped(engine):
    prompt, context = random_tokens(1200), engine.open_context()
    expected = engine.generate(request(prompt, 12, temperature=1.0))
    finished, events = cancel_after(engine, request(prompt, 12, context), 3)
    assert [event.stats.prefilled_tokens for event in events if isinstance(event, Prefilled)] == [512, 640, 768]
    assert not finished.token_ids and not engine.busy
    reply = ask(engine, context, prompt)
    assert reply.token_ids == expected.token_ids and reply.stats.cached_tokens == 768
    engine.close_context(context)
    cancel_after(engine, request(prompt), 3)
    assert_owned(engine.scheduler.kv, [])


@pytest.mark.parametrize("length", [505, 515, 1000])
def test_retry_and_cancel_give_the_same_reply_and_prefill_little(engine, length):
    prompt, context, storage = random_tokens(length), engine.open_context(), engine.runner.storage
    first = ask(engine, context, prompt, 40)
    pages = resident_pages(storage, context).tolist()
    for cancel in (False, True):
        if cancel:
            cut, _ = cancel_after(engine, request(prompt, 40, context, temperature=1.0), 9)
            assert cut.token_ids == first.token_ids[:9]
        again = ask(engine, context, prompt, 40)
        assert again.token_ids == first.token_ids and resident_pages(storage, context).tolist() == pages
        assert again.stats.prefilled_tokens <= QUESTION and again.stats.paged


@pytest.mark.parametrize("length", [300, 900])
def test_undo_leaves_no_trace(engine, length):
    context, prompt = engine.open_context(), random_tokens(length)
    history = prompt + ask(engine, context, prompt).token_ids
    kept = history + random_tokens(9, 1)
    expected = ask(engine, context, kept)
    assert expected.stats.prefilled_tokens == 10
    undone = history + random_tokens(600, 2)
    for cancelled in (False, True):
        if cancelled:
            cancel_after(engine, request(undone, 12, context), 3)
        else:
            ask(engine, context, undone)
        reply = ask(engine, context, kept)
        assert reply.token_ids == expected.token_ids and reply.stats.prefilled_tokens <= 10
        assert reply.stats.paged == (length > POOL)


def test_an_edit_that_no_mark_reaches_is_prefilled_from_the_start(engine):
    context, edited = engine.open_context(), random_tokens(300) + random_tokens(400, 5)
    ask(engine, context, random_tokens(1200))
    reply = ask(engine, context, edited)
    assert reply.stats.cached_tokens == 0
    assert reply.token_ids == engine.generate(request(edited, 12, temperature=1.0)).token_ids


@pytest.mark.parametrize("cut", [0, 8], ids=["next turn", "edited reply"])
def test_rejected_drafts_do_not_reach_the_next_turn(tiny, cut):
    engine, prompt = engine_for(tiny, kv_pool=POOL, overlap=False), random_tokens(1480)
    truth, outcomes = engine.generate(request(prompt, 40, temperature=1.0)).token_ids, []
    for width in (0, 15):
        engine.tune(draft_tokens=width)
        context = engine.open_context()
        proposer = right_up_to(0, prompt, truth)
        said, _ = cancel_after(engine, request(prompt, 40, context, proposer, temperature=1.0), 9 + 20)
        reply = ask(engine, context, prompt + said.token_ids[: len(said.token_ids) - cut] + (40, 41), 8)
        pages = resident_pages(engine.runner.storage, context).tolist()
        outcomes.append((len(said.token_ids), reply.token_ids, reply.stats.cached_tokens, pages))
    assert outcomes[0] == outcomes[1] and outcomes[0][0] > 16


def test_a_turn_that_was_cancelled_while_waiting_keeps_its_context(tiny):
    engine, prompt = engine_for(tiny, kv_pool=POOL, concurrency=2), random_tokens(900)
    context = engine.open_context()
    turn = prompt + ask(engine, context, prompt).token_ids + (40, 41)
    other = engine.submit(request(random_tokens(1000, 1)))
    engine.step()
    finished, _ = cancel_after(engine, request(turn, 12, context), 1)
    assert finished.stats.prefilled_tokens == 0 and not finished.stats.paged
    engine.cancel(other)
    run_all(engine, [])
    assert ask(engine, context, turn).stats.prefilled_tokens == 3
    assert_owned(engine.scheduler.kv, [context])
