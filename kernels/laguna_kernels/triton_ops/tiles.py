"""Launch settings, by shape and card.

Whatever changes the order of a sum (splits, tile depth) depends on the weight and the card alone, never on the
number of rows and never on autotuning. That is what makes a row's bits independent of its neighbours.
"""

from dataclasses import dataclass

from laguna_kernels.layout import Weight


@dataclass(frozen=True)
class Card:
    capability: int  # 86 for sm_86; 0 for Triton's interpreter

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


@dataclass(frozen=True)
class Tile:
    outputs: int  # weight rows, or keys
    rows: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: bool = False


def _row_tile(rows: int, most: int) -> int:
    # Rows are the columns of the matrix instruction, and a column's sum does not depend on how many there are.
    return 8 if rows <= 8 else 16 if rows <= 16 else most


def _splits(weight: Weight, outputs: int, programs: int) -> int:
    """Splits the inputs until about `programs` programs share the weight."""
    units, splits = weight.data.shape[-3], 1
    while splits < 8 and units % (2 * splits) == 0 and 2 * splits * -(-weight.outputs // outputs) <= programs:
        splits *= 2
    return splits


def linear_tile(card: Card, weight: Weight, rows: int, bulk: bool, gated: bool) -> Tile:
    if bulk:
        return Tile(128, 128, 8, 3) if card.large else Tile(128, 64, 4, 3)
    outputs = 32 if card.native else 128
    splits = 1 if gated else _splits(weight, outputs, 640 if card.native else 4)
    return Tile(outputs, _row_tile(rows, 32), 2, 4, splits, prefetch=card.overlaps)


def expert_tile(card: Card, weight: Weight, rows: int, bulk: bool, gated: bool) -> Tile:
    if bulk:
        return Tile(128, 64, 4, 3)
    return Tile(32 if card.native else 128, _row_tile(rows, 8), 2, 4)


def step_attention_tile(card: Card, window: int) -> Tile:
    # A window spans at most this many pages, so that each program takes one.
    splits = min(-(-window // 64) + 2, 16) if window else 32 if card.native else 2
    return Tile(64, 16, 4, 1 if window else 3 if card.large else 2, splits)


def chunk_attention_tile(card: Card, window: int) -> Tile:
    if not card.large:
        return Tile(64, 64, 4, 2)
    return Tile(64, 64, 4, 2) if window else Tile(128, 128, 8, 3)
