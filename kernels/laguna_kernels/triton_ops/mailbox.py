"""The GPU's side of the mailbox: asking the CPU for experts, taking its answers, and reading unpinned memory.

No wait is without a limit. A kernel that gives up says so in the mailbox, which the host reads before any token.
"""

import triton
import triton.language as tl

from laguna_kernels import layout
from laguna_kernels.layout import Mailbox, Traffic

ASKED, LAYER, ROWS, ANSWERED = map(tl.constexpr, (layout.ASKED, layout.LAYER, layout.ROWS, layout.ANSWERED))
CHANNELS = tl.constexpr(layout.CHANNELS)
FAILURE_WORDS = tl.constexpr(layout.FAILURE_WORDS)
ON_CPU = tl.constexpr(layout.ON_CPU)
PIECE_SHIFT = tl.constexpr(layout.PIECE_SHIFT)
PIECE_UNITS = tl.constexpr(layout.PIECE_BYTES // layout.OFFSET_UNIT)
UNIT_WORDS = tl.constexpr(layout.OFFSET_UNIT // 4)
STEP = tl.constexpr(4096)  # values that a program has in flight


@triton.jit
def _flush(NATIVE: tl.constexpr) -> None:
    """The host sees all that this program has written before it sees anything that it writes next."""
    if NATIVE:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def _wait_for(word: tl.tensor, value: tl.tensor, failures: tl.tensor, patience: tl.tensor) -> tl.tensor:
    """Gives whether the host wrote that value in time."""
    looks_left = tl.load(patience, volatile=True)
    seen = tl.load(word, volatile=True)
    while (seen != value) & (looks_left > 0):
        seen = tl.load(word, volatile=True)
        looks_left -= 1
    tl.store(failures + tl.arange(0, FAILURE_WORDS), 1, seen != value)
    tl.store(patience, 0, seen != value)
    return seen == value


@triton.jit
def ask(
    mailbox: Mailbox, traffic: Traffic, x: tl.tensor, routed: tl.tensor, shares: tl.tensor, sources: tl.tensor,
    homes: tl.tensor, layer: int, rows: int, pairs: int, HIDDEN: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    """Posts the rows, and the pairs whose expert's source is ON_CPU."""
    for first in range(0, rows * HIDDEN, STEP):
        at = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        bits = tl.load(x + at, at < rows * HIDDEN).to(tl.float32).to(tl.int32, bitcast=True)
        tl.store(mailbox.inputs + at, (bits >> 16).to(tl.int16), at < rows * HIDDEN)
    for first in range(0, pairs, 128):
        pair = first + tl.arange(0, 128)
        expert = tl.load(routed + pair, pair < pairs, -1)
        on_cpu = tl.load(sources + expert, expert >= 0, 0, volatile=True) == ON_CPU
        tl.store(mailbox.homes + pair, tl.load(homes + expert, on_cpu, 0), pair < pairs)
        tl.store(mailbox.shares + pair, tl.load(shares + pair, pair < pairs), pair < pairs)
    tl.store(mailbox.header + LAYER, layer)
    tl.store(mailbox.header + ROWS, rows)
    number = (tl.load(traffic.asked) + 1) & 0x3FFFFFFF
    _flush(NATIVE)
    tl.store(mailbox.header + ASKED, number, cache_modifier=".wt")
    tl.store(traffic.asked, number)
    _flush(NATIVE)


@triton.jit
def collect(
    header: tl.tensor, outputs: tl.tensor, failures: tl.tensor, asked: tl.tensor, patience: tl.tensor,
    out: tl.tensor, pair: tl.tensor, HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the CPU's row for one pair. Without an answer, the row is not a number."""
    answered = _wait_for(header + ANSWERED, tl.load(asked), failures, patience)
    for first in tl.static_range(0, HIDDEN, 2048):
        column = first + tl.arange(0, 2048)
        bits = tl.load(outputs + pair * HIDDEN + column, column < HIDDEN, volatile=True)
        values = (tl.where(answered, bits.to(tl.int32), 0x7FC0) << 16).to(tl.float32, bitcast=True)
        tl.store(out + pair * HIDDEN + column, values.to(out.dtype.element_ty), column < HIDDEN)


@triton.jit
def copy_staged(
    mailbox: Mailbox, traffic: Traffic, source: tl.tensor, writing: tl.tensor, size: tl.tensor, NATIVE: tl.constexpr
) -> None:
    """This program's share of a copy from the offset `source`, which is not pinned. The programs own the channels in
    turn, and each names all of its pieces at once, so that the workers copy the later ones while it reads the first."""
    channel = tl.arange(0, CHANNELS)
    owned = channel % tl.num_programs(0) == tl.program_id(0)
    for first in range(0, size, CHANNELS * PIECE_UNITS):
        starts = first + channel * PIECE_UNITS
        names = (source + starts) << PIECE_SHIFT | tl.minimum(size - starts, PIECE_UNITS)
        tl.debug_barrier()  # the buffers' last pieces have been read
        tl.store(mailbox.pieces + channel, names, owned & (starts < size), cache_modifier=".wt")
        _flush(NATIVE)
        pieces = tl.minimum(tl.cdiv(size - first, PIECE_UNITS), CHANNELS)
        for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
            _wait_for(mailbox.pieces + piece, 0, mailbox.failures, traffic.patience)
            start = first + piece * PIECE_UNITS
            words = tl.minimum(size - start, PIECE_UNITS) * UNIT_WORDS
            reading = mailbox.staging + piece * (PIECE_UNITS * UNIT_WORDS)
            for done in range(0, words, STEP):
                word = tl.multiple_of(done, STEP) + tl.arange(0, STEP)
                values = tl.load(reading + word, word < words, volatile=True)
                tl.store(writing + start * UNIT_WORDS + word, values, word < words)
