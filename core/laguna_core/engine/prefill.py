"""Prefill: where chunks begin and end, and how each one pages."""

import time
from dataclasses import dataclass

from torch import Tensor

from laguna_core.engine.request import Job
from laguna_core.kv.context import Context
from laguna_core.kv.paging.policy import Pager
from laguna_core.model.forward import LayerHook
from laguna_core.runner.batch import Block
from laguna_core.runner.runner import Runner
from laguna_kernels.layout import PAGE, QUERY_HISTORY


@dataclass(frozen=True)
class Chunks:
    """Within the pool a row's result does not depend on its chunk. Past it, it does, so those chunks are fixed."""

    pool: int
    size: int

    @property
    def paged_size(self) -> int:
        """A chunk takes at most a quarter of the pool from the pages it attends to."""
        return min(self.size, self.pool // 4 // PAGE * PAGE)

    def question(self, prompt_length: int) -> int:
        """Where the last chunk of a paged prompt begins: it has one or two pages, and all its queries choose."""
        return max((prompt_length - PAGE) // PAGE * PAGE, self.pool)

    def end(self, start: int, prompt_length: int) -> int:
        if start < self.pool:
            return min(start - start % self.size + self.size, self.pool, prompt_length)
        question = self.question(prompt_length)
        return prompt_length if start >= question else min(self.floor(start) + self.paged_size, question)

    def floor(self, position: int) -> int:
        """The latest position up to this one where any longer prompt's prefill can pause."""
        return position if position <= self.pool else position - (position - self.pool) % self.paged_size

    def reusable(self, prompt_length: int) -> int:
        """How much of a prompt can come from another request's prefill with no change to the result."""
        return prompt_length - 1 if prompt_length <= self.pool else self.floor(self.question(prompt_length))


def prefill_chunk(runner: Runner, pager: Pager, job: Job, end: int, wait: bool = True) -> tuple[Tensor, Tensor]:
    """Reads the job's prompt up to `end`. Gives the chunk's hidden states and the token that would follow."""
    began, context, on_queries = time.perf_counter(), job.context, None
    tokens = job.tokens[context.length : end]
    if pager.overflows(end):
        pager.open(context, end)
        context.extend_queries(end)
        if runner.storage.layout.scored:
            on_queries = _chooser(runner, pager, context, every_query=end == job.prompt_length)
    result = runner.prefill(Block(context, job.sampling, tokens), on_queries)
    runner.storage.commit(context, tokens, len(tokens))
    if end == job.prompt_length and runner.storage.layout.scored:
        _begin_reply(pager, job)
    if wait:
        runner.wait()
    job.prefilled += len(tokens)
    job.prefill_seconds += time.perf_counter() - began
    return result


def _begin_reply(pager: Pager, job: Job) -> None:
    """Chooses once more, now that every layer has seen the question and its chunk no longer needs the room."""
    context, said = job.context, job.request.prompt.reply_tokens
    if not said or job.cached < job.prompt_length - said:  # a reply that goes on in its context keeps its question
        pager.keep_question(context)
    if pager.overflows(context.length) and context.length % PAGE:  # at a boundary, decoding turns the page
        pager.open(context, context.length)
        pager.choose_for_reply(context)


def _chooser(runner: Runner, pager: Pager, context: Context, every_query: bool) -> LayerHook:
    full_layers = runner.storage.layout.full_layers

    def on_queries(layer: int, queries: Tensor) -> None:
        if layer not in full_layers:
            return
        full = full_layers.index(layer)
        if len(queries) < QUERY_HISTORY:
            queries = pager.history(context)[full]  # the chunk's own, and those just before it
        elif not every_query:
            stride = len(queries) // QUERY_HISTORY
            queries = queries[stride - 1 :: stride][-QUERY_HISTORY:]
        pager.choose(context, [queries], full)

    return on_queries
