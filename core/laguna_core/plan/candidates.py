"""The ways to run a model, in the order in which the plan prefers them. It takes the first that fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from laguna_core.checkpoint.shapes import ModelShape
from laguna_core.plan.levels import LEVELS, requantises
from laguna_core.settings import Settings

LEAST_CONTEXT = 4096
GOOD_CONTEXT = 32768  # prefill is slowed down to reach this much, and no further
POOLS = (16384, 4096)  # the least for which a level is kept, and the least at all; what is left then widens it
STREAMING_CHUNKS = (4096, 2048, 1024)  # every chunk reads all absent experts once, so half the chunk is half the speed
LEAST_GPU_CHUNK = 1024
CPU_CHUNK = 512


@dataclass(frozen=True)
class Candidate:
    context: int
    pool: int
    weights: str
    chunk: int
    offloads: bool = False  # experts may leave the card
    dflash: bool = True  # the drafter is loaded, if there is one


def contexts_for(shape: ModelShape, settings: Settings) -> list[int]:
    """Longest first, in steps so large that a little more or less free memory seldom changes the choice."""
    if settings.max_context is not None:
        return [settings.max_context]
    contexts = [shape.max_positions]
    while contexts[-1] > LEAST_CONTEXT:
        below = contexts[-1] - 1
        step = _context_step(below)
        contexts.append(below // step * step)
    return contexts


def _context_step(context: int) -> int:
    """8,192 tokens of Laguna XS take 165 MiB. A model with a far longer context gets 16 steps to each doubling."""
    if context < 2 * GOOD_CONTEXT:
        return 4096
    return max(8192, 2 ** context.bit_length() // 32)


def drafter_is_optional(settings: Settings) -> bool:
    """Whether the plan may leave it out. A user who names a drafter, or a number of drafts, gets it."""
    return settings.drafter == "auto" and not settings.draft_tokens


def candidates(shape: ModelShape, settings: Settings, on_gpu: bool, contexts: Sequence[int]) -> Iterator[Candidate]:
    """The context counts most, then exact attention, then the weights' precision, then speed."""
    levels = _levels(shape, settings, on_gpu)
    can_offload = on_gpu and any(layer.experts for layer in shape.layers)
    least_chunk = LEAST_GPU_CHUNK if on_gpu else CPU_CHUNK
    for context in contexts:
        for pool in _pools(settings, context):
            resident = [Candidate(context, pool, level, least_chunk) for level in levels]
            if not can_offload:
                yield from resident
                continue
            # Dense weights are narrowed before any expert leaves the card, and before the context is paged unasked.
            unasked_paging = pool < context and settings.kv_pool is None
            yield from resident[-1:] if unasked_paging else resident
            yield from _offloading(resident[-1], settings)


def _levels(shape: ModelShape, settings: Settings, on_gpu: bool) -> list[str]:
    """`compact` is never chosen: it narrows experts that were published at 8 bits, at a cost that is not known."""
    if settings.weights != "auto":
        return [settings.weights]
    if not on_gpu or (shape.keeps_precision and requantises(shape, LEVELS["balanced"])):
        return ["shipped"]
    return ["shipped", "balanced"]


def _pools(settings: Settings, context: int) -> list[int]:
    """A context is paged only for `--kv-pool`, or for a `--max-context` that does not fit."""
    if settings.kv_pool is not None:
        return [settings.kv_pool]
    if settings.max_context is None:
        return [context]
    return [context, *(pool for pool in POOLS if pool < context)]


def _offloading(resident: Candidate, settings: Settings) -> Iterator[Candidate]:
    context_was_asked_for = settings.max_context is not None or settings.kv_pool is not None
    needs_the_room = context_was_asked_for or resident.context <= GOOD_CONTEXT
    for chunk in STREAMING_CHUNKS if needs_the_room else STREAMING_CHUNKS[:1]:
        candidate = replace(resident, chunk=chunk, offloads=True)
        yield candidate
        if drafter_is_optional(settings):
            yield replace(candidate, dflash=False)
