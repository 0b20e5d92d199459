"""The rules of page selection that the recall benchmark motivates."""

import pytest
import torch

from laguna_core.kv.paging.policy import page_votes
from laguna_kernels.layout import PAGE, QUERY_HISTORY
from tests.support.engines import engine_for, random_tokens, request
from tests.support.stores import running_table

SEALED = 24


@pytest.fixture
def engine(small):
    """A query's first values are its attention to each page, in nats."""
    engine = engine_for(small, kv_pool=512)
    engine.tune(overlap=False)
    engine.submit(request(random_tokens(SEALED * PAGE), 3))
    while not engine.store.tables.running or running_table(engine).length <= SEALED * PAGE:
        engine.step()
    engine.table = running_table(engine)
    engine.table.pool.queries = range(QUERY_HISTORY)
    engine.runner.storage.ops.page_mass = lambda queries, *_: queries[:, :2, :SEALED].transpose(0, 1).clone()
    return engine


def want(queries, wants):
    """Each row wants one page, by a margin. The sink takes the rest of its attention."""
    queries.zero_()
    queries[..., 0] = 20
    for row, (page, margin) in enumerate(wants):
        queries[row, ..., page] = margin
    return queries


def kept(engine):
    return engine.runner.storage.held[engine.table.slot, ..., : SEALED - engine.table.pool.dropped].tolist()


@pytest.fixture
def choose(engine):
    def run(wants):
        queries = want(torch.empty(max(len(wants), QUERY_HISTORY), 2, 64), wants)
        engine.runner.pager.choose_for_chunk(engine.table.view(), False, engine.store.layout.full_layers[0], queries)
        return kept(engine)[0][0]

    return run


@pytest.fixture
def reply(engine):
    """Gives every head's pages, when only one head's latest queries and question want any."""

    def run(latest, question=()):
        storage, slot = engine.runner.storage, engine.table.slot
        for parts, wants in ((storage.histories, latest), (storage.questions, question)):
            for part in parts:
                want(part[slot], ())
            want(parts[0][slot, :, 0], wants)
        engine.runner.pager.choose_for_reply(engine.table.view())
        return [head for layer in kept(engine) for head in layer]

    return run


def test_a_chunk_keeps_the_pages_that_it_wants_most(choose):
    assert choose([(3, 16), (6, 15), (9, 14), (12, 13), (15, 12), (18, 11)]) == [0, 3, 6, 9, 12, 15, 23]


def test_for_a_reply_a_page_that_one_query_looks_up_beats_one_that_every_query_likes_more(engine):
    storage, slot = engine.runner.storage, engine.table.slot
    want(storage.histories[0][slot], [(3, 9), (6, 9), (9, 9), (12, 9), (15, 9)])[..., 18] = 11
    want(storage.questions[0][slot], ())[..., 18] = 11
    engine.runner.pager.choose_for_reply(engine.table.view())
    assert kept(engine)[0][0] == [0, 3, 6, 9, 12, 15, 23]


def test_a_prompts_last_chunk_chooses_by_its_latest_queries(engine):
    latest = want(engine.runner.storage.histories[0][engine.table.slot], [(page, 9) for page in (10, 12, 14, 16, 18)])
    older = want(torch.empty(2 * QUERY_HISTORY, 2, 64), [(2, 16)] * 9)
    engine.runner.pager.choose_for_chunk(engine.table.view(), True, 1, torch.cat((older, latest)))
    assert kept(engine)[0][0] == [0, 10, 12, 14, 16, 18, 23]


def test_every_head_keeps_the_pages_that_one_is_surest_of_and_what_follows_the_best(reply):
    heads = reply([(15, 8), (12, 16), (6, 15), (18, 10)])
    assert len(heads) > 1 and all(head == [0, 6, 7, 12, 13, 18, 23] for head in heads)


def test_the_question_votes_beside_the_latest_queries(reply):
    assert reply([(15, 8), (12, 16), (6, 10)], question=[(3, 15)])[-1] == [0, 3, 4, 6, 12, 13, 23]


def test_pages_that_stay_anyway_use_up_no_votes_and_are_not_displaced(engine, reply):
    engine.table.pool.pinned = 4
    assert reply([(2, 16), (23, 16), (15, 12), (9, 9)])[-1] == [0, 1, 2, 3, 15, 16, 23]


@pytest.mark.parametrize("heads", [4, 80])
def test_a_page_that_a_few_heads_want_outvotes_one_that_all_want(heads):
    shares = torch.zeros(heads, 8)
    shares[:, 2], shares[:2, 5] = 0.6, 0.4
    assert page_votes(shares).argsort(descending=True)[:2].tolist() == [5, 6]
