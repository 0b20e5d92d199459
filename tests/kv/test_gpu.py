"""A conversation keeps its bits wherever its pages have been, on the true XS shapes with random weights."""

from dataclasses import replace

import pytest

from laguna_core.events import Finished
from laguna_core.kv import storage
from laguna_core.platform.pinned import PinAllowance
from tests.engine.test_gpu import VOCAB, xs
from tests.support.engines import random_tokens, request

pytestmark = pytest.mark.gpu


def turn(prompt, salt, context=None):
    """With random weights the tokens would hardly show a wrong key, so it asks for log-probabilities."""
    each = request(prompt, 24, context, temperature=1.0, top_k=20, logprobs=3)
    return replace(each, cache="replies", cache_salt=salt)


def preempted(engine, each, other):
    engine.submit(replace(each, priority="batch"))
    for _ in range(4):
        engine.step()
    engine.submit(other)
    finished = []
    while engine.busy:
        finished += [event for event in engine.step() if isinstance(event, Finished)]
    assert finished[0].stats.prompt_tokens == len(other.prompt.token_ids)
    return finished[1]


def check_every_route(build, folder, vocab):
    first = random_tokens(2500, 1, vocab)
    engine = build()
    context = engine.open_context()
    second = first + engine.generate(turn(first, "", context)).token_ids + random_tokens(70, 2, vocab)
    engine.save_context(context, folder / "kv")
    expected = engine.generate(turn(second, "", context))
    replies = {}

    other = request(random_tokens(300, 3, vocab), 5)
    engine.generate(other)
    engine.restore_context(context, folder / "kv")
    replies["a KV file"] = engine.generate(turn(second, "", context))
    engine.close_context(context)

    engine.store.pages.cheap = 0
    engine.generate(turn(first, "host"))
    replies["the host"] = preempted(engine, turn(second, "host"), other)
    assert engine.store.pages.host.owners

    engine.open_disk_cache(folder / "cache", 4 << 30)
    engine.generate(turn(first, "disk"))
    engine.close()
    del engine
    engine = build()
    engine.open_disk_cache(folder / "cache", 4 << 30)
    replies["the disk"] = engine.generate(turn(second, "disk"))

    for route, reply in replies.items():
        assert reply.stats.prefilled_tokens == 71, route
        assert reply.logprobs == expected.logprobs, route


@pytest.mark.parametrize(("pool", "pinned"), [(None, True), (None, False), (1024, True)])
def test_a_turn_has_the_same_bits_after_any_route(tmp_path, monkeypatch, pool, pinned):
    if not pinned:
        monkeypatch.setattr(storage, "PinAllowance", lambda limit: PinAllowance(0))
    check_every_route(lambda: xs(6, kv_bits=8, kv_pool=pool, draft_tokens=3), tmp_path, VOCAB)
