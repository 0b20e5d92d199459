"""The rules of page selection that the recall benchmark motivates."""

import pytest
import torch

from laguna_kernels.layout import PAGE, QUERY_HISTORY
from tests.support.engines import engine_for, random_tokens, request

SEALED = 24


@pytest.fixture
def engine(small):
    """A query's first values are its attention to each page, in nats."""
    engine = engine_for(small, kv_pool=512)
    engine.context = engine.open_context()
    engine.generate(request(random_tokens(SEALED * PAGE), 2, engine.context))
    engine.context.queries = range(QUERY_HISTORY)
    engine.runner.storage.ops.page_mass = lambda queries, *_: queries[:, :2, :SEALED].transpose(0, 1)
    return engine


def want(queries, wants):
    """Each row wants one page, by a margin. The sink takes the rest of its attention."""
    queries.zero_()
    queries[..., 0] = 20
    for row, (page, margin) in enumerate(wants):
        queries[row, ..., page] = margin
    return queries


def kept(engine):
    return engine.runner.storage.held[engine.context.slot, ..., : SEALED - engine.context.dropped].tolist()


@pytest.fixture
def choose(engine):
    def run(wants):
        queries = want(torch.empty(max(len(wants), QUERY_HISTORY), 2, 64), wants)
        engine.runner.pager.choose_for_chunk(
            engine.context.view(), True, engine.scheduler.kv.layout.full_layers[0], queries
        )
        return kept(engine)[0][0]

    return run


@pytest.fixture
def reply(engine):
    """Gives every head's pages, when only one head's latest queries and question want any."""

    def run(latest, question=()):
        storage, slot = engine.runner.storage, engine.context.slot
        for parts, wants in ((storage.histories, latest), (storage.questions, question)):
            for part in parts:
                want(part[slot], ())
            want(parts[0][slot, :, 0], wants)
        engine.runner.pager.choose_for_reply(engine.context.view())
        return [head for layer in kept(engine) for head in layer]

    return run


def test_a_chunk_keeps_the_pages_that_it_wants_most(choose):
    assert choose([(3, 16), (6, 15), (9, 14), (12, 13), (15, 12), (18, 11)]) == [0, 3, 6, 9, 12, 15, 23]


def test_every_head_keeps_the_pages_that_one_is_surest_of_and_what_follows_the_best(reply):
    heads = reply([(15, 5), (12, 9), (6, 8), (18, 7)])
    assert len(heads) > 1 and all(head == [0, 6, 7, 12, 13, 18, 23] for head in heads)


def test_the_question_votes_beside_the_latest_queries(reply):
    assert reply([(15, 5), (12, 9), (6, 7)], question=[(3, 8)])[-1] == [0, 3, 4, 6, 12, 13, 23]


def test_pages_that_stay_anyway_use_up_no_votes_and_are_not_displaced(engine, reply):
    engine.context.pinned = 4
    assert reply([(2, 12), (23, 11), (9, 8), (15, 7)])[-1] == [0, 1, 2, 3, 9, 15, 23]


def test_the_latest_queries_outrank_older_ones_that_are_not_much_surer(choose):
    older = [(2, 16), (4, 12), (6, 12), (8, 12)] * 10
    latest = [(10, 11), (12, 11), (14, 11), (16, 11)] * 8
    assert choose(older + latest) == [0, 2, 10, 12, 14, 16, 23]
