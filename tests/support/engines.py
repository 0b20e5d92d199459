"""Engines on tiny checkpoints, and short ways to drive them."""

import random

import torch

from laguna_core.bench.proposers import Scripted
from laguna_core.engine import Request
from laguna_core.engine.prefill import prefill_chunk
from laguna_core.engine.request import Job
from laguna_core.events import Finished
from laguna_core.load import load, prepare
from laguna_core.settings import Sampling, Settings
from laguna_core.text.codec import Prompt


def engine_for(model, ops=None, drafter="none", draft_tokens=None, device="cpu", **settings):
    engine = load(prepare(Settings(model=str(model), drafter=str(drafter), device=device, **settings)), ops=ops)
    engine.decoder.draft_tokens = draft_tokens  # scripted proposers need no drafter
    return engine


def random_tokens(count, seed=0, vocab=512):
    return tuple(random.Random(seed).choices(range(30, vocab), k=count))


def request(prompt, tokens=20, context=None, proposer=None, system_tokens=0, **sampling):
    sampling = Sampling(**{"max_tokens": tokens, "ignore_eos": True, "seed": 7} | sampling)
    return Request(Prompt(tuple(prompt), system_tokens), sampling, context=context, proposer=proposer)


def right_up_to(count, prompt, reply, vocab=512):
    return Scripted((*prompt, *reply), vocab, lambda: count)


def run_all(engine, requests):
    numbers, finished = [engine.submit(each) for each in requests], {}
    while engine.busy:
        finished |= {event.request: event for event in engine.step() if isinstance(event, Finished)}
    return [finished[number] for number in numbers]


def prompt_logits(engine, prompt):
    """Every position's logits, through the engine's own chunks and paging."""
    job = Job(0, request(prompt), engine.setup.codec, engine.setup.plan.max_context)
    assert engine.runner.storage.seat(job.context, len(prompt), len(prompt))
    logits = []
    while job.context.length < len(prompt):
        hidden, _ = prefill_chunk(engine.runner, engine.pager, job, engine.chunks.end(job.context.length, len(prompt)))
        logits.append(engine.runner.target.logits(hidden))
    engine.runner.storage.clear(job.context)
    return torch.cat(logits)
