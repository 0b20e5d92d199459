"""Constraints, biases, penalties and log-probabilities in the engine."""

import json
import re
from collections import Counter
from dataclasses import replace

import jsonschema
import pytest
import torch

from laguna_core.engine import Request
from laguna_core.settings import Sampling
from laguna_core.text import grammar
from tests.support.engines import (
    engine_for,
    prompt_logits,
    random_tokens,
    recording_batches,
    request,
    right_up_to,
    run_all,
)

PROMPT = random_tokens(40)
SCHEMA = {
    "type": "object",
    "properties": {"verdict": {"enum": ["good", "bad"]}, "why": {"type": "string", "maxLength": 6}},
    "required": ["verdict", "why"],
    "additionalProperties": False,
}
STEERED = {
    "schema": {"constraint": grammar.json_schema(SCHEMA), "ignore_eos": False, "temperature": 1.0, "top_k": 20},
    "penalties": {"presence_penalty": -0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "logit_bias": {40: 3}},
}


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_for(tiny, concurrency=4)


def ask(engine, constraint, think=False, tools=None, **sampling):
    prompt = engine.setup.codec.prompt([{"role": "user", "content": "Hi"}], think=think, tools=tools)
    return Request(
        prompt, Sampling(**{"temperature": 1.0, "seed": 1, "max_tokens": 90} | sampling, constraint=constraint)
    )


def same(reply, other):
    assert reply.token_ids == other.token_ids
    assert [each.logprob for each in reply.logprobs] == pytest.approx(
        [each.logprob for each in other.logprobs], abs=1e-4
    )


def test_each_kind_of_constraint_binds_the_answer(engine):
    kinds = [
        grammar.json_schema(SCHEMA),
        grammar.choices(["café", 'say "no"', "</think>"]),
        grammar.regex(r"\d{3}-[a-c/]{2}"),
        grammar.lark('start: "(" ("x" | "yy") ")"'),
    ]
    value, choice, matched, derived = run_all(engine, [ask(engine, each) for each in kinds])
    jsonschema.validate(value.parsed, SCHEMA)
    assert value.parsed == json.loads(value.text)
    assert choice.parsed in ("café", 'say "no"', "</think>")
    assert re.fullmatch(r"[0-9]{3}-[a-c/]{2}", matched.parsed)
    assert derived.parsed in ("(x)", "(yy)")


@pytest.mark.parametrize("kind", STEERED)
def test_drafts_overlap_and_company_change_nothing(engine, tiny, drafter, kind):
    asked = request(PROMPT, 24 if kind == "penalties" else 60, logprobs=2, **STEERED[kind])
    engine.tune(draft_tokens=0, overlap=False)
    plain = engine.generate(asked)
    assert len(plain.logprobs) == len(plain.token_ids) > 20
    for width, right, overlap in ((15, 15, False), (3, 2, True), (7, 7, True)):
        engine.tune(draft_tokens=width, overlap=overlap)
        drafted = replace(asked, proposer=right_up_to(right, PROMPT, plain.token_ids))
        reply, free = run_all(engine, [drafted, request(PROMPT[:9], 8)])
        same(reply, plain)
        assert reply.stats.accepted > 10
    assert free.token_ids == engine.generate(request(PROMPT[:9], 8)).token_ids
    same(engine_for(tiny, drafter=drafter, draft_tokens=3).generate(asked), plain)


def test_penalties_and_logprobs_follow_their_definitions(engine, tiny):
    reply = engine.generate(request(PROMPT, 16, logprobs=3, prompt_logprobs=1, **STEERED["penalties"]))
    tokens = (*PROMPT, *reply.token_ids)
    logits = prompt_logits(engine_for(tiny), tokens)
    assert [each.token for each in (*reply.prompt_logprobs, *reply.logprobs)] == list(tokens[1:])
    for row, scored in zip(logits.log_softmax(1), (*reply.prompt_logprobs, *reply.logprobs), strict=False):
        assert scored.logprob == pytest.approx(float(row[scored.token]), abs=1e-4)
        assert [token for token, _ in scored.top] == row.topk(len(scored.top)).indices.tolist() != []
    for position in range(len(PROMPT), len(tokens)):
        row, seen = logits[position - 1].clone(), list(set(tokens[:position]))
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.2, row[seen] * 1.2)
        row[40] += 3
        for token, count in Counter(tokens[len(PROMPT) : position]).items():
            row[token] -= 0.3 * count - 0.5
        assert tokens[position] == row.argmax()
    assert reply.token_ids != engine.generate(request(PROMPT, 16)).token_ids


def test_a_free_request_is_not_steered(tiny):
    engine = engine_for(tiny)
    batches = recording_batches(engine)
    engine.generate(request(PROMPT, 4))
    assert not any(each.draw or (each.decode and each.decode.steered) for each in batches)
