"""Moving pages to and from the archive, sketching their keys, and scoring them by the sketch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Archive, Sketch
from laguna_kernels.triton_ops.launch import PAGE, Launcher, await_inputs, cdiv
from laguna_kernels.triton_ops.records import archived_record, load_vectors
from laguna_kernels.triton_ops.step_attention import LOG2_E, NO_KEY_YET

PAGES_AT_ONCE, QUERIES_AT_ONCE = tl.constexpr(16), tl.constexpr(64)


@triton.jit(do_not_specialize=["first_layer"], do_not_specialize_on_alignment=["entries"])
def _move(
    records: tl.tensor, entries: tl.tensor, addresses: tl.tensor, pages: tl.tensor, frames: tl.tensor,
    first_layer: int, FRAME: tl.constexpr, RECORD: tl.constexpr, TO_HOST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    head, layer = tl.program_id(1), tl.program_id(2)
    index = (layer * tl.num_programs(1) + head) * tl.num_programs(0) + tl.program_id(0)
    page = tl.load(pages + index)
    if page >= 0:
        offset = ((first_layer + layer) * tl.num_programs(1) + head) * RECORD
        pooled = records + tl.load(frames + index).to(tl.int64) * FRAME + offset
        archived = archived_record(records, entries, addresses, page, offset)
        for start in tl.static_range(0, RECORD, 4096):
            word = start + tl.arange(0, 4096)
            words = tl.load((pooled if TO_HOST else archived) + word, word < RECORD)
            tl.store((archived if TO_HOST else pooled) + word, words, word < RECORD)


@triton.jit
def _rotate(x: tl.tensor, dims: tl.tensor) -> tl.tensor:
    """Times these columns of the orthonormal Hadamard matrix, whose sign at (i, j) is the parity of i & j."""
    DIM: tl.constexpr = x.shape[1]
    parity = tl.arange(0, DIM)[:, None] & dims[None, :]
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return tl.dot(x, tl.where(parity & 1 != 0, -1.0, 1.0).to(x.dtype), input_precision="ieee") * DIM**-0.5


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["entries"])
def _sketch(
    records: tl.tensor, entries: tl.tensor, frames: tl.tensor, means: tl.tensor, sizes: tl.tensor, codes: tl.tensor,
    capacity: int, FRAME: tl.constexpr, RECORD: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    index, head, layer, heads = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    frame = tl.load(frames + (layer * heads + head) * tl.num_programs(0) + index).to(tl.int64)
    keys = load_vectors(records + frame * FRAME + (layer * heads + head) * RECORD, 0, DIM)
    keys = _rotate(keys.to(means.dtype.element_ty), tl.arange(0, DIM))
    mean = tl.sum(keys, 0) / PAGE
    keys -= mean[None, :]
    size = tl.sqrt(tl.sum(keys * keys, 1) / DIM)
    levels = (keys >= -size[:, None]).to(tl.int32) + (keys >= 0).to(tl.int32) + (keys >= size[:, None]).to(tl.int32)
    packed = tl.sum(tl.reshape(levels, (PAGE, 4, DIM // 4)) << (2 * tl.arange(0, 4))[None, :, None], 1)
    item = (layer * capacity + tl.load(entries + index)).to(tl.int64) * heads + head
    slot = item * PAGE + tl.arange(0, PAGE)
    tl.store(means + item * DIM + tl.arange(0, DIM), mean.to(means.dtype.element_ty))
    tl.store(sizes + slot, size.to(sizes.dtype.element_ty))
    tl.store(codes + slot[:, None] * (DIM // 4) + tl.arange(0, DIM // 4)[None, :], packed.to(tl.uint8))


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
    """[PAGE, words] to [PAGE, 8 * words], field by field. Joins stay within a thread's registers."""
    low = tl.join(_pair(words, 0, NATIVE), _pair(words, 2, NATIVE))
    high = tl.join(_pair(words, 4, NATIVE), _pair(words, 6, NATIVE))
    return tl.reshape(tl.permute(tl.join(low, high), (0, 4, 3, 2, 1)), (PAGE, 8 * words.shape[1]))


@triton.jit(do_not_specialize=["rows", "count"], do_not_specialize_on_alignment=["entries"])
def _mass(
    queries: tl.tensor, entries: tl.tensor, means: tl.tensor, sizes: tl.tensor, codes: tl.tensor, out: tl.tensor,
    rows: int, count: int, LOG2_E: tl.constexpr, KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    NATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    first, head = tl.program_id(1) * PAGES_AT_ONCE, tl.program_id(2)
    pair = tl.program_id(0) * QUERIES_AT_ONCE + tl.arange(0, QUERIES_AT_ONCE)
    real, dim, slot = pair < rows * GROUP, tl.arange(0, DIM), tl.arange(0, PAGE)
    vector = (pair // GROUP * KV + head) * GROUP + pair % GROUP
    q = tl.load(queries + vector[:, None] * DIM + dim[None, :], real[:, None], 0.0)
    WORDS: tl.constexpr = DIM // 8
    dim = dim // WORDS % 4 * (DIM // 4) + dim % WORDS * 2 + dim // (4 * WORDS)  # the order that keys unpack in
    q = (_rotate(q, dim) * (DIM**-0.5 * LOG2_E)).to(q.dtype)
    page = first + tl.arange(0, PAGES_AT_ONCE)
    items = tl.load(entries + page, page < count, 0) * KV + head
    logs = tl.dot(q, tl.load(means + items[None, :] * DIM + dim[:, None]), input_precision="ieee")
    for index in tl.range(first, tl.minimum(first + PAGES_AT_ONCE, count), num_stages=3):
        keys = (tl.load(entries + index) * KV + head) * PAGE + slot
        words = tl.load(codes.to(tl.pointer_type(tl.int16)) + keys[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
        scores = tl.dot(q, tl.trans(_unpack_keys(words, NATIVE).to(q.dtype)), input_precision="ieee")
        scores *= 0.5 * tl.load(sizes + keys).to(tl.float32)[None, :]
        peak = tl.max(scores, 1)
        log = peak + tl.log2(tl.sum(tl.exp2(scores - peak[:, None]), 1))
        logs += tl.where(page[None, :] == index, log[:, None], 0.0)
    where = out + (head * rows * GROUP + pair)[:, None] * count + page[None, :]
    tl.store(where, logs / LOG2_E, real[:, None] & (page < count)[None, :])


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


class PagingOps(Launcher):
    def move_pages(
        self, records: Tensor, archive: Archive, lane: int, layer: int, pages: Tensor, frames: Tensor, to_host: bool
    ) -> None:
        words = records.view(torch.int32)
        self.launch(
            _move, tuple(reversed(pages.shape)), words, archive.pages[lane], archive.addresses,
            pages.contiguous(), frames.contiguous(), layer, words.stride(0), words.shape[3], to_host, overlap=False,
        )  # fmt: skip

    def sketch_pages(self, records: Tensor, sketch: Sketch, entries: Tensor, frames: Tensor) -> None:
        self.launch(
            _sketch, tuple(reversed(frames.shape)), records, entries, frames.contiguous(),
            sketch.means, sketch.sizes, sketch.codes, sketch.means.shape[1],
            records.stride(0), records.shape[3], sketch.means.shape[3], num_warps=8, overlap=False,
        )  # fmt: skip

    def page_mass(self, queries: Tensor, sketch: Sketch, layer: int, entries: Tensor) -> Tensor:
        rows, heads, dim = queries.shape
        kv, count = sketch.means.shape[2], entries.shape[0]
        out = self.empty(kv, rows * heads // kv, count, dtype=torch.float32)
        self.launch(
            _mass, (cdiv(out.shape[1], QUERIES_AT_ONCE.value), cdiv(count, PAGES_AT_ONCE.value), kv),
            queries.contiguous(), entries, sketch.means[layer], sketch.sizes[layer], sketch.codes[layer], out,
            rows, count, LOG2_E, kv, heads // kv, dim, self.card.native, overlap=False,
        )  # fmt: skip
        return out

    def top_shares(self, mass: Tensor) -> Tensor:
        kv, pairs, count = mass.shape
        totals, out = self.empty(kv, pairs, 2, dtype=torch.float32), self.empty(2, kv, count, dtype=torch.float32)
        self.launch(_totals, (kv * pairs,), mass, totals, count, overlap=False)
        self.launch(_top_shares, (cdiv(count, 32), kv), mass, totals, out, pairs, count, overlap=False)
        return out
