"""The tensors that the ops share, and how each is laid out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from laguna_kernels.formats import Grid, WeightFormat

PAGE = 64  # positions in a page
DIGIT_RUN = 128  # inputs; the group of the weights that a cycle can multiply as integers
OUTPUT_MULTIPLE = 128  # the kernels pad a weight's outputs to their widest tile, so that loads need no mask

# The logit of a token that must not be drawn: finite, and so low that the sampler skips tiles that have no other.
FORBIDDEN = -3.2e38
MOST_DRAFT_TOP_K = 64  # a draw among more tokens would cost a cycle more than a better draft gains

# Columns of `Rows.control`. TEMPERATURE to CUTOFF hold float32 bits.
SLOT, START, COUNT, SHIFT, DRAFTING, TOP_K, SEED_LOW, SEED_HIGH, TEMPERATURE, TOP_P, MIN_P, CUTOFF, CHAINED = range(13)
PINNED = CHAINED + 1
FIELDS = 16
BLOCK = 32  # the most rows of one sequence in a cycle
OFFSET_UNIT = 64  # bytes; see `ExpertTable`
MESSAGE = FIELDS + 2 * BLOCK  # control, tokens and samples
CHUNK = DRAFTING  # in a prefill, this column holds the number of the row's chunk
MAX_CHUNKS = 32  # in one prefill pass
PREFILL_SIZES = (1, 129, 513, 2048, 6144)  # from each of these row counts on, a prefill pass has tiles of its own

# The hand-off between the GPU and the CPU's workers. See `Mailbox`.
ASKED, LAYER, ROWS = range(3)  # words of its header that the GPU writes
ANSWERED = 32  # the word that the CPU writes, on another cache line
CHANNELS = 64  # pieces that can be staged at once
PIECE_BYTES = 64 << 10
PIECE_SHIFT = 12  # a piece is named by its offset, shifted by so many bits, plus its size
FAILURE_WORDS = 256  # at least one for every thread of a program, since each runs out of patience by itself
ON_CPU = 1 << 62  # in place of an offset: the CPU computes this expert

# How a layer's misses are split, and which experts stay on the device.
COST_MEMORY = 0.98  # of the link's and the CPU's measured costs, per layer that uses them
EXTRA_ROW = 0.3  # what each further row adds to the CPU's time for an expert, as a share of it
HAND_OFF = 10.0  # microseconds that asking the CPU costs
STAGING = 1.0  # the CPU's time to stage an expert, as a share of its time to compute one
FUTURE_HITS = 2.0  # misses that an expert is expected to save, for each point by which its score beats its victim's
SCORE_DECAY = 0.5 ** (1 / 16)  # in each pass


@dataclass(frozen=True)
class Chunk:
    """The part of one prompt that a prefill pass reads."""

    slot: int
    start: int
    count: int
    shift: int = 0
    pinned: int = 1  # leading pages that every row sees
    question: int | None = None  # from this position on, rows see everything


@dataclass(frozen=True)
class Staging:
    """Where each chunk's keys go in one buffer, from which attention reads them as plain rows. See `chunks.py`."""

    table: Tensor  # int32 [MAX_CHUNKS, FIELDS]
    positions: int  # the buffer's length
    chunks: int  # the most that the table may hold


@dataclass(frozen=True)
class Rows:
    """The rows of one forward pass: `width` for each sequence, of which the first COUNT are real.

    Row i of a sequence is at position START + i. SHIFT is the number of leading positions that its page table
    leaves out. It is 0 until the sequence outgrows the pool.

    A prefill has its own arithmetic however short it is. Its `chunks` lie end to end, and every row has a control of
    its own, whose COUNT is the rows left in its chunk.
    """

    control: Tensor  # int32 [sequences, FIELDS]
    width: int
    chunks: tuple[Chunk, ...] = ()
    stagings: dict[int, list[Staging]] = field(default_factory=dict)  # by window; for 0, one for each segment
    may_choose: bool = True  # if not, no sequence of a cycle chooses its keys, and those kernels are left out

    @property
    def total(self) -> int:
        return self.control.shape[0] * self.width

    @property
    def prefill(self) -> bool:
        return bool(self.chunks)


@dataclass(frozen=True)
class CycleBuffers:
    """A cycle's fixed buffers. Cycles use the two messages in turn, so the host can write one while the other runs."""

    rows: Rows
    tokens: Tensor  # int32 [rows], like the next two: each block's anchor and drafts
    masked: Tensor  # the anchor and mask tokens, for the drafter
    samples: Tensor
    messages: Tensor  # int32 [sequences, 2, MESSAGE], in pinned host memory
    turns: Tensor  # int32 [sequences]: the message of the next cycle


@dataclass(frozen=True)
class Weight:
    """A matrix, or a stack of experts, in the layout of the back end that packed it."""

    data: Tensor
    scales: Tensor | None
    format: WeightFormat
    outputs: int
    inputs: int
    input_group: int = 0  # if set, a prefill rounds its inputs to 8 bits, with a scale for every so many
    grid: Grid | None = None  # if set, a cycle's inputs lie on it, and the CPU can give the same bits

    @property
    def depth(self) -> int:
        """The inputs that a cycle sums before it applies their scale."""
        return min(self.format.group, self.grid.size) if self.grid else self.format.group

    def first(self, outputs: int) -> "Weight":
        """The same weight, cut to its leading outputs."""
        return replace(self, outputs=outputs)


@dataclass(frozen=True)
class Mlp:
    gate_up: Weight  # from `pack_gated`
    down: Weight

    @property
    def tensors(self) -> list[Tensor]:
        """In the order in which they lie in a cached expert."""
        parts = (self.gate_up.data, self.gate_up.scales, self.down.data, self.down.scales)
        return [part for part in parts if part is not None]

    def as_bytes(self) -> Tensor:
        """uint8 [experts, bytes]."""
        return torch.cat([tensor.flatten(1).view(torch.uint8) for tensor in self.tensors], 1)

    @property
    def exact(self) -> bool:
        return self.down.grid is not None

    def with_grids(self) -> "Mlp":
        """The same experts with exact sums, if both formats allow that.

        The hidden values' grid is short, because one program of the first product must hold a whole run of it.
        """
        inputs = self.gate_up.format.grid(short=False)
        hidden = self.down.format.grid(short=True)
        if inputs is None or hidden is None:
            return self
        return Mlp(replace(self.gate_up, grid=inputs), replace(self.down, grid=hidden))


@dataclass(frozen=True)
class Router:
    """How a layer chooses its experts, with the norm that comes before."""

    gains: Tensor
    eps: float
    weight: Weight  # unquantised
    bias: Tensor  # float32 [experts]
    per_token: int
    scale: float  # what the weights of a row's experts add up to


class Digits(NamedTuple):
    """Rows that lie on a grid of DIGIT_RUN inputs, as integers of two bytes."""

    codes: Tensor  # int8 [rows, runs, 2, DIGIT_RUN]: high bytes and low ones, in the order of a weight's
    steps: Tensor  # float32 [rows, runs]


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # int32 [per_token, rows]; -1 for a padding row
    weights: Tensor  # float32 [per_token, rows]
    partial: bool = False  # real rows have -1 too, for experts that another rank holds; those add nothing
    digits: Digits | None = None  # the routed rows again, from a back end that multiplies them so


class Mailbox(NamedTuple):
    """Pinned host memory, through which kernels ask the CPU's workers for two things.

    To have experts computed, a kernel writes the rows and pairs and raises ASKED. The workers write the outputs and
    set ANSWERED to the same number. To read memory that is not pinned, a kernel names a piece in a channel. A worker
    copies it to that channel's staging buffer, and clears the name.
    """

    header: Tensor  # int32
    failures: Tensor  # int32 [FAILURE_WORDS]: set by a kernel that gave up waiting
    cost: Tensor  # float32 [1]: the workers' recent microseconds for one unit of one row; 0 if they must not compute
    homes: Tensor  # int64 [pairs]: the offset of the pair's expert, or 0 if the GPU computes it
    shares: Tensor  # float32 [pairs]
    inputs: Tensor  # int16 [rows, hidden], the bits of bfloat16 like the next
    outputs: Tensor  # int16 [pairs, hidden]
    pieces: Tensor  # int64 [CHANNELS]
    staging: Tensor  # int32 [CHANNELS, PIECE_BYTES / 4]

    @classmethod
    def of(cls, allocate: Callable[[int], Tensor], rows: int, choices: int, hidden: int) -> "Mailbox":
        """For passes of up to so many rows. `allocate` gives so many bytes of host memory."""
        parts = (
            (torch.int32, (2 * ANSWERED,)),
            (torch.int32, (FAILURE_WORDS,)),
            (torch.float32, (1,)),
            (torch.int64, (rows * choices,)),
            (torch.float32, (rows * choices,)),
            (torch.int16, (rows, hidden)),
            (torch.int16, (rows * choices, hidden)),
            (torch.int64, (CHANNELS,)),
            (torch.int32, (CHANNELS, PIECE_BYTES // 4)),
        )
        sizes = [-(-prod(shape) * dtype.itemsize // 256) * 256 for dtype, shape in parts]
        buffers = allocate(sum(sizes)).zero_().split(sizes)
        pairs = zip(buffers, parts, strict=True)
        return cls(*(buffer.view(dtype)[: prod(shape)].view(shape) for buffer, (dtype, shape) in pairs))


class Traffic(NamedTuple):
    """What the layers of the expert cache share on the device."""

    absent: Tensor  # int32 [1]: the experts of each layer that are not on the device
    asked: Tensor  # int32 [1]: the number of the latest request
    patience: Tensor  # int32 [1]: looks at the mailbox before a kernel gives up; 0 once one has
    cpu_cost: Tensor  # float32 [1]: a copy of `Mailbox.cost`
    link_cost: Tensor  # float32 [1]: the link's recent microseconds for one unit
    spill: Tensor  # int64 [1]: the offset of room for one layer's absent experts, or 0 if there is none
    counts: Tensor  # int64: look-ups, misses, missed units, and the nanoseconds that the split expected them to take
    moves: Tensor  # int64 [experts, 3]: the source and target of each copy of one layer, and whether it is pinned
    signals: Tensor  # int32 [CHANNELS]: tells each copying program the number of those copies, plus one

    @classmethod
    def of(cls, device: torch.device, experts: int, patience: int) -> "Traffic":
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        return cls(
            absent=zeros(torch.int32, 1),
            asked=zeros(torch.int32, 1),
            patience=zeros(torch.int32, 1) + patience,
            cpu_cost=zeros(torch.float32, 1),
            link_cost=zeros(torch.float32, 1),
            spill=zeros(torch.int64, 1),
            counts=zeros(torch.int64, 4),
            moves=zeros(torch.int64, experts, 3),
            signals=zeros(torch.int32, CHANNELS),
        )


@dataclass(frozen=True)
class ExpertMemory:
    """Where cached experts can be. Kernels reach any of it by an offset from the first row."""

    first_row: Tensor  # uint8: one expert of every layer. Row r lies r rows before it
    buffers: list[Tensor]  # uint8: the arena, and each host row
    mailbox: Mailbox
    traffic: Traffic

    def offset_of(self, buffer: Tensor) -> int:
        return (buffer.data_ptr() - self.first_row.data_ptr()) // OFFSET_UNIT

    def at(self, like: Tensor, offset: int) -> Tensor:
        """The tensor that lies `offset` units after a contiguous one."""
        address = like.data_ptr() + offset * OFFSET_UNIT
        buffer = next(each for each in self.buffers if 0 <= address - each.data_ptr() < len(each))
        return buffer[address - buffer.data_ptr() :][: like.nbytes].view(like.dtype).view(like.shape)


@dataclass(frozen=True)
class ExpertTable:
    """One layer of the expert cache. Its weights are those of the first row, and an expert's lie its offset further.

    Offsets and sizes count OFFSET_UNIT bytes.
    """

    layer: int  # among those that have experts
    offsets: Tensor  # int64 [experts]: into a row on the device, or to its home
    sources: Tensor  # int64 [experts]: the offset at which this pass reads it, or ON_CPU
    places: Tensor  # int32 [experts]: its row, or -1
    homes: Tensor  # int64 [experts]: the offset of its host copy; 0 if it has none, and so cannot leave
    pinned: Tensor  # int32 [experts]: whether the GPU can read that copy
    scores: Tensor  # float32 [experts]: the passes that used it, each counting less as it ages
    uses: Tensor  # int32 [experts]: the rows that chose it
    span: Tensor  # int64: where the layer starts in a row, and its size
    memory: ExpertMemory


@dataclass(frozen=True)
class Heads:
    """How a fused projection splits up: keys, values, queries, then one gate per query head."""

    queries: int
    kv: int
    dim: int
    rotated: int
    q_norm: Tensor | None  # the gate and both norms come together
    k_norm: Tensor | None
    eps: float


@dataclass(frozen=True)
class Queries:
    values: Tensor  # [rows, heads, dim]
    gates: Tensor  # float32 [rows, heads]
    # A chunk overruns a window ring, so it attends to a copy: [kv heads, 2, staged positions, dim].
    window: Tensor | None = None


def power_of_two(n: int) -> int:
    """The least power of two that is `n` or more."""
    return 1 << max(n - 1, 0).bit_length()


def window_start(start: int, window: int) -> int:
    """The first position of the page that holds the oldest key a query at `start` sees."""
    return max(start - window + 1, 0) // PAGE * PAGE


def record_length(dim: int, dtype: torch.dtype) -> int:
    """A record is one page of one head: keys, values and, in int8, a float32 scale for each of them."""
    return 2 * PAGE * (dim + 4 * (dtype == torch.int8))


def split_records(records: Tensor, dim: int) -> tuple[Tensor, Tensor | None]:
    """Views of [..., record] as values [..., 2, PAGE, dim] and scales [..., 2, PAGE]."""
    values = records[..., : 2 * PAGE * dim].unflatten(-1, (2, PAGE, dim))
    if records.dtype != torch.int8:
        return values, None
    return values, records[..., 2 * PAGE * dim :].view(torch.float32).unflatten(-1, (2, PAGE))


@dataclass(frozen=True)
class HostPages:
    """Sealed pages in host memory. Kernels reach them by address, so that it can grow under a captured graph."""

    table: Tensor  # int32 [slots, logical pages]: the host page that holds each page of a sequence
    addresses: Tensor  # int64 [host pages]
    records: dict[int, Tensor] = field(default_factory=dict)  # each [full layers, kv heads, record], on the host


class Sketch(NamedTuple):
    """Two bits for each dimension of every key of every host page in one layer: [host pages, kv heads, ...].

    Keys are rotated by a Hadamard matrix. A key is about mean + size * (code - 1.5). The size makes that right along
    the key's own direction, so the keys that best match a query are not underrated.
    """

    means: Tensor  # [..., dim]
    sizes: Tensor  # [..., PAGE]
    codes: Tensor  # uint8 [..., PAGE, dim / 4]; byte j holds dimensions j, j + dim / 4, ... from its lowest bits


@dataclass(frozen=True)
class Selection:
    """How one layer's rows past the pool choose their keys, and which runs the pool holds. See `flash.py`.

    While a reply is written, its table's pages after the tail are *lines*, each with room for one run of each head.
    A run has the same place within a page there as in the text.
    """

    attended: int  # keys that a reply's row sees
    sketch: Sketch | None  # without one, the PINNED pages and the newest keys are chosen
    owners: Tensor  # int32 [slots, kv heads, lines]: one more than the run that the line holds, or 0
    freshness: Tensor  # int32, the same: how lately a row chose that run
    counts: Tensor  # int64 [2], shared by the layers: runs that rows chose, and runs that were read from the host


class Choice(NamedTuple):
    """What the rows of a cycle chose. It is undefined for a sequence that is within the pool.

    Without a sketch, nothing is known of the runs that were left out, and nothing stands in for them.
    """

    runs: Tensor  # int32 [rows, kv heads, chosen runs], rising
    stand_ins: Tensor | None = None  # int32, the same: 1 for a run that stands in for those left out, or else 0
    weights: Tensor | None = None  # float32 [rows, heads]: how many times a stand-in's keys count


@dataclass(frozen=True)
class WindowCache:
    """A windowed layer's cache, which is a ring: logical page p is `records[table[slot, p % ring]]`."""

    records: Tensor  # [physical pages, kv heads, record]
    table: Tensor  # int32 [slots, ring]
    window: int


@dataclass(frozen=True)
class PagedCache:
    """A full-attention layer's cache.

    A table lists a sequence's newest pages: page p is `records[table[slot, p - SHIFT / PAGE]]`. Earlier ones are on
    the host.
    """

    records: Tensor  # [physical pages, kv heads, record]
    table: Tensor  # int32 [slots, pages]
    layer: int  # among the full layers
    host: HostPages | None = None
    selection: Selection | None = None  # without one, every row sees every key


Cache = WindowCache | PagedCache
