"""One sequence through a pool of 512."""

from dataclasses import replace

import pytest
import torch

from laguna_core.engine import instruments
from laguna_core.errors import ContextError
from laguna_core.kv.layout import QUESTION_QUERIES, pages_for
from laguna_core.kv.paging.policy import NEWEST_PAGES
from laguna_core.runner.batch import Block, Decode
from laguna_core.text.codec import Prompt
from laguna_kernels.layout import QUERY_HISTORY
from tests.support.backends import ON_GPU, twins
from tests.support.engines import engine_for, prompt_logits, random_tokens, request, right_up_to
from tests.support.stores import assert_tables, pages_left, resident_pages, running_table
from tests.support.tiny import FULL, SLIDING, tiny_laguna

POOL = 512
POLICIES = ("scored", "recent", "exact")


@pytest.mark.parametrize("policy", POLICIES)
def test_within_the_pool_nothing_changes(tiny, policy):
    whole, pooled = engine_for(tiny), engine_for(tiny, kv_pool=POOL, kv_policy=policy)
    prompt = random_tokens(POOL - 10)
    assert torch.equal(prompt_logits(pooled, prompt), prompt_logits(whole, prompt))
    reply = pooled.generate(request(prompt, 11))
    assert reply.token_ids == whole.generate(request(prompt, 11)).token_ids
    assert (reply.stats.paged, reply.stats.resident_tokens, reply.stats.host_tokens) == (False, POOL, 0)
    assert pooled.generate(request(prompt, 12)).stats.paged


@pytest.mark.parametrize("bits", [8, 16])
def test_exact_matches_a_full_cache(tiny, bits):
    whole, prompt = engine_for(tiny, kv_bits=bits), random_tokens(1010)
    exact, recent = (engine_for(tiny, kv_bits=bits, kv_pool=POOL, kv_policy=each) for each in ("exact", "recent"))
    expected = prompt_logits(whole, prompt)
    # Another chunk size can round a value to the next 8-bit step, and that can tip a router.
    error = (prompt_logits(exact, prompt) - expected).abs().amax(1)
    assert error.quantile(0.99 if bits == 8 else 1.0) < (2e-2 if bits == 8 else 1e-3)
    assert (prompt_logits(recent, prompt) - expected)[-100:].abs().amax(1).min() > 5e-2
    reply = exact.generate(request(prompt, 40))
    assert reply.stats.paged and reply.token_ids == whole.generate(request(prompt, 40)).token_ids


@pytest.mark.parametrize("length", [490, 1000], ids=["paging starts in the reply", "paged prompt"])
@pytest.mark.parametrize("dflash", [False, True], ids=["plain", "dflash"])
@pytest.mark.parametrize("policy", POLICIES)
def test_draft_width_changes_neither_tokens_nor_pages(tiny, drafter, policy, dflash, length):
    engine = engine_for(tiny, drafter=drafter if dflash else "none", kv_pool=POOL, kv_policy=policy)
    prompt, context = random_tokens(length), engine.open_context()

    def run(width, proposer=None):
        engine.tune(draft_tokens=width)
        reply = engine.generate(request(prompt, 92, context, proposer, temperature=1.0))
        pages = pages_left(engine, context)
        engine.close_context(context)
        return reply, pages

    plain, pages = run(0)
    assert plain.stats.paged
    for width, right in ((3, 3), (7, 4), (15, 15), (15, 9)):
        reply, chosen = run(width, right_up_to(right, prompt, plain.token_ids))
        assert (reply.token_ids, chosen) == (plain.token_ids, pages) and reply.stats.accepted > 50
    if dflash and policy == "scored":
        reply, chosen = run(5)
        assert (reply.token_ids, chosen) == (plain.token_ids, pages) and reply.stats.drafted


def test_a_probe_ends_early_with_the_queries_of_a_whole_pass(tmp_path):
    tiny_laguna(tmp_path, quantised=False, layer_types=[FULL, SLIDING, FULL, SLIDING, SLIDING])
    engine = engine_for(tmp_path, kv_pool=POOL)
    runner, asked = engine.runner, request(random_tokens(100), 5)
    engine.submit(asked)
    engine.step()
    block, seen = Block(running_table(engine).view(), asked.sampling, random_tokens(16, 1)), []
    for probing in (True, False):
        runner.decode(Decode((block,), probing=probing))
        seen.append([part.clone() for part in (*runner.storage.histories, runner.storage.caches[-1].records)])
    assert [torch.equal(*pair) for pair in zip(*seen, strict=True)] == [True, True, False]


@pytest.mark.parametrize("policy", ["scored", "recent"])
@pytest.mark.parametrize("system", [0, 150])
def test_first_page_system_prompt_and_newest_pages_stay(tiny, policy, system):
    engine = engine_for(tiny, kv_pool=POOL, kv_policy=policy, overlap=False)
    storage, differing = engine.runner.storage, 0
    engine.submit(request(random_tokens(1520), 25, system_tokens=system))
    while engine.step() and engine.busy:
        engine.store.pages.flush()
        table = running_table(engine)
        assert_tables(storage, table)
        heads = [set(head) for head in resident_pages(storage, table).flatten(0, 1).tolist()]
        pages = pages_for(table.length)
        assert set.intersection(*heads) >= {0, *range(pages_for(system)), *range(pages - 1 - NEWEST_PAGES, pages)}
        differing = max(differing, len(set(map(frozenset, heads))))
    assert differing == (4 if policy == "scored" else 1)


@pytest.mark.parametrize("length", [490, 1000], ids=["paging starts in the reply", "paged prompt"])
def test_the_question_lasts_through_the_reply_and_its_continuation(tiny, length):
    engine, prompt = engine_for(tiny, kv_pool=POOL), random_tokens(length)
    storage, context = engine.runner.storage, engine.open_context()

    def stored():
        with instruments.opened(engine, context) as table:
            return torch.stack([question[table.slot] for question in storage.questions])

    engine.generate(request(prompt, 1, context))
    slots = [position % QUERY_HISTORY for position in range(length - QUESTION_QUERIES, length)]
    with instruments.opened(engine, context) as table:
        asked = torch.stack([history[table.slot, slots] for history in storage.histories])
    said = engine.generate(request(prompt, 70, context)).token_ids
    assert torch.allclose(stored(), asked, atol=1e-4)  # a retry may compute the last row alone
    asked = stored()
    more = engine.generate(replace(request(prompt, 5, context), prompt=Prompt(prompt + said, 0, len(said)))).token_ids
    assert torch.equal(stored(), asked)
    engine.generate(request(prompt + said + more + (40, 41), 1, context))
    assert not torch.equal(stored(), asked)


def test_a_paged_prompt_ends_with_the_choice_for_its_reply(tiny):
    engine = engine_for(tiny, kv_pool=POOL)
    storage, context = engine.runner.storage, engine.open_context()
    engine.generate(request(random_tokens(1500), 1, context))
    with instruments.opened(engine, context) as table:
        pages = resident_pages(storage, table)
        engine.runner.pager.choose_for_reply(table.view())
        assert torch.equal(resident_pages(storage, table), pages)


def test_stats_count_what_is_resident_and_what_is_on_the_host(tiny):
    engine = engine_for(tiny, kv_pool=POOL)
    engine.submit(request(random_tokens(1000), 30))
    stats = []
    while engine.busy:
        stats += [event.stats for event in engine.step()]
    assert [each.paged for each in stats] == [each.context_tokens > POOL for each in stats]
    assert all(each.resident_tokens <= POOL for each in stats)
    last = stats[-1]
    assert (last.context_tokens, last.resident_tokens, last.host_tokens) == (1029, 7 * 64 + 5, 1024)


@pytest.mark.parametrize("limit", [1000, 1024])
def test_the_context_limit(tiny, drafter, limit):
    engine = engine_for(tiny, drafter=drafter, kv_pool=POOL, max_context=limit)
    with pytest.raises(ContextError, match=f"1,300 tokens .* limit is {limit:,}"):
        engine.submit(request(random_tokens(1300)))
    reply = engine.generate(request(random_tokens(955), None))
    assert reply.finish_reason == "length" and len(reply.token_ids) == limit - 955


@pytest.mark.skipif(ON_GPU, reason="needs Triton's interpreter")
def test_triton_back_end_pages_like_the_reference(tiny, monkeypatch):
    """The interpreter is slow, so the reference reads most of the prompt. Both lay their caches out alike."""
    tiles = pytest.importorskip("laguna_kernels.triton_ops.tiles")
    monkeypatch.setattr(tiles, "scoring_tile", lambda card: (tiles.Tile(16, 256, 4, 3), 128))  # few programs
    prompt, outcomes = random_tokens(703), []
    reference = engine_for(tiny, kv_pool=POOL, kv_bits=8)
    kernels = engine_for(tiny, twins()[1], kv_pool=POOL, kv_bits=8)
    for engine in (reference, kernels):
        context, runner = engine.open_context(), engine.runner
        fast = (reference.runner.target, reference.runner.ops)
        own, (runner.target, runner.ops) = (runner.target, runner.ops), fast
        engine.generate(request(prompt[:-3], 1, context))
        runner.target, runner.ops = own
        reply = engine.generate(request(prompt, 3, context))
        outcomes.append((reply.token_ids, pages_left(engine, context), reply.stats.prefilled_tokens))
    assert outcomes[0] == outcomes[1] and outcomes[0][2] == 3


def test_results_record_which_page_selection_made_them(tiny):
    marks = [engine_for(tiny, kv_pool=POOL, kv_policy=policy).setup.fingerprint for policy in ("scored", "recent")]
    assert [mark.record().get("page_selection") for mark in marks] == [2, None]
