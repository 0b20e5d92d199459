"""The host waits for the device wherever it must."""

from dataclasses import replace

import pytest

from tests.support.engines import engine_for, random_tokens, request, run_all
from tests.support.lazy import make_lazy


def work(engine, folder):
    """Chained and steered cycles, page turns, a preemption, copies to the host, and a KV file."""
    engine.store.pages.cheap = 0
    folder.mkdir()
    context = engine.open_context()
    long = random_tokens(570)
    engine.submit(replace(request(random_tokens(30, 1), 30, temperature=1.0), priority="batch"))
    for _ in range(3):
        engine.step()
    steered = request(random_tokens(40, 2), 12, temperature=1.0, logprobs=1, repetition_penalty=1.2)
    replies = run_all(engine, [request(long, 20, context, temperature=1.0), steered])
    said = (*long, *replies[0].token_ids, 41)
    replies.append(engine.generate(request(said, 5, context)))
    engine.save_context(context, folder / "kv")
    engine.restore_context(context, folder / "kv")
    replies.append(engine.generate(request((*said, *replies[-1].token_ids, 40), 8, context, logprobs=0)))
    return [(reply.token_ids, [each.logprob for each in reply.logprobs]) for reply in replies]


def test_a_device_that_works_only_when_waited_for_gives_the_same_replies(tiny, drafter, tmp_path):
    eager, lazy = (engine_for(tiny, drafter=drafter, draft_tokens=3, kv_pool=512, concurrency=2) for _ in range(2))
    stream = make_lazy(lazy)
    expected = work(eager, tmp_path / "eager")
    replies = work(lazy, tmp_path / "lazy")
    for (tokens, scores), (wanted_tokens, wanted_scores) in zip(replies, expected, strict=True):
        assert tokens == wanted_tokens
        assert scores == pytest.approx(wanted_scores, abs=1e-4)
    assert stream.longest > 2
