"""Sampling with no sort and no host sync.

One pass finds the best logit of each tile of the vocabulary. The top k tokens lie in the top k tiles, so one program
per row then reads only those, finds the top-k and top-p thresholds by bisection, and takes the Gumbel maximum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels import layout
from laguna_kernels.layout import Rows, power_of_two
from laguna_kernels.triton_ops.launch import COUNT, FIELDS, START, Launcher, await_inputs, cdiv

DRAFTING, TOP_K, SEED_LOW, SEED_HIGH = map(
    tl.constexpr, (layout.DRAFTING, layout.TOP_K, layout.SEED_LOW, layout.SEED_HIGH)
)
TEMPERATURE, TOP_P, MIN_P, CUTOFF = map(tl.constexpr, (layout.TEMPERATURE, layout.TOP_P, layout.MIN_P, layout.CUTOFF))
TILE, TILES_AT_ONCE = tl.constexpr(128), tl.constexpr(32)
MOST_DRAFT_TOP_K = tl.constexpr(layout.MOST_DRAFT_TOP_K)
LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Integers that order as these floats do."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, LOWEST - bits, bits)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(control: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first = _mix(tl.load(control + SEED_LOW).to(tl.uint32) + _mix(position + 0x3C6EF372))
    second = _mix(tl.load(control + SEED_HIGH).to(tl.uint32) + _mix(first + position.to(tl.uint32)))
    uniform = tl.minimum(
        (_mix(_mix(tokens.to(tl.uint32) ^ first) + second).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24
    )
    # The series keeps small values exact, and they are the ones that lift an unlikely token.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))


@triton.jit
def _summarise(
    logits: tl.tensor, summary: tl.tensor, stride: int, VOCAB: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Each tile's best logit, its token, and the tile's mass relative to it (NaN if a logit is not finite)."""
    await_inputs(OVERLAP)
    row, tile = tl.program_id(1), tl.program_id(0) * 16 + tl.arange(0, 16)
    token = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(logits + row * stride + token, token < VOCAB, -1e38)
    peak = tl.max(x, 1)
    best = tl.min(tl.where(x == peak[:, None], token, VOCAB - 1), 1)
    summary += row * 3 * PADDED + tile
    tl.store(summary, peak)
    tl.store(summary + PADDED, best.to(tl.float32))
    tl.store(summary + 2 * PADDED, tl.sum(tl.exp(x - peak[:, None]) + x * 0.0, 1))


@triton.jit
def _likeliest(summary: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For rows of summaries [rows, 1]: the best logit, its token, and the row's mass relative to it."""
    tile = tl.arange(0, PADDED)[None, :]
    exists = tile * TILE < VOCAB
    peaks = tl.load(summary + tile, exists, -1e38)
    tokens, masses = tl.load(summary + PADDED + tile, exists, 0.0), tl.load(summary + 2 * PADDED + tile, exists, 0.0)
    peak = tl.max(peaks, 1, keep_dims=True)
    token = tl.min(tl.where(exists & (peaks == peak), tokens.to(tl.int32), VOCAB - 1), 1)
    return tl.reshape(peak, (summary.shape[0],)), token, tl.sum(masses * tl.exp(peaks - peak), 1)


@triton.jit
def _candidates(
    logits: tl.tensor, listed: tl.tensor, first: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    index = first + tl.arange(0, TILES_AT_ONCE)
    token = tl.load(listed + index, index < count, VOCAB)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    return token, tl.load(logits + token, token < VOCAB, float("-inf"))


@triton.jit
def _weigh(
    x: tl.tensor, logits: tl.tensor, listed: tl.tensor, count: tl.tensor, floor: tl.tensor,
    peak: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr, BY_MASS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The number or the mass of the candidates at or above `floor`. `x` holds the first of them, usually all."""
    total = tl.where(_ordered(x) >= floor, tl.exp((x - peak) / temperature) if BY_MASS else 1.0, 0.0)
    for first in range(TILES_AT_ONCE, count, TILES_AT_ONCE):
        _, more = _candidates(logits, listed, first, count, VOCAB)
        total += tl.where(_ordered(more) >= floor, tl.exp((more - peak) / temperature) if BY_MASS else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _bisect(
    x: tl.tensor, logits: tl.tensor, listed: tl.tensor, count: tl.tensor, low: tl.tensor, wanted: tl.tensor,
    peak: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr, BY_MASS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest floor, from `low` up, that keeps `wanted`."""
    high = _ordered(peak)
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, with no overflow
        kept = _weigh(x, logits, listed, count, middle, peak, temperature, VOCAB, BY_MASS)
        low, high = (
            tl.where(kept >= wanted, middle, low),
            tl.where(kept > wanted, high, tl.where(kept == wanted, middle, middle - 1)),
        )
    return low


@triton.jit
def _draw(
    logits: tl.tensor, summary: tl.tensor, listed: tl.tensor, control: tl.tensor, position: tl.tensor, peak: tl.tensor,
    VOCAB: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    floats = control.to(tl.pointer_type(tl.float32))
    temperature, top_p, min_p = tl.load(floats + TEMPERATURE), tl.load(floats + TOP_P), tl.load(floats + MIN_P)
    top_k, tile = tl.load(control + TOP_K), tl.arange(0, PADDED)
    exists = tile * TILE < VOCAB
    peaks = _ordered(tl.load(summary + tile, exists, float("-inf")))
    floor = _ordered(tl.full((), -3e38, tl.float32))
    if (top_k > 0) & (top_k <= tl.cdiv(VOCAB, TILE)):
        high = _ordered(peak)
        while floor < high:
            middle = (floor | high) - ((floor ^ high) >> 1)
            kept = tl.sum((peaks >= middle).to(tl.int32))
            floor, high = (
                tl.where(kept >= top_k, middle, floor),
                tl.where(kept > top_k, high, tl.where(kept == top_k, middle, middle - 1)),
            )
    chosen = (peaks >= floor).to(tl.int32)
    tl.store(listed + tl.cumsum(chosen, 0) - 1, tile, chosen != 0)
    count = tl.sum(chosen)
    tl.debug_barrier()

    _, x = _candidates(logits, listed, 0, count, VOCAB)
    if (top_k > 0) & (top_k < VOCAB):
        floor = _bisect(x, logits, listed, count, floor, top_k.to(tl.float32), peak, temperature, VOCAB, False)
    if top_p < 1:
        wanted = top_p * _weigh(x, logits, listed, count, floor, peak, temperature, VOCAB, True)
        floor = _bisect(x, logits, listed, count, floor, wanted, peak, temperature, VOCAB, True)
    least = tl.where(min_p > 0, tl.log(tl.maximum(min_p, 1e-37)), float("-inf"))
    best, winner = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.int32)
    for first in range(0, count, TILES_AT_ONCE):
        token, more = _candidates(logits, listed, first, count, VOCAB)
        scaled = (more - peak) / temperature
        eligible = (_ordered(more) >= floor) & (scaled >= least)
        scores = tl.where(eligible, scaled + _noise(control, position, token), float("-inf"))
        top = tl.max(scores)
        winner = tl.where(top > best, tl.min(tl.where(scores == top, token, VOCAB)), winner)
        best = tl.maximum(best, top)
    return winner


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["out"])
def _sample(
    logits: tl.tensor, summary: tl.tensor, listed: tl.tensor, control: tl.tensor, out: tl.tensor,
    stride: int, width: int, VOCAB: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0)
    control += row // width * FIELDS
    summary += row * 3 * PADDED
    peaks, tokens, masses = _likeliest(summary + tl.zeros((1, 1), tl.int32), VOCAB, PADDED)
    token, finite = tl.max(tokens), tl.sum(masses) > 0
    if row % width < tl.load(control + COUNT):
        if finite & (tl.load(control + TEMPERATURE) != 0):
            position = tl.load(control + START) + row % width
            token = _draw(
                logits + row * stride, summary, listed + row * PADDED, control, position, tl.max(peaks), VOCAB, PADDED
            )
        tl.store(out + row, tl.where(finite, token, -1))


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["tokens"])
def _propose(
    logits: tl.tensor, summary: tl.tensor, listed: tl.tensor, control: tl.tensor, tokens: tl.tensor,
    stride: int, width: int, VOCAB: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    sequence, offset = tl.program_id(0), tl.arange(0, 16)
    control += sequence * FIELDS
    count = tl.load(control + COUNT)
    if (tl.load(control + DRAFTING) != 0) & (count > 1):
        row, drafts = sequence * width + tl.minimum(offset, count - 1), (offset > 0) & (offset < count)
        peak, token, mass = _likeliest(summary + row[:, None] * 3 * PADDED, VOCAB, PADDED)
        top_k = tl.load(control + TOP_K)
        first_is_finite = tl.sum(tl.where(offset == 1, mass, 0.0)) > 0
        if first_is_finite & (tl.load(control + TEMPERATURE) != 0) & (top_k > 0) & (top_k <= MOST_DRAFT_TOP_K):
            first = sequence * width + 1
            drawn = _draw(
                logits + first * stride, summary + first * 3 * PADDED, listed + sequence * PADDED, control,
                tl.load(control + START), tl.sum(tl.where(offset == 1, peak, 0.0)), VOCAB, PADDED,
            )  # fmt: skip
            token = tl.where(offset == 1, drawn, token)
        confidence = tl.cumprod(tl.where(drafts, tl.where(mass > 0, 1 / mass, 0.0), 1.0), 0)
        confident = drafts & (confidence >= tl.load(control.to(tl.pointer_type(tl.float32)) + CUTOFF))
        tl.store(tokens + row, token, drafts)
        tl.store(control + COUNT, 1 + tl.sum(confident.to(tl.int32)))


class SamplingOps(Launcher):
    def sample(self, logits: Tensor, rows: Rows, out: Tensor) -> None:
        summary = self._summary(logits)
        listed = self.empty(rows.total, summary.shape[2], dtype=torch.int32)
        self.launch(
            _sample, (rows.total,), logits, summary, listed, rows.control, out, logits.stride(0), rows.width,
            logits.shape[1], summary.shape[2], num_warps=8,
        )  # fmt: skip

    def propose(self, logits: Tensor, rows: Rows, tokens: Tensor) -> None:
        summary = self._summary(logits)
        sequences = rows.control.shape[0]
        listed = self.empty(sequences, summary.shape[2], dtype=torch.int32)
        self.launch(
            _propose, (sequences,), logits, summary, listed, rows.control, tokens, logits.stride(0), rows.width,
            logits.shape[1], summary.shape[2], num_warps=16,
        )  # fmt: skip

    def _summary(self, logits: Tensor) -> Tensor:
        rows, vocab = logits.shape
        programs = cdiv(vocab, 16 * TILE.value)
        summary = self.empty(rows, 3, power_of_two(16 * programs), dtype=torch.float32)
        self.launch(_summarise, (programs, rows), logits, summary, logits.stride(0), vocab, summary.shape[2])
        return summary
