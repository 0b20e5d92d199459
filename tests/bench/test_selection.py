"""The rules of page selection that the recall benchmark motivates."""

import pytest
import torch

from laguna_kernels.layout import PAGE
from tests.support.engines import engine_for, random_tokens, request

SEALED = 24


@pytest.fixture
def choose(small):
    """Gives the pages that are kept when each query row wants one page, by a margin in nats."""
    engine = engine_for(small, kv_pool=512)
    store, context = engine.runner.store, engine.open_context()
    engine.generate(request(random_tokens(SEALED * PAGE), 2, context))

    def page_mass(queries, *_):
        return queries[:, 0, :SEALED].expand(2, -1, -1)

    def run(wants, **options):
        queries = torch.zeros(len(wants), 2, 64)
        queries[:, 0, 0] = 20  # the sink takes the rest of each row's attention
        for row, (page, margin) in enumerate(wants):
            queries[row, 0, page] = margin
        store.ops.page_mass = page_mass
        engine.residency.choose(context, [queries], **options)
        return store.held[context.lane, 0, 0, : SEALED - context.dropped].tolist()

    return run


def test_the_page_after_a_wanted_one_comes_too_when_later_tokens_use_the_choice(choose):
    wants = [(3, 16), (6, 15), (9, 14), (12, 13), (15, 12)]
    assert choose(wants, reads_on=False) == [0, 3, 6, 9, 12, 15, 23]
    assert choose(wants) == [0, 3, 4, 6, 7, 9, 23]


def test_the_latest_queries_outrank_older_ones_that_are_not_much_surer(choose):
    older = [(2, 16), (4, 12), (6, 12), (8, 12)] * 10
    latest = [(10, 11), (12, 11), (14, 11), (16, 11)] * 8
    assert choose(older + latest, reads_on=False) == [0, 2, 10, 12, 14, 16, 23]
