"""A rank other than 0: an engine that repeats rank 0's calls, and so makes the same passes."""

from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from laguna_core.assemble import assemble, claim_device
from laguna_core.engine import Context, Engine
from laguna_core.errors import EngineError
from laguna_core.events import no_progress
from laguna_core.parallel.orders import Cancel, CloseContext, OpenContext, Start, Step, Submit, digest, join
from laguna_core.text.codec import Codec
from laguna_core.text.synthetic import synthetic_codec


class _Echo:
    """Proposes what rank 0's proposer just did."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel

    def propose(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        return self._channel.recv()


def follow(rank: int, channel: Connection, folder: Path) -> None:
    """Returns only by raising."""
    start: Start = channel.recv()
    setup, folders = start.setup, start.folders
    setup = replace(setup, codec=Codec.load(folders.target) if folders.target else synthetic_codec(setup.shape.vocab))
    torch.set_num_threads(start.threads)
    claim_device(setup, rank)
    channel.send_bytes(b"")
    runner = assemble(setup, folders, no_progress, start.ops, join(setup, folder, rank))
    channel.send_bytes(b"")
    _obey(Engine(setup, runner), channel)


def _obey(engine: Engine, channel: Connection) -> None:
    contexts: dict[int, Context] = {}
    decoder, graphs, echo, last_tokens = engine.decoder, engine.runner.graphs, _Echo(channel), digest([])
    decoder.clock = channel.recv
    while True:
        match order := channel.recv():
            case Step():
                if order.last_tokens != last_tokens:
                    raise EngineError("It drew other tokens than rank 0. Check the cards with `laguna doctor`.")
                decoder.draft_tokens, decoder.always_draft = order.draft_tokens, order.always_draft
                decoder.lookahead = echo if order.lookahead else None
                engine.overlaps, engine.runner.graphs = order.overlaps, graphs if order.graphs else None
                last_tokens = digest(engine.step())
            case Submit():
                context = None if order.context is None else contexts.setdefault(order.context, Context())
                engine.submit(replace(order.request, context=context, proposer=echo if order.proposes else None))
            case Cancel():
                engine.cancel(order.request)
            case OpenContext():
                contexts[order.context] = engine.open_context()
            case CloseContext():
                engine.close_context(contexts.pop(order.context, Context()))
            case _:
                raise EngineError("It fell out of step with rank 0. Please report this fault.")
