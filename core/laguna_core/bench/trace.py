"""Watching the ops of a real pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from laguna_core.engine import Engine, Request
from laguna_kernels.layout import COUNT, START, Routing, Rows


@contextmanager
def watching(engine: Engine, watchers: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Runs without graphs, and has each named method of the ops call `watcher(method, *arguments)` instead."""
    runner = engine.runner
    with ExitStack() as restore:
        restore.callback(engine.tune, graphs=engine.tune(graphs=False).graphs)
        for name, watcher in watchers.items():
            setattr(runner.ops, name, partial(watcher, getattr(runner.ops, name)))
            restore.callback(delattr, runner.ops, name)
        yield


def experts_in(routing: Routing) -> int:
    return len(routing.experts[routing.experts >= 0].unique())


def distinct_experts(engine: Engine, request: Request, rows: int) -> float | None:
    """How many experts a layer reads for the request's blocks of `rows`. A collapsed router would fake a win."""
    seen: list[int] = []

    def route(method: Callable[..., Routing], *arguments: Any) -> Routing:
        routing = method(*arguments)
        if not arguments[-1].prefill and arguments[-1].total == rows:
            seen.append(experts_in(routing))
        return routing

    with watching(engine, {"route": route}):
        engine.generate(request)
    return mean(seen) if seen else None


@contextmanager
def recording_logits(engine: Engine) -> Iterator[dict[int, Tensor]]:
    """By the position that they predict. A row that was rejected is computed again, and replaces its entry."""
    seen: dict[int, Tensor] = {}

    def sample(method: Callable[..., None], logits: Tensor, rows: Rows, out: Tensor) -> None:
        start, count = rows.control[0, [START, COUNT]].tolist()
        seen.update(enumerate(logits[:count].cpu(), start + 1))
        method(logits, rows, out)

    with watching(engine, {"sample": sample}):
        yield seen


def reply_logits(engine: Engine, request: Request) -> Tensor:
    """The logits behind each token of the reply."""
    with recording_logits(engine) as seen:
        reply = engine.generate(request)
    return torch.stack([seen[reply.stats.prompt_tokens + index] for index in range(len(reply.token_ids))])
