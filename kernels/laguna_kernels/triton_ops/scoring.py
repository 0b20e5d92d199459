"""Scoring host pages by the sketch of their keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Sketch
from laguna_kernels.triton_ops import tiles
from laguna_kernels.triton_ops.launch import PAGE, Launcher, await_inputs, cdiv
from laguna_kernels.triton_ops.paging import rotate
from laguna_kernels.triton_ops.product import load_scale
from laguna_kernels.triton_ops.records import HeadShape
from laguna_kernels.triton_ops.step_attention import LOG2_E, NO_KEY_YET

# A page's keys are centred on their mean, so its best key scores about 0 or more. This offset then does the work of a
# running maximum. A page's mass is capped at 2 ** 190 times that of its mean key.
OFFSET = tl.constexpr(64.0)
PER_NAT = tl.constexpr(LOG2_E)


@triton.jit
def _levels(words: tl.tensor, FIELD: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """2 * code - 3 for one two-bit field of every word. In bf16 that is (128 + 2 * code) - 131, two at a time."""
    if NATIVE:
        levels = tl.inline_asm_elementwise(
            "{.reg .b32 w, a, one, b; mov.b32 one, 0x3f803f80; mov.b32 b, 0xc303c303; shf.r.wrap.b32 w, $1, $1, $2;"
            "lop3.b32 a, w, 0x00060006, 0x43004300, 0xea; fma.rn.bf16x2 $0, a, one, b;}",
            "=r,r,r,r", [words, tl.full(words.shape, 2 * FIELD - 1, tl.int32)], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        levels = 2 * ((words >> (2 * FIELD)) & 3) - 3
    return levels


@triton.jit
def _pair(words: tl.tensor, FIRST: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    return tl.join(_levels(words, FIRST, NATIVE), _levels(words, FIRST + 1, NATIVE))


@triton.jit
def _unpack_keys(words: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """[keys, words] to [keys, 8 * words], field by field. Joins stay within a thread's registers."""
    low = tl.join(_pair(words, 0, NATIVE), _pair(words, 2, NATIVE))
    high = tl.join(_pair(words, 4, NATIVE), _pair(words, 6, NATIVE))
    return tl.reshape(tl.permute(tl.join(low, high), (0, 4, 3, 2, 1)), (words.shape[0], 8 * words.shape[1]))


@triton.jit
def _unpacked_order(DIM: tl.constexpr) -> tl.tensor:
    """The dimension in each column of `_unpack_keys`."""
    WORDS: tl.constexpr = DIM // 8
    column = tl.arange(0, DIM)
    return column // WORDS % 4 * (DIM // 4) + column % WORDS * 2 + column // (4 * WORDS)


@triton.jit(do_not_specialize=["pairs"])
def _rotate_queries(
    queries: tl.tensor, out: tl.tensor, pairs: int, scale: float,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    pair, head, dim = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1), tl.arange(0, DIM)[None, :]
    vector = (pair // GROUP * KV + head) * GROUP + pair % GROUP
    q = rotate(tl.load(queries + vector * DIM + dim, pair < pairs, 0.0), _unpacked_order(DIM)) * scale
    tl.store(out + (head * pairs + pair) * DIM + dim, q.to(out.dtype.element_ty), pair < pairs)


@triton.jit
def _load_queries(queries: tl.tensor, pair: tl.tensor, pairs: int, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(queries + pair * DIM + tl.arange(0, DIM)[:, None], pair < pairs, 0.0)


@triton.jit
def _log_mass(total: tl.tensor, mean: tl.tensor, q: tl.tensor) -> tl.tensor:
    return tl.dot(mean, q, input_precision="ieee") + tl.clamp(tl.log2(total), -126.0, 126.0) + OFFSET


@triton.jit(do_not_specialize=["pairs", "count"], do_not_specialize_on_alignment=["host_pages"])
def _mass(
    queries: tl.tensor, host_pages: tl.tensor, sketch: Sketch, out: tl.tensor, pairs: int, count: int,
    HEADS: tl.constexpr, TILE: tl.constexpr, NARROW: tl.constexpr, NATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are one key from each of its pages. So keys go from their codes to the tensor cores in registers,
    and a page's sum stays in one thread. Queries come in two tiles, because their number is no power of two."""
    DIM: tl.constexpr = HEADS.dim
    PAGES: tl.constexpr = TILE.outputs
    WIDE: tl.constexpr = TILE.rows
    means, sizes, codes = sketch
    await_inputs(OVERLAP)
    page, head = tl.program_id(1) * PAGES + tl.arange(0, PAGES)[:, None], tl.program_id(2)
    first = tl.program_id(0) * (WIDE + NARROW)
    wide, narrow = first + tl.arange(0, WIDE)[None, :], first + WIDE + tl.arange(0, NARROW)[None, :]
    queries += head * pairs * DIM
    q = _load_queries(queries, wide, pairs, DIM), _load_queries(queries, narrow, pairs, DIM)
    items = tl.load(host_pages + page, page < count, 0) * HEADS.kv + head
    wide_total, narrow_total = tl.zeros((PAGES, WIDE), tl.float32), tl.zeros((PAGES, NARROW), tl.float32)
    WORDS: tl.constexpr = DIM // 8
    for offset in tl.range(0, PAGE, num_stages=TILE.stages):
        key = items * PAGE + offset
        words = tl.load(codes.to(tl.pointer_type(tl.int16)) + key * WORDS + tl.arange(0, WORDS)[None, :])
        keys, size = _unpack_keys(words, NATIVE).to(q[0].dtype), 0.5 * load_scale(sizes, key)
        scores = tl.dot(keys, q[0], input_precision="ieee"), tl.dot(keys, q[1], input_precision="ieee")
        wide_total += tl.exp2(scores[0] * size - OFFSET)
        narrow_total += tl.exp2(scores[1] * size - OFFSET)
    mean = tl.load(means + items * DIM + _unpacked_order(DIM)[None, :])
    out += head * pairs * count + page
    tl.store(out + wide * count, _log_mass(wide_total, mean, q[0]) / PER_NAT, (wide < pairs) & (page < count))
    tl.store(out + narrow * count, _log_mass(narrow_total, mean, q[1]) / PER_NAT, (narrow < pairs) & (page < count))


@triton.jit(do_not_specialize=["count"])
def _totals(mass: tl.tensor, totals: tl.tensor, count: int, OVERLAP: tl.constexpr) -> None:
    """The log of one query's whole mass, with the first page and without."""
    await_inputs(OVERLAP)
    mass += tl.program_id(0) * count
    peak, total = tl.full((), NO_KEY_YET, tl.float32), 0.0
    for first in range(1, count, 2048):
        page = first + tl.arange(0, 2048)
        logs = tl.load(mass + page, page < count, float("-inf"))
        higher = tl.maximum(peak, tl.max(logs))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(logs - higher))
    sink, later = tl.load(mass), peak + tl.log(total)
    tl.store(totals + 2 * tl.program_id(0), tl.maximum(sink, later) + tl.log(1 + tl.exp(-tl.abs(sink - later))))
    tl.store(totals + 2 * tl.program_id(0) + 1, later)


@triton.jit(do_not_specialize=["pairs", "count"])
def _top_shares(
    mass: tl.tensor, totals: tl.tensor, out: tl.tensor, pairs: int, count: int, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    page, head = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1)
    whole, later = tl.full((32, 32), float("-inf"), tl.float32), tl.full((32, 32), float("-inf"), tl.float32)
    for first in range(0, pairs, 32):
        pair = head * pairs + tl.minimum(first + tl.arange(0, 32), pairs - 1)[:, None]  # a repeat changes no maximum
        logs = tl.load(mass + pair * count + page[None, :], (page < count)[None, :], 0.0)
        whole = tl.maximum(whole, logs - tl.load(totals + 2 * pair))
        later = tl.maximum(later, logs - tl.load(totals + 2 * pair + 1))
    out += head * count + page
    tl.store(out, tl.max(whole, 0), page < count)
    tl.store(out + tl.num_programs(1) * count, tl.where(page > 0, tl.max(later, 0), float("-inf")), page < count)


class ScoringOps(Launcher):
    def page_mass(self, queries: Tensor, sketch: Sketch, layer: int, host_pages: Tensor) -> Tensor:
        rows, heads, dim = queries.shape
        kv, count = sketch.means.shape[2], host_pages.shape[0]
        pairs, (tile, narrow) = rows * heads // kv, tiles.scoring_tile(self.card)
        rotated, out = self.empty(kv, pairs, dim), self.empty(kv, pairs, count, dtype=torch.float32)
        self.launch(
            _rotate_queries, (cdiv(pairs, 16), kv), queries.contiguous(), rotated, pairs, dim**-0.5 * LOG2_E,
            kv, heads // kv, dim, overlap=False,
        )  # fmt: skip
        self.launch(
            _mass, (cdiv(pairs, tile.rows + narrow), cdiv(count, tile.outputs), kv),
            rotated, host_pages, Sketch(sketch.means[layer], sketch.sizes[layer], sketch.codes[layer]), out, pairs,
            count, HeadShape(kv, heads // kv, dim), tile, narrow, self.card.native,
            num_warps=tile.warps, maxnreg=tile.registers, overlap=False,
        )  # fmt: skip
        return out

    def top_shares(self, mass: Tensor) -> Tensor:
        kv, pairs, count = mass.shape
        totals, out = self.empty(kv, pairs, 2, dtype=torch.float32), self.empty(2, kv, count, dtype=torch.float32)
        self.launch(_totals, (kv * pairs,), mass, totals, count, overlap=False)
        self.launch(_top_shares, (cdiv(count, 32), kv), mass, totals, out, pairs, count, overlap=False)
        return out
