"""Launch settings, by shape and card.

Whatever changes the order of a sum (splits, tile depth) depends on the weight and the card alone, never on the
number of rows and never on autotuning. That is what makes a row's bits independent of its neighbours.
"""

from bisect import bisect
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from laguna_kernels.block_formats import Blocks, OffsetK, SignedK
from laguna_kernels.formats import PLAIN, Integer
from laguna_kernels.layout import PREFILL_SIZES, Weight, power_of_two

MOST_SPLITS = 64  # of attention; the memory plan has room for their partial results


@dataclass(frozen=True)
class Card:
    capability: int  # 86 for sm_86; 0 for Triton's interpreter, and for Intel's cards
    multiprocessors: int = 0
    intel: bool = False
    copy_programs: int = 25  # they keep the link full; an expert of XS is 99 or 195 of their steps

    @property
    def interpreted(self) -> bool:
        return not (self.capability or self.intel)

    @property
    def native(self) -> bool:
        """Inline PTX runs."""
        return self.capability > 0

    @property
    def overlaps(self) -> bool:
        """A kernel may start before the one ahead of it ends (programmatic dependent launch)."""
        return self.capability >= 90

    @property
    def large(self) -> bool:
        """Over 200 KiB of shared memory per block, where consumer cards have 99."""
        return self.capability in (90, 100, 103)


class Tile(NamedTuple):
    outputs: int  # weight rows, or keys
    rows: int
    warps: int
    stages: int
    splits: int = 1  # programs that share a tile's inputs
    registers: int | None = None  # left to itself, ptxas spills a word or two to fit one more program
    early: int = 0  # units of weights that L2 fetches while the kernel ahead still runs


def _row_tile(card: Card, rows: int) -> int:
    # Rows are the columns of the matrix instruction, and a column's sum does not depend on how many there are.
    # Intel's has 16 of them.
    return 8 if rows <= 8 and not card.intel else 16 if rows <= 16 or not card.large else 32


def _divisor(most: int, units: int) -> int:
    """The largest power of two, up to `most`, that divides the count of units."""
    return gcd(1 << (max(most, 1).bit_length() - 1), units)


def _registers(card: Card) -> int | None:
    return None if card.large else 168


def _prefill_size(rows: int) -> int:
    return bisect(PREFILL_SIZES, rows) - 1


def _prefill_tile(card: Card) -> Tile:
    """An Intel warp has 16 threads, so the same tile takes more of them."""
    return Tile(128, 64, 16 if card.intel else 4, 3)


def expands(card: Card, weight: Weight, rows: int) -> bool:
    """Whether a prefill unpacks the weight once instead of in every tile. Only large cards multiply so fast."""
    if not card.large or weight.input_group:
        return False
    if isinstance(weight.format, OffsetK | SignedK):  # unpacking these takes as long as multiplying 128 rows
        return _prefill_size(rows) > 1
    return weight.format == Integer(8, 128) and _prefill_size(rows) > 0


def _linear_prefill_tile(card: Card, weight: Weight, rows: int, gated: bool) -> Tile:
    size = _prefill_size(rows)
    if not card.native or weight.input_group:
        return _prefill_tile(card)
    few_large_tiles = weight.outputs * (1, 2, 8, 16, 48)[size] < 40 * card.multiprocessors
    if few_large_tiles and not gated:
        return Tile(64, 64, 4, 4) if size else Tile(32, 32, 2, 6)
    if not card.large:
        return _prefill_tile(card)
    return Tile(128, 256, 8, 4) if size >= 3 and weight.format == PLAIN else Tile(128, 128, 8 if gated else 4, 3)


def linear_tile(card: Card, weight: Weight, rows: int, prefill: bool, gated: bool) -> Tile:
    if prefill:
        return _linear_prefill_tile(card, weight, rows, gated)
    outputs, programs = (128, 4) if card.interpreted else (32, 5 * card.multiprocessors)
    tiles, units = -(-weight.outputs // outputs), weight.data.shape[-3]
    splits = 1 if gated else _divisor(min(programs // tiles, 8), units)
    # Fetching more than this slows the norm ahead by as much as it saves.
    early = int(weight.outputs > weight.inputs)
    warps = 1 if card.large and rows <= 8 and isinstance(weight.format, Blocks) else 2  # a warp's outputs share work
    return Tile(outputs, _row_tile(card, rows), warps, 4, splits, _registers(card), early)


def router_tile(card: Card, rows: int) -> Tile:
    """Every tile of outputs adds up the rows' parts again, so many rows get fewer tiles."""
    return Tile(128 if rows > 16 or card.interpreted else 64, _row_tile(card, 8), 4, 1, registers=255)


def router_depth(card: Card, hidden: int) -> int:
    """The inputs of one split."""
    return max(power_of_two(hidden) // (2 if card.interpreted else 16), 32)


def expert_tile(card: Card, rows: int, prefill: bool, gated: bool, rounds: bool) -> Tile:
    """With `rounds`, a prefill's inputs have 8 bits, and it needs a second accumulator."""
    if prefill:  # the longer the pass, the more rows an expert has
        size = _prefill_size(rows)
        if card.native and size < 2:
            return Tile(64, 8 << size, 2, 3)
        return Tile(128, 128, 4, 2) if card.large and size == 4 and not rounds else _prefill_tile(card)
    # Narrow tiles spread a few rows' experts over the card, but a gated tile must hold a whole run of a short grid.
    if card.large and rows <= 8 and not gated:
        return Tile(32, 8, 1, 3)
    if card.large and 2 < rows <= 8:
        return Tile(64, 8, 2, 3)
    outputs, warps = 128 if card.interpreted else 64, 4 if card.intel else 2
    return Tile(outputs, _row_tile(card, 8), warps, 4 if gated else 3, registers=_registers(card))


def digit_tile(card: Card, tile: Tile, rows: int) -> Tile:
    """For a few rows, of which each takes two columns. With one or two, the loop mostly waits for memory."""
    return tile._replace(rows=4, stages=5 if card.large and rows <= 2 else tile.stages)


def step_attention_tile(card: Card, window: int, kv_heads: int, queries: int, streams: bool) -> Tile:
    """`queries` are one sequence's, for one KV head. On a consumer card a tall tile's padding would cost more than
    unpacking a page again. With `streams`, a second loop reads pages from host memory."""
    tall = card.large and queries > 32
    if window:  # it spans at most this many pages, so that each program takes one
        splits = min(-(-window // 64) + 2, 16)
        return Tile(64, 64, 4, 1, splits) if tall else Tile(64, 16, 4, 1, splits, 96)
    # So many programs of 8-bit pages run on a multiprocessor at once. A few more would make a second wave as long.
    at_once = 3 if card.large else 4
    splits = 2 if card.interpreted else min(max(at_once * card.multiprocessors // kv_heads, 1), MOST_SPLITS)
    if card.large:
        return Tile(64, 64, 4, 3, splits, 168) if tall else Tile(64, 16, 4, 5, splits, 128)
    if queries > 48 and card.capability in (86, 89):  # it would spill on later cards
        warps = 4 if streams else 2  # two have too few registers for both loops
        return Tile(64, 32, warps, 2, splits, 255)
    return Tile(64, 16, 4, 3, splits, _registers(card))


def chunk_attention_tile(card: Card, window: int) -> Tile:
    if card.large:
        return Tile(32, 64, 4, 3) if window else Tile(128, 128, 8, 3)
    if not card.native:
        return Tile(32, 64, 8, 3) if card.intel else Tile(64, 64, 4, 3)
    # With fewer rows than a head has dimensions, Triton splits a row among warps, and its softmax needs barriers.
    return Tile(32, 128, 4, 3)


def page_attention_tile(card: Card) -> Tile:
    """For a prompt's rows past the pool. Its keys must lie within one page."""
    if card.interpreted:
        return Tile(32, 256, 4, 3)
    return Tile(64, 64, 4, 3) if card.large else chunk_attention_tile(card, 0)


def run_splits(splits: int) -> int:
    """A row past the pool has programs of its own and fewer keys, so it uses only the first of a layer's splits."""
    return min(splits, 32)


def run_attention_tile(card: Card, splits: int) -> Tile:
    return Tile(64, 16, 4, 2, run_splits(splits), 128)


def scoring_tile(card: Card, queries: int, prefill: bool) -> Tile:
    """Pages by queries, which are one sequence's for one KV head. A cycle has too few to fill tall tiles."""
    if (card.large and prefill) or (card.interpreted and queries > 16):
        return Tile(64, 64, 4, 2)
    rows = 8 if queries <= 8 and card.native else 16
    return Tile(64, rows, 4, 2, registers=_registers(card) or 128)
